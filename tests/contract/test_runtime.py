"""Starting and stopping a runtime, and the calls that dispatch, await and inspect runs."""

import asyncio
import contextvars
import pickle
from datetime import UTC, datetime, timedelta

import pytest

import queuety_async
from contract.parts import HELD, PATIENCE, count, ended, finish, flow, held, noop, reaches, run, script
from queuety_async import (
    ForEachMode,
    NotRunning,
    Priority,
    Queuety,
    QueuetyError,
    WaitMode,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowInfo,
    WorkflowNotFound,
    WorkflowStatus,
    errors,
    handler,
)

ONE = flow("one").then(count)


def test_constructor_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Queuety(), Queuety(tmp_path / "a.db"), Queuety(f"sqlite:///{tmp_path}/b.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "created"),
    [
        ([], "queuety.db"),
        (["sqlite:///relative.db"], "relative.db"),
        (["sp ace?#%41 é.db"], "sp ace?#%41 é.db"),
        (["file:odd.db"], "file:odd.db"),
    ],
)
async def test_database_is_the_file_that_was_named(tmp_path, monkeypatch, arguments, created):
    monkeypatch.chdir(tmp_path)
    async with Queuety(*arguments) as q:
        run_id = await q.dispatch(ONE)
    async with Queuety(tmp_path / created, create=False) as q:
        assert await q.result(run_id) == {"n": 1}


@pytest.mark.parametrize("name", [":memory:", "sqlite:///:memory:"])
async def test_memory_databases_are_separate_and_leave_no_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    async with Queuety(name) as first, Queuety(name) as second:
        assert await run(first, ONE) == {"n": 1}
        assert await second.list_workflows() == []
    assert list(tmp_path.iterdir()) == []


async def test_start_and_stop_may_come_from_different_tasks_and_again(database):
    q = Queuety(database)
    await q.stop()
    await asyncio.create_task(q.start())
    run_id = await q.dispatch(HELD)
    await asyncio.gather(asyncio.create_task(q.stop()), q.stop())
    with pytest.raises(NotRunning, match="async with"):
        await q.workflow_status(run_id)
    async with q:
        await finish(q, run_id)


async def test_second_start_is_refused_and_harms_nothing(q):
    with pytest.raises(QueuetyError, match="already started") as caught:
        await q.start()
    assert isinstance(caught.value, RuntimeError)
    with pytest.raises(RuntimeError, match="already started"):
        q.configure(concurrency=1)
    assert await run(q, ONE) == {"n": 1}


async def test_stop_leaves_no_task_behind(database):
    before = asyncio.all_tasks()
    async with Queuety(database) as q:
        await run(q, ONE)
        await held(q, 2)
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == before


async def test_error_in_the_block_comes_out_unwrapped(database):
    with pytest.raises(ZeroDivisionError):
        async with Queuety(database):
            raise ZeroDivisionError


async def test_lifespan_and_cleanup_ctx_start_and_stop_it(database):
    q = Queuety(database)
    async with q.lifespan(object()) as state:
        assert state is None
        assert await run(q, ONE) == {"n": 1}
    context = q.cleanup_ctx(object())
    await anext(context)
    assert await run(q, ONE) == {"n": 1}
    assert await anext(context, "over") == "over"
    with pytest.raises(NotRunning):
        await q.dispatch(ONE)


async def test_client_runs_no_handler_and_a_worker_takes_its_run(database):
    async with Queuety(database, worker=False) as client:
        run_id = await client.dispatch(ONE)
        with pytest.raises(TimeoutError):
            await client.result(run_id, timeout=0.05)
        assert "worker" in (await client.workflow_status(run_id)).stalled_reason
        async with Queuety(database):
            assert await client.result(run_id, timeout=PATIENCE) == {"n": 1}


async def test_worker_serves_only_its_queues(database):
    async with Queuety(database, queues=["mail"]) as q:
        other = await q.dispatch(ONE.on_queue("video"))
        assert await run(q, ONE.on_queue("mail")) == {"n": 1}
        info = await q.workflow_status(other)
        assert (info.status, info.state) == ("running", {})
        assert "video" in info.stalled_reason


