"""The body of a workflow function is ordinary asyncio, and does the same whether it is warm or replayed."""

import asyncio
import contextlib
import logging
import uuid
from datetime import timedelta

import pytest
from pydantic import BaseModel

from queuety_async import (
    BudgetExceeded,
    Context,
    InvalidPayload,
    InvalidTransition,
    NotDurable,
    Queuety,
    ReplayDiverged,
    TaskFailed,
    WorkflowCancelled,
    WorkflowFailed,
    durable,
    task,
    workflow,
)
from queuety_async.testing import MemoryQueuety

pytestmark = pytest.mark.usefixtures("either_way")

CALLS = []
BROKEN = set()
DAY = 86400


class Declined(ValueError):
    def __init__(self, code):
        super().__init__(f"declined: {code}")
        self.code, self.socket = code, object()


class Address(BaseModel):
    city: str


@pytest.fixture(autouse=True)
def _fresh():
    CALLS.clear()
    BROKEN.clear()


@pytest.fixture
async def timed(database):
    async with MemoryQueuety(database) as q:
        yield q


@task(max_attempts=1)
async def do(name: str) -> str:
    CALLS.append(name)
    if name in BROKEN:
        raise Declined(name)
    return name.upper()


@task
async def hang(name: str) -> str:
    CALLS.append(name)
    try:
        await Context.current().emit("began")
        await asyncio.sleep(3600 * ("quick" not in BROKEN))
        return name.upper()
    finally:
        await asyncio.sleep(0.01)
        CALLS.append(f"{name} stopped")


async def begun(run):
    async for _ in run.stream():
        return


async def test_each_call_runs_once_and_is_one_transition(q):
    @task
    def plain(n: int) -> int:
        return n + 1

    @workflow
    async def flow(names: list[str]) -> list:
        first = [await do(name) for name in names]
        async with asyncio.TaskGroup() as group:
            inner = group.create_task(plain.call(1))
        return [*first, inner.result(), *await asyncio.gather(*(do(name * 2) for name in names))]

    run = await flow.dispatch(["a", "b"])
    assert await run.result() == ["A", "B", 2, "AA", "BB"]
    assert (sorted(CALLS), (await run.status()).budget["transitions"]) == (["a", "aa", "b", "bb"], 5)


async def test_sets_of_tasks_and_coroutines_keep_their_order(q):
    @workflow
    async def flow() -> None:
        gate, order = asyncio.Semaphore(2), []

        async def one(n):
            async with gate:
                return await do(str(n))

        for each in asyncio.as_completed([one(n) for n in range(12)]):
            order.append(await each)
        done, _ = await asyncio.wait([asyncio.create_task(do(f"w{n}")) for n in range(12)])
        await do(" ".join([*order, *(each.result() for each in done)]))
        await do("end")

    await (await flow.dispatch()).result(timeout=30)
    assert len(CALLS) == len(set(CALLS)) == 26


async def test_wide_gather_keeps_few_tasks_and_a_held_call_holds_back_no_other(q):
    @workflow
    async def flow() -> int:
        held = asyncio.gather(*(do.options(queue="held")(f"h{n}") for n in range(3)))
        durable.publish("free", len(await asyncio.gather(*(do(str(n)) for n in range(300)))))
        return len(await held)

    await q.queues.pause("held")
    run = await flow.dispatch()
    assert await run.value("free", timeout=60) == 300
    assert len((await q.workflow_outline(run)).pending) == 1
    await q.queues.resume("held")
    assert await run.result() == 3


async def test_timers_are_durable_and_the_clock_is_recorded(timed):
    @workflow
    async def flow() -> timedelta:
        start = durable.now()
        await asyncio.sleep(30 * DAY)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(durable.receive("never"), DAY)
        await do(f"{durable.uuid()} {durable.random().random()}")
        return durable.now() - start

    run = await flow.dispatch()
    await timed.advance(days=29)
    assert (await run.status()).status == "waiting_for_timer"
    await timed.advance(days=1, hours=1)
    assert (await run.status()).waiting_for == ["never"]
    await timed.advance(days=1)
    assert round((await run.result()).total_seconds()) == 31 * DAY


