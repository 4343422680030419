"""Handlers that start again, and the keys and names under which work is dispatched."""

import asyncio
import contextlib

from faults import handlers
from faults.handlers import forgiver
from faults.stories.telling import HELD, children, ending, ends, events, flow, give, parked, story, until
from faults.verdicts import expect, refused, require
from queuety_async import (
    ClaimLost,
    KeyConflict,
    NotRunning,
    Queuety,
    handler,
)


@handler(name="stories.drifter")
async def drifter(state, ctx):
    """Does not keep in `once` what it should."""
    ctx.deps.note("began", ctx.idempotency_key)
    price = 2 if "dearer" in ctx.deps.obstacles else 1
    await Queuety.dispatch(give, {"price": price if state["drifts"] == "dispatch" else 0})
    await ctx.wait_for_decision("buy", {"price": price if state["drifts"] == "decision" else 0})
    return {"bought": price}


@story
async def diverging(q, world):
    world.note("provoked", "ReplayDiverged")
    run_id = await q.dispatch(drifter, {"drifts": world.random.choice(("dispatch", "decision"))})
    await _at_rest(q, run_id)
    world.obstacles.add("dearer")
    await q.approve_workflow(run_id)
    await ends(q, run_id, "ReplayDiverged", "A handler that took another path")
    expect(len(await children(q, run_id)), 1, "The dispatches of a handler that diverged")
    await q.retry_workflow(run_id)
    if (await parked(q, run_id)).wait_details:
        await q.approve_workflow(run_id)
    expect((await q.result(run_id))["bought"], 2, "The new path")


async def _at_rest(q, run_id):
    async def has_parked():
        return any(event.details["outcome"] == "parked" for event in await events(q, run_id, "attempt"))

    await until(has_parked)


@handler(name="stories.chooser")
async def chooser(state, ctx):
    """Takes the first of two signals, and then the other under a new key."""
    ctx.deps.note("began", ctx.idempotency_key)
    waits = {name: asyncio.create_task(ctx.wait_for_signal(name, name)) for name in ("left", "right")}
    try:
        await asyncio.wait(waits.values(), return_when=asyncio.FIRST_COMPLETED)
        first = next(name for name, wait in waits.items() if wait.done())
        taken = {name: wait.result() for name, wait in waits.items() if wait.done()}
    finally:
        for wait in waits.values():
            wait.cancel()
        await asyncio.gather(*waits.values(), return_exceptions=True)
    for name in waits.keys() - taken.keys():
        taken[name] = await ctx.wait_for_signal("again", name)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.1):
            await ctx.wait_for_decision("nobody", "is there")
    return {"first": first, "taken": taken}


@story
async def wait_given_up(q, world):
    run_id, names = await q.dispatch(chooser), world.random.sample(("left", "right"), 2)
    await _at_rest(q, run_id)
    for name in names:
        await q.signal(run_id, name, name)
        await asyncio.sleep(world.random.choice((0, 0, 0.01, 0.5)))
    expect(await q.result(run_id), {"first": names[0], "taken": {"left": "left", "right": "right"}}, "The race")


