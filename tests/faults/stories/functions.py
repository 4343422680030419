"""Workflow functions: code that changes under them, retries, and what generated bodies seldom do."""

import asyncio
import contextlib

from faults.handlers import Witness
from faults.stories.telling import ends, events, parked, story, until
from faults.verdicts import expect, refused, require
from queuety_async import Context, InvalidTransition, NonRetryable, Run, durable, task, workflow


@task(name="stories.say")
async def say(word: str, seconds: float = 0) -> str:
    """Fails while the word is one of its world's obstacles."""
    ctx = Context.current()
    ctx.deps.note("began", ctx.idempotency_key)
    await asyncio.sleep(seconds)
    if word in ctx.deps.obstacles:
        raise NonRetryable("not yet")
    return word


@workflow(name="stories.sayer")
async def sayer(word: str, seconds: float = 0) -> str:
    return await say(word, seconds)


async def _finished_calls(q, run_id):
    attempts = [event.details for event in await events(q, run_id, "attempt")]
    return sum((each["role"], each["outcome"]) == ("call", "ok") for each in attempts)


@story
async def changed_code(q, world):
    """A run whose replay differs starts nothing and does not fail. It goes on once the change is accepted or undone."""
    world.note("provoked", "ReplayDiverged")
    prompt = "old"

    @workflow(name="stories.edited")
    async def edited() -> list[str]:
        first = await say(prompt)
        await durable.receive("go")
        return [first, await say("last")]

    async def stalled():
        reason = (await q.workflow_status(run)).stalled_reason
        return reason if "differs" in (reason or "") else None

    run = await edited.options(queuety=q).dispatch()
    await parked(q, run)
    prompt = "new"
    for process in [*world.processes]:
        await world.restart(process)
    await until(lambda: asyncio.sleep(0, len(world.processes)))
    await q.signal(run, "go")
    reason = await until(stalled)
    require('"old"' in reason and '"new"' in reason, f"The reason names neither call: {reason}")
    await asyncio.sleep(1)
    expect(await _finished_calls(q, run), 1, "The calls of a stalled run")
    expect(len(await q.retry_workflow(run, accept_changes=[say], dry_run=True)), 1, "The differences")
    way = world.random.choice(("accept", "undo", "force"))
    if way == "force":
        await q.cancel_workflow(run, force=True)
        await ends(q, run, "cancelled", "A stalled run that was cancelled by force")
        return
    prompt = "old" if way == "undo" else prompt
    with contextlib.suppress(InvalidTransition):  # With the old code back, a new worker may have gone on already.
        await q.retry_workflow(run, accept_changes=[say] * (way == "accept"))
    expect(await run.result(), ["old", "last"], "The result after a stall")


@story
async def retried_function(q, world):
    """A retry takes up what was open at the failure, of every kind, and repeats nothing that had finished."""

    async def given_up():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(say("slow", 5), 0.05)

    @workflow(name="stories.retried", max_started_workflows=3)
    async def retried(other: Run[str]) -> list:
        await given_up()
        async with asyncio.TaskGroup() as group:
            work = (sayer("child", 3), other.result(), durable.decision(), say("beside", 3), say("down", 1))
            tasks = [*map(group.create_task, work)]
        starts = await asyncio.gather(sayer("a"), sayer.dispatch("b"), sayer("c"), say("d"), return_exceptions=True)
        if isinstance(starts[2], Exception):
            raise starts[2]
        return [tasks[0].result(), tasks[1].result(), starts[2]]

    world.obstacles.add("down")
    run = await retried.options(queuety=q).dispatch(await sayer.options(queuety=q).dispatch("other", 3))
    await ends(q, run, "NonRetryable", "A function whose call failed")
    world.obstacles.remove("down")
    await q.retry_workflow(run)
    await until(lambda: q.open_gates(run))
    await q.approve_workflow(run)
    await ends(q, run, "BudgetExceeded", "A function that starts too many runs")
    await q.retry_workflow(run, max_started_workflows=4)
    expect(await run.result(), ["child", "other", "c"], "The result after two retries")
    expect(await _finished_calls(q, run), 3, "Its finished calls")