async def test_answer_in_time_beats_its_timeout_although_no_worker_was_there(database):
    @workflow
    async def flow() -> str:
        async with asyncio.timeout(DAY):
            decision = await durable.decision({"amount": 10})
        async with asyncio.timeout(60):
            return await do(f"{decision.approved} {decision.data}")

    async with MemoryQueuety(database) as q:
        run = await flow.dispatch()
        assert (await q.wait_for_status(run, "waiting_for_signal")).wait_details["request"] == {"amount": 10}
    async with MemoryQueuety(database, worker=False, now=q.now + timedelta(hours=1)) as client:
        await client.approve_workflow(run, "fine")
    async with MemoryQueuety(database, now=q.now + timedelta(days=9)) as later:
        assert await later.get_run(run).result() == "TRUE FINE"


async def test_signal_that_does_not_fit_is_set_aside_and_a_cancelled_receive_consumes_nothing(q):
    @workflow
    async def flow() -> Address:
        waiting = asyncio.create_task(durable.receive("address"))
        await do("a")
        waiting.cancel()
        durable.publish("ready", True)
        return await durable.receive("address", Address)

    run = await flow.dispatch()
    await run.value("ready")
    await run.signal("address", {"town": "Oslo"})
    await run.signal("address", Address(city="Oslo"))
    assert await run.result() == Address(city="Oslo")
    (aside,) = [event for event in await q.workflow_timeline(run) if event.kind == "set_aside"]
    assert "city" in aside.details["reason"]


async def test_several_gates_are_open_and_an_input_that_does_not_fit_is_refused(q):
    @workflow
    async def flow() -> list:
        decision, address = await asyncio.gather(durable.decision("pay?"), durable.input("where?", Address))
        return [decision.approved, address.city]

    run = await flow.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    tokens = {gate.request: gate.token for gate in await q.open_gates()}
    with pytest.raises(InvalidPayload, match="city"):
        await q.submit_workflow_input(run, {"town": "Oslo"}, token=tokens["where?"])
    await q.submit_workflow_input(run, {"city": "Oslo"}, token=tokens["where?"])
    await q.reject_workflow(run, token=tokens["pay?"])
    assert await run.result() == [False, "Oslo"]


async def test_failure_of_a_call_is_its_own_class_and_a_task_failed(q):
    @workflow
    async def flow() -> list:
        try:
            await do("card")
        except Declined as error:
            with pytest.raises(AttributeError, match="not recorded"):
                error.socket  # noqa: B018
            return [isinstance(error, TaskFailed), error.type, error.message, error.code, await do("invoice")]

    BROKEN.add("card")
    assert await (await flow.dispatch()).result() == [True, "Declined", "declined: card", "card", "INVOICE"]


async def test_cancelled_call_raises_once_its_handler_has_stopped(q):
    @workflow
    async def flow() -> None:
        call = asyncio.create_task(hang("slow"))
        await durable.receive("stop")
        call.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await call
        await do("after")

    run = await flow.dispatch()
    await begun(run)
    await run.signal("stop")
    await run.result()
    assert CALLS == ["slow", "slow stopped", "after"]


@pytest.mark.parametrize("force", [False, True])
async def test_cancel_unwinds_the_body_for_free_and_the_run_ends_cancelled(q, force):
    @workflow(max_cost_units=1, max_transitions=1)
    async def flow() -> str:
        with contextlib.suppress(asyncio.CancelledError):
            await hang("slow")
        return await do.options(cost_units=5)("undo") + await do("more")

    run = await flow.dispatch()
    await begun(run)
    await q.cancel_workflow(run, force=force)
    with pytest.raises(WorkflowCancelled):
        await run.result(timeout=20)
    assert [each for each in CALLS if "slow" not in each] == ([] if force else ["undo", "more"])


async def test_deadline_unwinds_the_body_and_fails_the_run(timed):
    @workflow(must_complete_within=DAY)
    async def flow() -> None:
        try:
            await durable.receive("never")
        finally:
            await do("undo")

    run = await flow.dispatch()
    await timed.advance(days=2)
    assert ((await timed.wait_for_status(run)).error.type, CALLS) == ("DeadlineExceeded", ["undo"])