async def test_concurrency_is_reached_and_never_passed(database):
    running, peak, full = 0, 0, asyncio.Event()

    @handler
    async def occupy(state):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        if running == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running -= 1

    async with Queuety(database, concurrency=3) as q:
        await asyncio.gather(*(run(q, flow("w").then(occupy).then(occupy)) for _ in range(20)))
    assert peak == 3


async def test_class_level_calls_use_the_only_started_runtime(q):
    run_id = await Queuety.dispatch(HELD, {"a": 1})
    await Queuety.signal(run_id, "go", {"b": 2})
    assert await Queuety.result(run_id) == {"a": 1, "b": 2}
    assert (await Queuety.workflow_status(run_id)).status == "completed"
    assert await q.result(await ONE.dispatch({"n": 4})) == {"n": 5}


async def test_class_level_calls_say_when_there_is_no_runtime_or_several():
    with pytest.raises(NotRunning, match="No Queuety runtime is started"):
        await Queuety.dispatch(ONE)
    async with Queuety(":memory:") as first, Queuety(":memory:") as second:
        for call in (ONE.dispatch, lambda: Queuety.result(1), lambda: Queuety.signal(1, "go")):
            with pytest.raises(NotRunning, match="2 Queuety runtimes"):
                await call()
        await second.workflow("bound").then(noop).dispatch()
        assert (len(await first.list_workflows()), len(await second.list_workflows())) == (0, 1)


async def test_class_level_calls_in_a_handler_use_its_runtime_and_free_its_slot(database):
    @handler
    async def delegate(state):
        if state["depth"] == 3:
            return {"bottom": True}
        return await Queuety.result(await Queuety.dispatch(delegate, {"depth": state["depth"] + 1}))

    async with Queuety(":memory:") as other, Queuety(database, concurrency=1) as q:
        assert await run(q, delegate, {"depth": 0}) == {"depth": 3, "bottom": True}
        assert await other.list_workflows() == []


async def test_handler_awaiting_its_own_result_fails_instead_of_hanging(q):
    @handler(max_attempts=1)
    async def introspect(state, ctx):
        await Queuety.result(ctx.workflow_id)

    with pytest.raises(WorkflowFailed, match="itself|its own"):
        await q.result(await q.dispatch(introspect), timeout=3)


async def test_call_from_another_event_loop_is_refused_with_the_fix(q):
    with pytest.raises(NotRunning, match="run_coroutine_threadsafe"):
        await asyncio.to_thread(asyncio.run, q.dispatch(ONE))


async def test_handlers_see_the_context_variables_of_the_start_and_no_callers(database):
    user = contextvars.ContextVar("user", default="nobody")

    @handler
    async def impersonate(state):
        seen = user.get()
        user.set("handler")
        return {"seen": [*state.get("seen", []), seen]}

    user.set("program")
    async with Queuety(database) as q:
        user.set("caller")
        assert await run(q, flow("w").then(impersonate).then(impersonate)) == {"seen": ["program", "program"]}


async def test_dispatch_takes_a_builder_a_handler_or_a_name(q):
    for target in (ONE, count, "contract.count"):
        assert await run(q, target, {"n": 1}) == {"n": 2}


async def test_ids_rise_across_runtimes_and_restarts(database):
    async with Queuety(database) as first, Queuety(database) as second:
        ids = [await q.dispatch(ONE) for q in (first, second, first, second)]
    async with first:
        ids.append(await first.dispatch(ONE))
    assert ids == sorted(set(ids))


async def test_result_raises_for_each_bad_ending(q):
    builder, payload = script({"a": 1}, "fail")
    failed, cancelled = await q.dispatch(builder, payload), await q.dispatch(HELD)
    await q.cancel_workflow(cancelled)
    with pytest.raises(WorkflowFailed, match="step 's1'.*as scripted") as caught:
        await q.result(failed)
    assert caught.value.error.model_dump() == {"type": "NonRetryable", "message": "as scripted", "step": "s1"}
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(WorkflowCancelled):
        await q.result(cancelled)


@pytest.mark.parametrize("unknown", [999, 0, -1, 2**63 - 1])
async def test_unknown_id_is_not_found_and_named(q, unknown):
    assert await q.workflow_status(unknown) is None
    for call in (q.result, q.wait_for_status, q.cancel_workflow, q.retry_workflow, lambda n: q.signal(n, "go")):
        with pytest.raises(WorkflowNotFound, match=f"workflow {unknown} "):
            await call(unknown)


