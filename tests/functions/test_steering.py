"""Looking at a workflow function, and retrying it, at awkward moments."""

import asyncio

import pytest

from queuety_async import Context, Queuety, WorkflowFailed, durable, task, workflow
from queuety_async.testing import MemoryQueuety

pytestmark = pytest.mark.usefixtures("either_way")


@task
async def hold() -> None:
    await Context.current().emit("began")
    await asyncio.Future()


async def test_running_call_counts_in_the_statistics_of_its_queue(q, database):
    @workflow
    async def flow() -> None:
        await hold.options(queue="other")()

    run = await flow.dispatch()
    async for _ in run.stream():
        break
    async with Queuety(database, worker=False) as client:
        assert {each.name: each.running for each in await client.queues.stats() if each.running} == {"other": 1}
    await run.cancel()


async def test_outline_of_a_large_run_names_its_running_call(q, database):
    @workflow
    async def flow(large: str) -> None:
        await hold()

    run = await flow.dispatch("x" * 500_000)
    async for _ in run.stream():
        break
    async with Queuety(database, worker=False) as client:
        assert [each.names for each in (await client.workflow_outline(run)).pending] == [[f"{__name__}.hold"]]
    await run.cancel()


@workflow
async def echo(word: str) -> str:
    return word


@pytest.mark.parametrize("start", [echo, echo.dispatch])
async def test_retry_after_a_refused_start_repeats_nothing_that_was_begun_beside_it(q, request, start):
    calls = []

    @task(name=f"{request.node.name} call")
    async def call() -> None:
        calls.append(1)

    @workflow(name=request.node.name, max_started_workflows=1)
    async def flow() -> None:
        for outcome in await asyncio.gather(start("a"), start("b"), call(), return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    run = await flow.dispatch()
    with pytest.raises(WorkflowFailed, match="max_started_workflows"):
        await run.result()
    await q.retry_workflow(run, max_started_workflows=5)
    await run.result(timeout=20)
    assert (len(await q.list_workflows()), calls) == (3, [1])


async def test_dispatch_begun_as_the_body_fails_happens_once_after_a_retry(q):
    broken = True

    async def check():
        if broken:
            raise LookupError

    @workflow
    async def flow() -> None:
        await asyncio.gather(echo.dispatch("a"), check())

    run = await flow.dispatch()
    with pytest.raises(WorkflowFailed):
        await run.result()
    broken = False
    await q.retry_workflow(run)
    await run.result(timeout=20)
    assert len(await q.list_workflows()) == 2


async def test_signal_to_a_paused_function_that_was_rewound_reaches_its_new_start(q):
    @workflow
    async def flow() -> str:
        return await durable.receive("word")

    run = await flow.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    await q.pause_workflow(run)
    await q.rewind_workflow(run, 0)
    await run.signal("word", "hello")
    await q.resume_workflow(run)
    assert await run.result(timeout=20) == "hello"


async def test_paused_function_that_was_rewound_does_not_start_once_it_is_cancelled(database):
    @workflow
    async def flow() -> None:
        durable.emit("began")
        await durable.receive("never")

    async with MemoryQueuety(database) as q:
        run = await flow.dispatch()
        await q.wait_for_status(run, "waiting_for_signal")
        await q.pause_workflow(run)
        await q.rewind_workflow(run, 0)
        await run.cancel()
        await q.advance(1)
        assert [event.kind for event in await q.workflow_timeline(run)].count("chunks") == 1