@story
async def cleaned_up_function(q, world):
    """A retry is refused if the function, or a child that it would take up, may have undone its work."""

    @workflow(name="stories.saga")
    async def saga(nested: bool) -> str:
        if nested:
            return await saga(False)
        try:
            return await say("down")
        except NonRetryable:
            await say("undo")
            raise

    world.obstacles.add("down")
    run = await saga.options(queuety=q).dispatch(world.random.random() < 0.5)
    await ends(q, run, "NonRetryable", "A function that cleaned up")
    world.obstacles.remove("down")
    await refused(InvalidTransition, q.retry_workflow(run), "A retry after cleanup")
    await q.retry_workflow(run, after_cleanup=True)
    expect(await run.result(), "down", "The result after cleanup")


@story
async def damaged_function(q, world):
    """A function hears of the run that it awaits, whichever of the two could not be read meanwhile."""

    @workflow(name="stories.awaiter")
    async def awaiter(other: Run[str]) -> list:
        return await asyncio.gather(asyncio.sleep(4), other.result(), durable.receive("go"))

    other = await sayer.options(queuety=q).dispatch("other", 1)
    if target_first := world.random.random() < 0.5:
        restore = _damage(world, other)
    run = await awaiter.options(queuety=await world.client()).dispatch(other)
    await parked(q, run)
    if not target_first:
        restore = _damage(world, run)
    await asyncio.sleep(6)
    restore()
    fresh = await world.client()
    await fresh.signal(run, "go")
    expect(await fresh.result(run), {"result": [None, "other", None]}, "The result after damage")


def _damage(world, run_id):
    for process in [*world.processes]:
        process.crash()  # Or one that has the run in memory writes it anew.
    return world.damage(int(run_id), "origin")


@story(alone=True)
async def generated_functions(q, world):
    """Generated bodies alone, steered often, and held to the audit."""
    traffic, witness = world.traffic, Witness("user", world.random, world.notes.append)
    steering = (
        traffic.signal,
        traffic.cancel,
        traffic.pause,
        traffic.retry,
        traffic.retry,
        traffic.fork,
        traffic.rewind,
    )
    for _ in range(3):
        await traffic.act(q, witness, traffic.function)
        for _ in range(3 * bool(traffic.runs)):
            await asyncio.sleep(world.random.choice((0, 0.01, 0.05, 0.3)))
            await traffic.act(q, witness, world.random.choice(steering))


@story
async def function_dispatched_by_name(q, world):
    """Its sender does not have it. A signal that comes before any worker does is kept, and its limits apply."""
    run_id = await q.dispatch("stories.latecomer", {"words": ["a", "b"]})
    await q.signal(run_id, "go", "c")

    @workflow(name="stories.latecomer", max_transitions=2)
    async def latecomer(words: list[str]) -> list[str]:
        return [await say(word) for word in (await durable.receive("go"), *words)]

    await ends(q, run_id, "BudgetExceeded", "A function that was dispatched by name")
    await q.retry_workflow(run_id, max_transitions=3)
    expect(await q.result(run_id), {"result": ["c", "a", "b"]}, "Its result")


@story
async def functions_in_a_cycle(q, world):
    """Functions that await each other end instead of hanging."""

    @workflow(name="stories.follower")
    async def follower() -> None:
        await (await durable.receive("other", Run)).result()

    ring = [await follower.options(queuety=q).dispatch() for _ in range(world.random.randint(2, 3))]
    await asyncio.gather(*(run.signal("other", ring[index - 1]) for index, run in enumerate(ring)))
    for run in ring:
        expect((await q.wait_for_status(run)).status, "failed", "A function in a cycle")
