"""Looking at a workflow function, and retrying it, at awkward moments."""

import asyncio

import pytest

from queuety_async import Context, Queuety, task, workflow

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