@handler(name="stories.relay")
async def relay(state, ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    if state["round"] < 3:
        return {"next": await Queuety.dispatch(relay, {"round": state["round"] + 1}, unique="baton", delay=0.1)}


@story
async def keys_and_names(q, world):
    job = await q.dispatch(give, idempotency_key="a", unique="b", delay=5)
    expect(await q.dispatch("stories.give", idempotency_key="a"), job, "A key used by the handler's name")
    expect(await q.dispatch(give, idempotency_key="c", unique="b"), job, "A unique name that is taken")
    await refused(KeyConflict, q.dispatch(handlers.plain, unique="b"), "Another job's name")
    await refused(KeyConflict, q.dispatch(HELD, idempotency_key="a"), "A job's key for a workflow")
    await refused(KeyConflict, q.create_batch([(give, {})], idempotency_key="a"), "A job's key for a batch")
    for make, key in ((q.create_batch, "batch"), (q.chain, "chain")):
        made = [await make([(give, {}), (give, {})], idempotency_key=key) for _ in range(2)]
        expect(made[1], made[0], f"A {key} under a used key")
    expect(len({*await q.dispatch_many(give, [{}, {}], unique="pair")}), 1, "Jobs under one name in one call")
    rounds = [await q.dispatch(relay, {"round": 1}, unique="baton")]
    while following := (await q.result(rounds[-1])).get("next"):
        require(following not in rounds, "A job that dispatched its own name got itself")
        rounds.append(following)
    expect(len(await q.list_workflows(name="stories.relay")), 3, "The rounds under one name")
    await q.result(job)
    expect(await q.dispatch(give, idempotency_key="c", unique="b"), job, "A key, once the name is free")


@handler(name="stories.killer")
async def killer(state, ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    await asyncio.sleep(state["after"])
    ctx.deps.crash()
    await asyncio.Future()


@story
async def suspect(q, world):
    world.calm()
    bystanders = await q.dispatch_many(give, [{"seconds": 1.5}] * 2)
    run_id = await q.dispatch(killer, {"after": world.random.choice((0, 0.2, 1))})
    await ends(q, run_id, "WorkerCrashed", "A step that kills its process")
    require(len(await events(q, run_id, "attempt")) >= 10, "A step was blamed after fewer than 10 crashes")
    await ends(q, bystanders, "completed", "A step that ran beside a killer")


@story
async def suspects_under_a_rate(q, world):
    """Waiting for a trial must not bunch the starts of a handler with a rate limit, which the audit checks."""
    world.calm()
    ids = await q.dispatch_many(handlers.rated, [{}] * 30)
    for _ in range(8):
        await asyncio.sleep(world.random.uniform(0.3, 0.9))
        for process in [*world.processes]:
            process.crash()
    await ends(q, ids, "completed", "A rated job")


async def tardy(state, ctx):
    return await give(state, ctx)


@story
async def changed_options(q, world):
    handler(name="stories.tardy", timeout=0.05, max_attempts=1)(tardy)
    steps = flow().then(give).parallel([tardy, give])
    target = world.random.choice((tardy, steps, flow().run_workflow(steps)))
    run_id, pinned = [await q.dispatch(each, {"seconds": 0.2}) for each in (target, flow().then(tardy, timeout=0.05))]
    for each in (run_id, pinned):
        require(await ending(q, each) != "completed", "A handler outlasted its timeout")
    handler(name="stories.tardy", timeout=5, max_attempts=1)(tardy)
    for each in (run_id, pinned):
        await q.retry_workflow(each)
    await ends(q, run_id, "completed", "A retry after the handler's timeout was raised")
    await ends(q, pinned, "TimeoutError", "A retry of a step with a timeout of its own")


async def newcomer(state, ctx):
    return await give(state, ctx)


@story
async def dispatched_by_name(q, world):
    """Jobs wait for a handler that no process has yet, and then go by the options that it comes with."""
    payloads = [{"give": {"n": 1}}, {"obstacle": "always"}, {}]
    ids = await q.dispatch_many("stories.newcomer", payloads)
    keyed = await q.dispatch("stories.newcomer", idempotency_key="new")
    await q.cancel_workflow(ids[2])
    await asyncio.sleep(1)
    require((await q.workflow_status(ids[0])).stalled_reason, "A job without a handler does not say so")
    handler(name="stories.newcomer", cost_units=3, concurrency_limit=1, on_failure=handlers.hook)(newcomer)
    expect(await q.dispatch(newcomer, idempotency_key="new"), keyed, "A key that was used by name")
    expect([await ending(q, run_id) for run_id in ids], ["completed", "NonRetryable", "cancelled"], "Jobs by name")
    expect((await q.workflow_status(ids[0])).budget["cost_units"], 3, "The cost of a job dispatched by name")


@handler(name="stories.manager", max_attempts=1)
async def manager(state, ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    child = flow().then(handlers.plain).compensate_with(handlers.undo).then(give)
    await Queuety.result(await Queuety.dispatch(child.compensate_on_failure() if state["undoes"] else child, state))


@story
async def awaited_child_fails(q, world):
    """A retry takes the child up again, or starts another if its work was undone."""
    world.obstacles.add("down")
    undoes = world.random.random() < 0.5
    run_id = await q.dispatch(manager, {"obstacle": "down", "undoes": undoes}, max_attempts=1)
    await ends(q, run_id, "WorkflowFailed", "A handler whose child failed")
    world.obstacles.remove("down")
    await asyncio.sleep(world.skew)
    for _ in range(1 + undoes):
        await q.retry_workflow(run_id)
        if await ending(q, run_id) == "completed":
            break
    await ends(q, run_id, "completed", "A retried handler")
    expect(len(await children(q, run_id)), 1 + undoes, "Its children")


@handler(name="stories.objector", backoff=0)
async def objector(state, ctx):
    """Rejects another run's approval, and fails once with a wait left open."""
    ctx.deps.note("began", ctx.idempotency_key)
    await Queuety.reject_workflow(state["other"])
    if ctx.attempt == 1:
        wait = asyncio.create_task(ctx.wait_for_signal("word", "word"))
        wait.add_done_callback(lambda _: wait.cancelled() or wait.exception())
        await asyncio.sleep(0.3)
        raise OSError("once")


@story
async def recorded_rejection(q, world):
    other = await q.dispatch(flow().wait_for_approval())
    await ends(q, await q.dispatch(objector, {"other": other}), "completed", "A handler that rejected, and was retried")
    await ends(q, other, "Rejected", "The rejected run")


async def _reserve(ctx):
    async with ctx.reserve(1):
        await ctx.charge(0)


@handler(name="stories.stubborn")
async def stubborn(state, ctx):
    """Goes on after it is cancelled."""
    ctx.deps.note("began", ctx.idempotency_key)
    ctx.deps.obstacles.add("at work")
    try:
        await asyncio.sleep(60)
    finally:
        for call in (ctx.progress(1), ctx.emit("late"), Queuety.dispatch(HELD), _reserve(ctx)):
            with contextlib.suppress(ClaimLost, NotRunning):
                await call


@story
async def cascade_misses_nobody(q, world):
    run_id = await q.dispatch(stubborn)

    async def at_work():
        return "at work" in world.obstacles

    await until(at_work)
    await q.cancel_workflow(run_id, cascade=True)
    await asyncio.sleep(2)
    for child in await children(q, run_id):
        expect((await q.workflow_status(child)).status, "cancelled", "A child that was dispatched after a cascade")


@story
async def caught_failures(q, world):
    """The audit checks that each goes the same way after its wait as before."""
    await ends(
        q, await q.dispatch_many(flow().then(forgiver), [{"tenant": "a", "n": 0}] * 4), "completed", "A forgiver"
    )
