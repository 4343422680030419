"""Runs that wait for one another, for signals, and for what they hold themselves."""

import asyncio

from faults import handlers
from faults.stories.telling import HELD, broken, children, ending, ends, events, flow, give, story
from faults.verdicts import expect, refused, require
from queuety_async import (
    EventRejected,
    NotWaiting,
    Queuety,
    WorkflowFinished,
    handler,
)


@story
async def cycle(q, world):
    size, way_out = world.random.randint(1, 3), world.random.choice((None, "opens", "closes"))
    ring = flow().wait_for_signal("go").wait_for_workflows("peers", "any" if way_out else "all", "results")
    ids, outside = [await q.dispatch(ring) for _ in range(size)], await q.dispatch(HELD)
    for run_id, following in zip(ids, [*ids[1:], ids[0]], strict=True):
        await q.signal(run_id, "go", {"peers": [following, *[outside] * (run_id == ids[0] and bool(way_out))]})
    await (q.cancel_workflow(outside) if way_out == "closes" else q.signal(outside, "go"))
    for run_id in ids:
        info = await q.workflow_status(run_id)
        expect(info.error.type if info.error else info.status, _cycle_ending(size, way_out), "A run in a cycle")


def _cycle_ending(size, way_out):
    return "completed" if way_out == "opens" and size > 1 else "DependencyFailed"


@handler(name="stories.keeper", max_attempts=1, cost_units=2)
async def keeper(state, ctx):
    """Awaits a run that needs what this handler holds."""
    ctx.deps.note("began", ctx.idempotency_key)
    inner = flow().then(keeper, **state["options"]) if state["depth"] else give
    if state["depth"] and state["indirect"]:
        inner = flow().run_workflow(inner)
    async with ctx.reserve(state["reserve"]):
        await ctx.charge(0)
        if state["depth"]:
            await Queuety.result(await Queuety.dispatch(inner, {**state, "depth": 0}))


@story
async def deadlock(q, world):
    options, reserve, budget, cap, refusal = world.random.choice(
        (
            ({"concurrency_limit": 1}, 0, None, None, "can never finish"),
            ({"concurrency_group": "one"}, 0, None, None, "can never finish"),
            ({"queue": "paid"}, 0, (3, None), None, "can never finish"),
            ({"queue": "paid", "cost_units": 0}, 4, (6, 0.5), None, "can never finish"),
            ({"cost_units": 0}, 4, None, 6, "BudgetExceeded"),
        )
    )
    if budget:
        await q.queues.set_budget("paid", budget[0], per=budget[1])
    world.calm()  # A handler that starts again goes behind its child, and so ends the deadlock.
    state = {"options": options, "reserve": reserve, "depth": 1, "indirect": world.random.random() < 0.5}
    run_id = await q.dispatch(flow().then(keeper, **options), state, limits={"max_tree_cost_units": cap})
    info = await q.wait_for_status(run_id, "completed")
    again = len(await events(q, run_id, "attempt")) > 1
    require(again or refusal in str(info.error), f"A handler that awaits its own place ended with {info.error}")


@story
async def matching(q, world):
    """Signals that arrive early, twice, for another order, or while the run is paused."""
    wait = {"match_payload": {"paid": {"flags": [True]}}, "correlation_key": "id"}
    steps = (
        flow().wait_for_signal("go", "got", **wait).wait_for_signals(["a", "b", "c"], "quorum", "both", quorum="most")
    )
    run_id, right = await q.dispatch(steps, {"id": {"n": 7}, "most": 2}), {"id": {"n": 7}, "paid": {"flags": [True]}}
    await q.signal(run_id, "b", 2, idempotency_key="b")
    await q.signal(run_id, "b", 3, idempotency_key="b")
    for wrong in (None, right | {"id": {"n": 8}}, right | {"paid": {"flags": [1]}}):
        await refused(NotWaiting, q.signal(run_id, "go", wrong, require_waiting=True), "Another order's signal")
        await q.signal(run_id, "go", wrong)
    await refused(NotWaiting, q.approve_workflow(run_id), "An approval with no gate")
    await refused(EventRejected, q.machine_event(run_id, "go"), "An event for a workflow")
    for _ in range(2):
        await q.pause_workflow(run_id)
    await q.signal(run_id, "go", right)
    for _ in range(2):
        await q.resume_workflow(run_id)
    await q.signal(run_id, "c")
    expect(
        await q.result(run_id),
        {"id": {"n": 7}, "most": 2, "got": right, "both": {"b": 2, "c": None}},
        "The signals taken",
    )


@story
async def late_answer(q, world):
    """A timeout counts from its time, whether or not a worker has acted on it, and one kept in time still wins."""
    timed = {"timeout": 0.2}
    signal, gate = flow().wait_for_signal("go", **timed), flow().wait_for_approval(**timed)
    machine = Queuety.machine("story").state("a").on("go", "b").state("b", "completed").must_complete_within(0.2)
    late, unanswered, idle, kept = [await q.dispatch(each) for each in (signal, gate, machine, signal)]
    await q.pause_workflow(kept)
    await q.signal(kept, "go")
    world.set_clock(1)
    await asyncio.gather(
        q.signal(late, "go"),
        refused(WorkflowFinished, q.signal(kept, "other"), "A signal after the end"),
        refused(NotWaiting, q.approve_workflow(unanswered), "A late approval"),
        refused(EventRejected, q.machine_event(idle, "go"), "A late event"),
    )
    await ends(q, [late, unanswered], "WaitTimeout", "A wait that was answered late")
    await ends(q, kept, "completed", "A paused wait that was answered in time")