@pytest.mark.parametrize("limit", [{"max_cost_units": 25}, {"max_transitions": 2}])
async def test_call_that_cannot_be_paid_for_never_starts_and_cleanup_is_free(q, limit):
    paid = do.options(cost_units=10)

    @workflow(**limit)
    async def flow() -> None:
        async with contextlib.AsyncExitStack() as undo:
            for name in "abc":
                await paid(name)
                undo.push_async_callback(paid, f"undo {name}")
            undo.pop_all()

    run = await flow.dispatch()
    assert (await q.wait_for_status(run)).error.type == BudgetExceeded.__name__
    assert CALLS == ["a", "b", "undo b", "undo a"]
    with pytest.raises(InvalidTransition, match=r"\.do.*after_cleanup"):
        await q.retry_workflow(run, **dict.fromkeys(limit, 100))
    await q.retry_workflow(run, after_cleanup=True, **dict.fromkeys(limit, 100))
    await run.result()
    assert CALLS[4:] == ["c"]


async def test_retry_takes_up_the_failed_and_the_cancelled_calls_with_their_keys(q):
    keys = []

    @task(max_attempts=1)
    async def flaky() -> str:
        keys.append(Context.current().idempotency_key)
        await Context.current().wait_for_signal("go", "go")
        return await do("flaky")

    @workflow
    async def flow() -> list[str]:
        first = await do("first")
        async with asyncio.TaskGroup() as group:
            calls = [group.create_task(each) for each in (hang("slow"), flaky())]
        return [first, *(call.result() for call in calls)]

    BROKEN.add("flaky")
    run = await flow.dispatch()
    await begun(run)
    await run.signal("go")
    assert (await q.wait_for_status(run)).error.type == "Declined"
    BROKEN.clear()
    BROKEN.add("quick")
    await q.retry_workflow(run)
    assert await run.result(timeout=20) == ["FIRST", "SLOW", "FLAKY"]
    assert (CALLS.count("first"), CALLS.count("slow"), len(set(keys))) == (1, 2, 1)


async def test_child_fails_its_parent_and_is_retried_with_it(q):
    @workflow
    async def child(name: str) -> str:
        return await do("before") + await do(name)

    @workflow
    async def parent() -> str:
        try:
            return await child("x")
        except Declined as error:
            raise LookupError(error.code) from error

    BROKEN.add("x")
    run = await parent.dispatch()
    with pytest.raises(WorkflowFailed, match="LookupError: x"):
        await run.result()
    BROKEN.clear()
    await q.retry_workflow(run)
    assert (await run.result(), CALLS) == ("BEFOREX", ["before", "x", "x"])


@pytest.mark.parametrize("cancelled", ["parent", "child"])
async def test_cancellation_crosses_both_ways(q, cancelled):
    @workflow
    async def child() -> None:
        try:
            await durable.receive("never")
        finally:
            await do("child undone")

    @workflow
    async def parent() -> None:
        try:
            await child()
        finally:
            await do("parent undone")

    run = await parent.dispatch()
    (inner,) = (await q.wait_for_status(run, "waiting_for_workflows")).waiting_for
    await q.wait_for_status(int(inner), "waiting_for_signal")
    await q.cancel_workflow(run if cancelled == "parent" else int(inner))
    assert (await q.wait_for_status(run, timeout=20)).status == "cancelled"
    assert CALLS == ["child undone", "parent undone"]


async def test_dispatch_signal_and_cancel_from_a_body_each_happen_once(q):
    @workflow
    async def listener() -> list:
        return [await durable.receive("word"), await durable.receive("word")]

    @workflow
    async def flow() -> list:
        heard, doomed = await listener.dispatch(), await listener.dispatch()
        for word in "ab":
            await heard.signal("word", word)
            await do(word)
        await doomed.cancel()
        with pytest.raises(WorkflowCancelled):
            await doomed.result()
        return await heard.result()

    run = await flow.dispatch()
    assert (await run.result(timeout=20), len(await q.list_workflows())) == (["a", "b"], 3)


async def test_restart_keeps_the_run_its_stream_and_its_signals_and_new_calls_get_new_keys(q):
    @task
    async def key() -> str:
        return Context.current().idempotency_key

    @workflow(max_operations=4)
    async def chat(keys: list[str]) -> list[str]:
        durable.emit(word := await durable.receive("word"))
        keys = [*keys, await key()]
        if word != "bye":
            durable.restart(keys)
        return keys

    run = await chat.dispatch([])
    for word in ("a", "b", "c", "bye"):
        await run.signal("word", word)
    assert len(set(await run.result(timeout=20))) == 4
    assert [chunk.data async for chunk in run.stream()] == ["a", "b", "c", "bye"]


