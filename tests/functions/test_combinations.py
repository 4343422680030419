"""A workflow function together with other runs, with the runtime's controls, and with what builds on asyncio."""

import asyncio
from typing import Annotated

import anyio
import pytest

from queuety_async import Context, Run, WorkflowFailed, WorkflowNotFound, durable, task, workflow

pytestmark = pytest.mark.usefixtures("either_way")


@task
async def echo(text: str) -> str:
    return text


@workflow
async def waiter() -> str:
    return await (await durable.receive("run", Run)).result()


@workflow
async def answerer() -> str:
    return await durable.receive("answer")


async def test_functions_that_wait_only_for_each_other_fail(q):
    runs = [await waiter.dispatch() for _ in range(3)]
    for run, other in zip(runs, [*runs[1:], runs[0]], strict=True):
        await run.signal("run", other)
    for run in runs:
        with pytest.raises(WorkflowFailed, match="in a cycle"):
            await run.result(timeout=30)


async def test_cycle_that_another_wait_can_end_is_left_alone(q):
    @workflow
    async def either(other: Run) -> str:
        await durable.receive("go")
        waits = [asyncio.create_task(other.result()), asyncio.create_task(answerer())]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    first = await waiter.dispatch()
    second = await either.dispatch(first)
    await first.signal("run", second)
    await q.wait_for_status(first, "waiting_for_workflows")
    await second.signal("go")
    await q.wait_for_status(second, "waiting_for_workflows")
    (child,) = await q.list_workflows(name=f"{__name__}.answerer")
    await q.signal(child.workflow_id, "answer", "yes")
    assert await first.result(timeout=30) == "yes"


async def test_run_that_does_not_exist_is_not_found_in_a_body_too(q):
    @workflow
    async def flow() -> int:
        try:
            return await Run(999).result()
        except WorkflowNotFound as error:
            return error.workflow_id

    assert await (await flow.dispatch()).result() == 999


async def test_pause_reaches_children_and_not_dispatched_runs(q):
    @workflow
    async def parent() -> None:
        await answerer.dispatch()
        await answerer()

    async def paused():
        return len(await q.list_workflows("paused"))

    run = await parent.dispatch()
    await q.wait_for_status(run, "waiting_for_workflows")
    await q.pause_workflow(run)
    assert await paused() == 2
    await q.resume_workflow(run)
    assert await paused() == 0


@pytest.mark.parametrize("restarts", [0, 1])
async def test_value_and_argument_of_one_name_both_survive_a_restart_and_a_rewind(q, restarts):
    @workflow
    async def flow(text: str, left: int) -> str:
        if left:
            durable.publish("text", "published")
            durable.restart(text, 0)
        if not restarts:
            durable.publish("text", "published")
        return text

    run = await flow.dispatch("given", restarts)
    assert (await run.result(), await run.value("text")) == ("given", "published")
    await q.rewind_workflow(run, 0)
    assert (await run.result(), await run.value("text")) == ("given", "published")


async def test_result_is_no_key_to_publish(q):
    @workflow
    async def flow() -> None:
        durable.publish("result", 1)

    with pytest.raises(WorkflowFailed, match="Publish under another"):
        await (await flow.dispatch()).result()


async def test_abandoned_generator_cleans_up_in_the_body(q):
    @workflow
    async def flow() -> str:
        closed = asyncio.Queue()

        async def pages():
            try:
                yield await echo("page")
            finally:
                closed.put_nowait(await echo("closed"))

        async for _ in pages():
            break
        return await closed.get()

    assert await (await flow.dispatch()).result(timeout=30) == "closed"


async def test_cancel_scope_of_anyio_waits_for_its_calls_to_stop(q):
    @task
    async def hang() -> None:
        await Context.current().emit("began")
        await asyncio.Event().wait()

    @workflow
    async def flow() -> str:
        async with anyio.create_task_group() as group:
            group.start_soon(hang)
            group.start_soon(hang)
            await durable.receive("enough")
            group.cancel_scope.cancel()
        return await echo("after")

    run = await flow.dispatch()
    async for _ in run.stream():
        break
    await run.signal("enough")
    assert await run.result(timeout=30) == "after"


async def test_cycle_that_a_builder_closes_fails_too(q):
    run = await waiter.dispatch()
    builder = await q.dispatch(q.workflow("last").wait_for_signal("go").wait_for_workflow(run.id))
    await run.signal("run", builder)
    await q.wait_for_status(run, "waiting_for_workflows")
    await q.signal(builder, "go")
    with pytest.raises(WorkflowFailed, match="in a cycle"):
        await run.result(timeout=30)


async def test_task_fails_that_awaits_a_function_whose_child_needs_its_group(q):
    @task(concurrency_group="one")
    async def inner() -> None:
        pass

    @workflow
    async def child() -> None:
        await inner()

    @workflow
    async def parent() -> None:
        await child()

    @task(concurrency_group="one", max_attempts=1)
    async def outer() -> None:
        await (await parent.dispatch()).result()

    with pytest.raises(WorkflowFailed, match="group"):
        await (await outer.dispatch()).result(timeout=30)


@pytest.mark.parametrize("wrap", [asyncio.gather, asyncio.shield])
async def test_set_of_futures_keeps_its_order(q, wrap):
    @workflow
    async def flow() -> str:
        names = {wrap(echo(name)): name for name in "abcdefghijklmnop"}
        done, _ = await asyncio.wait({*names})
        return await echo(await echo("".join(names[each] for each in done)))

    assert await (await flow.dispatch()).result(timeout=30) == "abcdefghijklmnop"


async def test_retry_publishes_what_a_limit_had_refused(q):
    @workflow(max_state_bytes=50)
    async def flow() -> int:
        durable.publish("long", "x" * 100)
        return await durable.receive("number", Annotated[int, {"has": "no hash"}])

    run = await flow.dispatch()
    with pytest.raises(WorkflowFailed, match="max_state_bytes"):
        await run.result()
    await q.retry_workflow(run, max_state_bytes=1000)
    await run.signal("number", 1)
    assert (await run.result(), await run.value("long")) == (1, "x" * 100)


class Refused(FileNotFoundError):
    __slots__ = ("code",)


async def test_failure_keeps_the_attributes_that_are_in_slots(q):
    @task(max_attempts=1)
    async def read() -> None:
        error = Refused(2, "missing", "a.txt")
        error.code = 7
        raise error

    @workflow
    async def flow() -> list:
        try:
            await read()
        except Refused as error:
            return [error.errno, error.filename, error.code]
        return []

    assert await (await flow.dispatch()).result() == [2, "a.txt", 7]