@story
async def failing_together(q, world):
    """Retrying a parent takes up its failed children, and those that their failure called off."""
    child = flow("agent").run_workflow(flow().then(give))
    parent = flow().start_agents("kids", child, inherit_state=False).wait_for_agent_group(cancel_remaining=True)
    kids = [{"obstacle": "down", "seconds": 0.1}, {"seconds": 2}]
    world.obstacles.add("down")
    run_id, batch = await q.dispatch(parent, {"kids": kids}), await q.create_batch([(give, kid) for kid in kids])
    await ends(q, [run_id, batch], "DependencyFailed", "The parent of a failed child")
    world.obstacles.remove("down")
    for parent_id in (run_id, batch):
        for child_id in await children(q, parent_id):
            await ending(q, child_id)
        await q.retry_workflow(parent_id)
        await ends(q, [parent_id, *await children(q, parent_id)], "completed", "A retried family")
    status = await q.batch_status(batch)
    expect((status.total, status.completed), (2, 2), "The jobs of a retried batch")


@story
async def nested_undo(q, world):
    """Cancelling undoes finished nested runs too, latest first, and a step that timed out before it is done again."""
    inner = flow().then(handlers.plain).compensate_with(handlers.undo).on_cancel(handlers.hook)
    slow = flow().then(handlers.plain).compensate_with(handlers.undo).wait_for_signal("never")
    outer = flow().run_workflow(inner, "a").run_workflow(inner, "b")
    outer = outer.run_workflow(slow, "c", name="slow", timeout=0.5, on_timeout="again")
    outer = outer.repeat_until("slow", "never", max_iterations=1, on_exhausted="last", name="again")
    run_id = await q.dispatch(outer.wait_for_signal("go", name="last"))
    await q.wait_for_status(run_id, "waiting_for_signal")
    await q.cancel_workflow(run_id)
    await ends(q, [run_id, *await children(q, run_id)], "cancelled", "A cancelled run and its nested runs")
    first, second, *_ = [(await q.workflow_status(each)).ended_at for each in await children(q, run_id)]
    require(second.timestamp() <= first.timestamp() + world.skew, "Nested runs were undone oldest first")


@handler(name="stories.host", max_attempts=1)
async def host(state, ctx):
    """Holds its place and a reservation while it awaits a run that is slow in every way, but does not need them."""
    ctx.deps.note("began", ctx.idempotency_key)
    slow = flow().delay(1.2).wait_for_signal("never", timeout=1.2, on_timeout="paused")
    slow = slow.then(give, "paused", queue="shut").then(give, concurrency_group="busy")
    child = flow().then(host, concurrency_group="inner") if state["depth"] else flow().run_workflow(slow)
    async with ctx.reserve(2):
        await ctx.charge(0)
        await Queuety.result(await Queuety.dispatch(child, {"depth": 0, "seconds": 1.2}))


@story
async def slow_is_not_stuck(q, world):
    await q.queues.pause("shut")
    await q.dispatch(flow().delay(4).then(give, concurrency_group="busy"), {"seconds": 3})
    run_id = await q.dispatch(flow().max_tree_cost_units(90).then(host, concurrency_limit=1), {"depth": 1})
    await asyncio.sleep(4)
    await q.queues.resume("shut")
    await ends(q, run_id, "completed", "A handler that awaits a slow run")


@story
async def outcome_taken_back(q, world):
    """A failed run that is retried counts as unfinished again for those who still wait."""
    world.obstacles.add("down")
    failing, held = (
        await q.dispatch(flow().then(give).wait_for_signal("go"), {"obstacle": "down"}),
        await q.dispatch(HELD),
    )
    waiter = await q.dispatch(flow().wait_for_workflows([failing, held], "settled", "results"))
    await ending(q, failing)
    world.obstacles.remove("down")
    await q.retry_workflow(failing)
    await q.signal(held, "go")
    expect((await q.workflow_status(waiter)).status, "waiting_for_workflows", "A run that awaits a retried one")
    await q.signal(failing, "go")
    expect(len((await q.result(waiter))["results"]), 2, "Its results")


@story
async def batch_callbacks(q, world):
    """`catch` is for failed jobs alone, and `finally_` runs once, whichever callback fails."""
    for failing in ("then", "finally_"):
        callbacks = {"then": give, "catch": handlers.hook, "finally_": handlers.plain, failing: broken}
        batch = await q.create_batch([(give, {})], **callbacks)
        await ends(q, batch, "OSError", "A batch whose callback failed")
        done = [
            e.details["handler"] for e in await events(q, batch, "attempt") if e.details["outcome"] in ("ok", "failed")
        ]
        expect(
            done,
            ["stories.broken", "faults.plain"] if failing == "then" else ["stories.give", "stories.broken"],
            "Callbacks",
        )
    batch = await q.create_batch([(give, {"seconds": 30})])
    await q.cancel_workflow(batch)
    await ends(q, await children(q, batch), "cancelled", "The job of a cancelled batch")


@story
async def undoing_fails(q, world):
    """The other compensations still run, the parent shows the failure, and it is logged once."""
    world.calm()
    inner = flow().then(give).compensate_with(handlers.hook).then(give).compensate_with(broken)
    run_id = await q.dispatch(flow().run_workflow(inner).wait_for_signal("go"))
    await q.wait_for_status(run_id, "waiting_for_signal")
    await q.cancel_workflow(run_id)
    info, (nested,) = await q.wait_for_status(run_id, "completed"), await children(q, run_id)
    expect([failure.type for failure in info.cleanup_failures], ["OSError"], "The failures of undoing")
    expect((await events(q, nested, "attempt"))[-1].details["handler"], "faults.hook", "The last compensation")
    expect(world.notes.count(["world", "logged cleanup", nested, "OSError"]), 1, "Its records in the log")