async def test_chunks_of_the_turn_that_fails_are_streamed_once_through_retries(q):
    mended = []

    @workflow
    async def flow() -> None:
        durable.emit(await durable.receive("word"))
        if not mended:
            raise ValueError("A bug.")
        durable.emit("a")

    run = await flow.dispatch()
    await run.signal("word", "a")
    for mend in (False, True):
        await q.wait_for_status(run, "failed")
        assert [chunk.data async for chunk in run.stream()] == ["a"]
        mended += [True] * mend
        await q.retry_workflow(run)
    await run.result(timeout=20)
    assert [chunk.data async for chunk in run.stream()] == ["a", "a"]


async def test_too_many_operations_fail_the_run_and_name_restart(q):
    @workflow(max_operations=3)
    async def endless() -> None:
        while True:
            await do("again")

    with pytest.raises(WorkflowFailed, match="durable.restart"):
        await (await endless.dispatch()).result()
    assert len(CALLS) == 3


async def _from_the_host(future):
    await future


@pytest.mark.parametrize(
    "line",
    [
        lambda q, future: asyncio.open_connection("localhost", 1),
        lambda q, future: asyncio.to_thread(print),
        lambda q, future: asyncio.create_subprocess_exec("true"),
        lambda q, future: _from_the_host(future),
        lambda q, future: q.list_workflows(),
        lambda q, future: asyncio.Event().wait(),
    ],
)
async def test_io_in_a_body_is_an_error_that_gives_the_fix(q, request, line):
    future = asyncio.get_running_loop().create_future()

    @workflow(name=request.node.name)
    async def flow() -> None:
        await line(q, future)

    with pytest.raises(WorkflowFailed, match=r"NotDurable.*task"):
        await (await flow.dispatch()).result(timeout=20)


async def test_calls_in_the_wrong_place_say_what_to_write(q):
    @task
    def plain() -> None: ...

    @workflow
    async def flow() -> None:
        plain()

    with pytest.raises(NotDurable, match="dispatch"):
        flow()
    with pytest.raises(WorkflowFailed, match=r"plain\.call"):
        await (await flow.dispatch()).result()
    with pytest.raises(NotDurable, match="@workflow"):
        durable.now()


async def test_log_is_silent_in_a_replay_and_when_a_body_is_dropped(q, caplog):
    @workflow
    async def flow() -> None:
        try:
            for name in "abc":
                durable.log.warning(name)
                await do(name)
        finally:
            durable.log.warning("end")

    await (await flow.dispatch()).result()
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == ["a", "b", "c", "end"]


async def test_memory_runtime_catches_a_body_that_is_not_repeatable(timed):
    @workflow
    async def flow() -> str:
        return await do(str(uuid.uuid4()))

    with pytest.raises(ReplayDiverged, match=r"test_bodies\.py, line \d+"):
        await (await flow.dispatch()).result()
    assert CALLS == []


async def test_paused_function_begins_no_call_and_a_fork_goes_on_from_a_call(q):
    @workflow
    async def flow() -> list[str]:
        return [await do("a"), await do(await durable.receive("go")), await do("c")]

    run = await flow.dispatch()
    await q.wait_for_status(run, "waiting_for_signal")
    await q.pause_workflow(run)
    await run.signal("go", "b")
    assert ((await run.status()).status, CALLS) == ("paused", ["a"])
    await q.resume_workflow(run)
    assert await run.result() == await q.get_run(await q.fork_workflow(run, at_step="do")).result() == ["A", "B", "C"]
    assert CALLS == ["a", "b", "c", "c"]
    assert (await q.export_workflow(run))["status"] == "completed"


async def test_function_is_a_target_wherever_a_builder_is(timed):
    @workflow(name="bodies.shout")
    async def shout(item: str) -> str:
        return await do(item)

    outer = Queuety.workflow("outer").run_workflow(shout, "one").start_workflows("items", shout, "ids")
    state = await timed.result(
        await outer.wait_for_workflows("ids", result_key="all").dispatch({"item": "a", "items": ["b"]})
    )
    assert (state["one"], [*state["all"].values()]) == ({"result": "A"}, [{"result": "B"}])
    await timed.schedules.add("daily", shout, {"item": "c"}, every=DAY)
    await timed.advance(days=1)
    assert await timed.result(await timed.dispatch("bodies.shout", {"item": "d"})) == {"result": "D"}
    assert [*"abcd"] == CALLS