async def test_id_too_large_for_any_database_is_not_found(q):
    assert await q.workflow_status(2**80) is None
    with pytest.raises(WorkflowNotFound):
        await q.signal(2**80, "go")


async def test_giving_up_on_a_result_leaves_the_run_alone(q):
    (run_id,) = await held(q, 1)
    for timeout in (0, timedelta(milliseconds=10)):
        with pytest.raises(TimeoutError):
            await q.result(run_id, timeout=timeout)
    impatient, patient = asyncio.create_task(q.result(run_id)), asyncio.create_task(q.result(run_id))
    await asyncio.sleep(0)
    impatient.cancel()
    await finish(q, run_id, a=[1])
    (await patient)["a"].append("changed by a caller")
    assert await q.result(run_id, timeout=0) == {"a": [1]}


async def test_wait_for_status_also_returns_when_the_run_has_ended(q):
    assert (await q.wait_for_status(await q.dispatch(ONE), "paused", timeout=PATIENCE)).status == "completed"
    info = await q.wait_for_status(await q.dispatch(HELD), WorkflowStatus.PAUSED, "waiting_for_signal")
    assert info.status is WorkflowStatus.WAITING_FOR_SIGNAL


async def test_status_describes_a_run_from_wait_to_end(q):
    builder = flow("order").version("v3").then(count, "reserve").wait_for_signals(["paid", "packed"], name="hold")
    before = datetime.now(UTC) - timedelta(seconds=1)
    run_id = await q.dispatch(builder, {"_secret": 1}, idempotency_key="order:1")
    await reaches(q, run_id, "waiting_for_signal")
    await q.signal(run_id, "paid")
    info = await q.workflow_status(run_id)
    expected = {
        "workflow_id": run_id,
        "name": "order",
        "state": {"n": 1},
        "current_step": 1,
        "current_step_name": "hold",
        "total_steps": 2,
        "definition_version": "v3",
        "idempotency_key": "order:1",
        "budget": {"transitions": 1, "cost_units": 1, "started_workflows": 0, "public_state_bytes": 7},
        "wait_type": "signal",
        "wait_mode": "all",
        "waiting_for": ["paid", "packed"],
        "error": None,
        "parent_workflow_id": None,
        "stalled_reason": None,
        "ended_at": None,
    }
    assert info.model_dump(include=set(expected)) == expected
    assert (info.wait_details["matched"], info.wait_details["remaining"]) == (["paid"], ["packed"])
    assert WorkflowInfo.model_validate_json(info.model_dump_json()) == info
    await q.signal(run_id, "packed")
    done = await reaches(q, run_id, "completed")
    assert (done.current_step, done.current_step_name, done.wait_type, done.waiting_for) == (2, None, None, [])
    assert before < done.created_at <= done.ended_at


async def test_listing_filters_and_pages_newest_first(q):
    done = [(await ended(q, ONE)).workflow_id for _ in range(3)]
    waiting = await held(q, 52)

    async def ids(*args, **options):
        return [info.workflow_id for info in await q.list_workflows(*args, **options)]

    assert await ids() == waiting[:1:-1]
    assert await ids(before=waiting[1], limit=2) == [waiting[0], done[2]]
    assert await ids("completed") == await ids(name="one") == done[::-1]
    assert await ids(WorkflowStatus.COMPLETED, "held") == await ids(name="%") == []


def test_every_error_is_a_queuety_error_exported_at_the_top():
    ours = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, BaseException)]
    assert len(ours) > 10
    for error in ours:
        assert issubclass(error, QueuetyError)
        assert error.__name__ in queuety_async.__all__
        assert getattr(queuety_async, error.__name__) is error


@pytest.mark.parametrize(
    ("enum", "values"),
    [
        (WaitMode, "all any quorum settled"),
        (ForEachMode, "all first_success quorum settled"),
        (Priority, "low normal high urgent"),
        (
            WorkflowStatus,
            "running paused waiting_for_signal waiting_for_workflows waiting_for_timer waiting_for_budget "
            "completed failed cancelled",
        ),
    ],
)
def test_enums_have_upper_case_members_that_are_their_lower_case_strings(enum, values):
    assert {member.name: str(member) for member in enum} == {value.upper(): value for value in values.split()}
