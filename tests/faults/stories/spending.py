"""Reservations and charges under the budgets that runs share."""

import asyncio

from faults.handlers import Witness
from faults.stories.telling import HELD, children, ending, ends, events, flow, story
from faults.verdicts import refused, require
from queuety_async import (
    InvalidTransition,
    Queuety,
    handler,
)


@handler(name="stories.buyer", queue="paid")
async def buyer(state, ctx):
    ctx.deps.note("began", ctx.idempotency_key)

    async def buy(units, *inner):
        async with ctx.reserve(units):
            if inner:
                await buy(*inner)
            ctx.deps.note("spent", ctx.workflow_id, units)
            await asyncio.sleep(state.get("seconds", 0.05))
            await ctx.charge(units)

    async with asyncio.timeout(state.get("patience")), asyncio.TaskGroup() as calls:
        for blocks in state["blocks"]:
            calls.create_task(buy(*blocks))
    return {"left": await ctx.remaining_cost_units()}


BUYING = flow().then(buyer, cost_units=0, max_attempts=1)


@story
async def period_budget(q, world):
    random, most, period = world.random, 8, 0.5
    await q.queues.set_budget("paid", most, per=period)
    await q.queues.set_group_budget("buyers", random.choice((most, 20)), per=period)
    buying = random.choice((BUYING, flow().then(buyer, cost_units=0, max_attempts=1, concurrency_group="buyers")))
    orders = [{"blocks": random.choice(([[4]], [[3], [3]], [[2, 3]], [[5]]))} for _ in range(5)]
    ids = await q.dispatch_many(buying, [*orders, {"blocks": [[8]], "patience": 0.1}])
    await ends(q, await q.dispatch(buying, {"blocks": [[most + 1]]}), "BudgetExceeded", "More than the whole budget")
    charges = []
    for run_id in ids:
        require(await ending(q, run_id) in ("completed", "BudgetExceeded", "TimeoutError"), "A buyer ended oddly")
        charges += [(event.at.timestamp(), event.details["cost_units"]) for event in await events(q, run_id, "charge")]
    for opens, _ in charges:
        spent = sum(units for at, units in charges if opens <= at < opens + period - 2 * world.skew - 1e-5)
        require(spent <= most, f"{spent} units were spent in one period of a budget of {most}")


@story(alone=True)
async def budget_used_up(q, world):
    """Work waits for the period to pass, or for the budget to be raised, whatever a fast clock did to the window."""
    world.calm()
    await q.queues.set_budget("paid", 4, per=20)
    fast = world.random.random() < 0.5
    world.set_clock(3000 * fast)
    await ending(q, await q.dispatch(BUYING, {"blocks": [[4]]}))
    world.set_clock(0)
    run_id = await q.dispatch(BUYING, {"blocks": [[1]]})
    await refused(TimeoutError, q.result(run_id, timeout=2), "A call past the period's budget")
    if not fast:
        await q.queues.set_budget("paid", 3, per=30)
        await q.queues.set_budget("paid", 9, per=30)
    await ends(q, run_id, "completed", "A call that waited for its budget")
    await q.queues.set_budget("paid", 1)
    await ends(q, await q.dispatch(flow().then(buyer, cost_units=2)), "BudgetExceeded", "A call that can never fit")


@handler(name="stories.sponsor", max_attempts=1)
async def sponsor(state, ctx):
    """Holds a reservation while it awaits a run that is not its descendant."""
    ctx.deps.note("began", ctx.idempotency_key)
    siblings = (
        await Queuety.workflow_status((await Queuety.workflow_status(ctx.workflow_id)).parent_workflow_id)
    ).state
    async with ctx.reserve(6):
        await ctx.charge(0)
        await Queuety.result(siblings["buyers"][0])


@story
async def tree_cap(q, world):
    """A reservation under a cap waits for others, unless they wait for it."""
    late = flow("agent").delay(0.5).then(buyer, cost_units=0)
    late = world.random.choice((late, flow("agent").run_workflow(flow().delay(0.5).then(buyer, cost_units=0))))
    tree = flow().max_tree_cost_units(10).start_workflows("kids", late, "buyers")
    tree = tree.start_workflows("kids", flow("agent").then(sponsor, cost_units=0), "sponsors")
    root = await q.dispatch(tree, {"kids": [{"blocks": [[6]]}]})
    await q.result(root)
    for child in await children(q, root):
        await ending(q, child)
    await q.set_limits(root, max_tree_cost_units=20)
    late_cap = await q.dispatch(flow().wait_for_signal("go").then(buyer), {"blocks": [[2, 2], [2, 2]]})
    await q.set_limits(late_cap, max_tree_cost_units=6)
    await q.signal(late_cap, "go")
    await ends(q, late_cap, "BudgetExceeded", "Blocks that need more than the cap together")
    parent = await q.dispatch(flow().run_workflow(HELD))
    await refused(InvalidTransition, q.set_limits(parent, max_tree_cost_units=5), "A cap over earlier children")


@story
async def cut_off_while_spending(q, world):
    """What a worker spends after it was taken for dead is paid for by the reservation that it forfeited."""
    await q.queues.set_budget("paid", 20, per=1)
    ids = await q.dispatch_many(BUYING, [{"blocks": [[4]], "seconds": 1}, {"blocks": [[2, 2]], "seconds": 1}])
    await asyncio.sleep(0.7)
    for process in world.processes:
        world.spawn(world.cut_off(process, 4))
    await world.start_process()
    await ends(q, ids, "completed", "A buyer that was taken over")


@story(alone=True)
async def limited_workflows(q, world):
    """Generated workflows under one limit each, which no other limit then comes before."""
    traffic, witness = world.traffic, Witness("user", world.random, world.notes.append)
    for limit in ("max_for_each_items", "max_started_workflows", "max_cost_units", "max_tree_cost_units"):
        traffic.generator.insist_on(limit)
        await traffic.act(q, witness, traffic.dispatch)
