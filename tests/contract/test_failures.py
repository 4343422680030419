"""A failure is seen for what it is, and stays with the attempt that had it."""

import asyncio
import logging
import sys
import threading

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from queuety_async import Queuety, WorkflowFailed, handler


def job(function, **options):
    return handler(name=f"failures.{function.__qualname__}", **{"backoff": 0, **options})(function)


@handler
async def nothing(state):
    return None


def errors(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


class Transport(sentry_sdk.transport.Transport):
    def __init__(self):
        super().__init__()
        self.events = []

    def capture_envelope(self, envelope):
        self.events += filter(None, [envelope.get_event()])


async def test_job_that_fails_for_good_reaches_sentry_once_with_its_exception(q):
    async def broken(state):
        raise LookupError("no such order")

    transport = Transport()
    logs = LoggingIntegration(event_level=logging.ERROR)
    sentry_sdk.init("http://key@localhost/1", transport=transport, default_integrations=False, integrations=[logs])
    try:
        run = await q.dispatch(job(broken))
        await q.wait_for_status(run)
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    (event,) = transport.events
    exception = event["exception"]["values"][-1]
    assert (exception["type"], exception["stacktrace"]["frames"][-1]["function"]) == ("LookupError", "broken")
    assert event["extra"]["workflow_id"] == run and event["extra"]["step"].endswith("broken")


ENDINGS = {
    "BudgetExceeded": Queuety.workflow("w").max_transitions(1).then(nothing).then(nothing),
    "DeadlineExceeded": Queuety.workflow("w").must_complete_within(0.01).wait_for_signal("never"),
    "WaitTimeout": Queuety.workflow("w").wait_for_signal("never", timeout=0.01),
    "DependencyFailed": Queuety.workflow("w").wait_for_workflow(999),
}


@pytest.mark.parametrize("cause", ENDINGS)
async def test_every_failed_run_is_one_error_record(q, caplog, cause):
    run = await q.dispatch(ENDINGS[cause])
    step = (await q.wait_for_status(run)).error.step
    await q.cancel_workflow(run)
    (record,) = errors(caplog)
    assert (record.workflow_id, record.workflow_name, record.step, record.error_type) == (run, "w", step, cause)
    assert cause in str(record.exc_info[1])


async def test_compensation_that_fails_for_good_is_one_error_record(q, caplog):
    async def undo(state):
        raise ConnectionError

    run = await q.dispatch(Queuety.workflow("w").then(nothing).compensate_with(job(undo)).wait_for_signal("never"))
    await q.wait_for_status(run, "waiting_for_signal")
    await q.cancel_workflow(run)
    await q.wait_for_status(run)
    assert [record.exc_info[0] for record in errors(caplog)] == [ConnectionError]


async def test_error_of_a_task_group_names_its_causes(q):
    async def fail(error):
        raise error

    async def both(state):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail(KeyError("a")))
            group.create_task(fail(OSError("disk")))

    with pytest.raises(WorkflowFailed, match="KeyError: 'a'; OSError: disk"):
        await q.result(await q.dispatch(job(both)))


@pytest.mark.parametrize("plain", [False, True])
async def test_middleware_sees_a_timeout(q, plain):
    seen, release = [], threading.Event()

    async def watch(ctx, call_next):
        try:
            return await call_next()
        except Exception as error:
            await asyncio.sleep(0)
            seen.append(type(error))
            raise

    async def slow(state):
        await asyncio.Event().wait()

    def blocking(state):
        release.wait(20)

    run = await q.dispatch(job(blocking if plain else slow, timeout=0.05, max_attempts=1, middleware=[watch]))
    assert (await q.wait_for_status(run)).error.type == "TimeoutError"
    release.set()
    assert seen == [TimeoutError]


async def test_users_exception_is_ordinary_whatever_its_name(q):
    hooks = []

    async def fail(state, item=None):
        raise type(state["name"], (Exception,), {})("mine")

    async def late(state):
        hooks.append(1)

    failing = job(fail)
    timed = Queuety.workflow("w").must_complete_within(3600).on_deadline(job(late)).then(failing)
    assert (await q.wait_for_status(await q.dispatch(timed, {"name": "DeadlineExceeded"}))).status == "failed"
    assert hooks == []
    fan = Queuety.workflow("w").for_each("items", failing, "all", mode="settled")
    assert (await q.result(await q.dispatch(fan, {"name": "BudgetExceeded", "items": [1, 2]})))["all"]["failed"] == 2


async def _quit():
    sys.exit(3)


async def _in_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(_quit())


EXITS = {
    "gather": lambda: asyncio.gather(_quit()),
    "group": _in_group,
    "thread": lambda: asyncio.gather(asyncio.to_thread(sys.exit, 3)),
    "wait_for": lambda: asyncio.wait_for(asyncio.ensure_future(_quit()), 10),
}


@pytest.mark.parametrize("form", EXITS)
async def test_exit_in_a_task_of_a_handler_fails_only_that_attempt(q, form):
    async def quitter(state):
        await EXITS[form]()

    with pytest.raises(WorkflowFailed, match=r"sys.exit\(3\)"):
        await q.result(await q.dispatch(job(quitter)))


async def test_hosts_task_factory_still_makes_every_task_and_is_put_back(database):
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    async def spawn(state):
        task = asyncio.create_task(asyncio.sleep(0))
        await task
        return task in made

    loop.set_task_factory(factory)
    async with Queuety(database) as q:
        assert await q.result(await q.dispatch(job(spawn))) == {"result": True}
    assert loop.get_task_factory() is factory


@pytest.mark.parametrize("form", ["class", "instance", "builder"])
async def test_plain_def_handler_dispatches_and_waits_without_await(q, form):
    def parent(state):
        if form == "builder":
            return Queuety.result(Queuety.workflow("w").then(nothing).dispatch({"n": 1}))
        runtime = Queuety if form == "class" else q
        return runtime.result(runtime.dispatch(nothing, {"n": 1}))

    assert await q.result(await q.dispatch(job(parent))) == {"n": 1}


async def test_threads_that_outlive_their_timeout_free_their_slots_and_overlap_nothing(database, caplog):
    release, starts = threading.Event(), []

    def hang(state, ctx):
        starts.append(ctx.attempt)
        release.wait(30)

    hanging = job(hang, timeout=0.05, concurrency_limit=2)
    async with Queuety(database, concurrency=2) as q:
        runs = await q.dispatch_many(hanging, [{}, {}, {}])
        try:
            await q.result(await q.dispatch(nothing), timeout=20)
            while not (await q.workflow_status(runs[0])).stalled_reason:
                await asyncio.sleep(0.01)
            assert "thread" in (await q.workflow_status(runs[0])).stalled_reason
            assert starts == [1, 1] and "cannot be stopped" in caplog.text
        finally:
            release.set()
        for run in runs:
            await q.result(run, timeout=20)
    assert sorted(starts) == [1, 1, 1, 2, 2]


async def test_compensation_waits_for_a_thread_that_has_timed_out(q):
    release, order = threading.Event(), []

    def hang(state):
        release.wait(30)
        order.append("thread")

    async def undo(state):
        order.append("undo")

    step = Queuety.workflow("w").compensate_on_failure().then(job(hang, timeout=0.05, max_attempts=1))
    run = await q.dispatch(step.compensate_with(job(undo), if_started=True))
    while (info := await q.workflow_status(run)).status != "failed":
        await asyncio.sleep(0.01)
    release.set()
    assert "thread" in info.stalled_reason
    await q.wait_for_status(run)
    assert order == ["thread", "undo"]


async def test_stop_that_cancels_handlers_names_the_option_for_scripts(database, caplog):
    begun = asyncio.Event()

    async def long(state):
        begun.set()
        await asyncio.Event().wait()

    async with Queuety(database, shutdown_grace=0.01) as q:
        await q.dispatch(job(long))
        await begun.wait()
    assert "worker=False" in caplog.text


@pytest.mark.parametrize("retried_by", ["the worker", "a client without the handler"])
@pytest.mark.parametrize("form", ["job", "step", "branch", "nested"])
async def test_retry_uses_the_handlers_present_options(q, database, spawn, form, retried_by):
    async def slow(state, ctx):
        await asyncio.sleep(0.05)
        if ctx.attempt < 2:
            raise OSError

    step = job(slow, timeout=0.001, max_attempts=1)
    flow = q.workflow("w").parallel([step]) if form == "branch" else q.workflow("w").then(step)
    run = await q.dispatch({"job": step, "nested": q.workflow("outer").run_workflow(flow)}.get(form, flow))
    assert "TimeoutError" in str((await q.wait_for_status(run)).error)
    job(slow, timeout=30, max_attempts=2, cost_units=7)
    if retried_by == "the worker":
        await q.retry_workflow(run)
    else:
        retry = await spawn(RETRY, database, run)
        await retry.finish()
    info = await q.wait_for_status(run, "completed", timeout=20)
    assert info.status == "completed", info.error
    assert form == "nested" or info.budget["cost_units"] == 7


RETRY = """
    import asyncio, sys
    from queuety_async import Queuety

    async def main():
        async with Queuety(sys.argv[1], worker=False) as q:
            await q.retry_workflow(int(sys.argv[2]))

    asyncio.run(main())
"""


async def test_retry_keeps_the_options_that_the_step_gave(q):
    async def slow(state):
        await asyncio.sleep(30)

    run = await q.dispatch(q.workflow("w").then(job(slow, max_attempts=1), timeout=0.01))
    await q.wait_for_status(run)
    job(slow, timeout=60, max_attempts=2)
    await q.retry_workflow(run)
    assert "0.01 s" in (await q.wait_for_status(run, timeout=10)).error.message
    assert [event.kind for event in await q.workflow_timeline(run)].count("attempt") == 3


async def test_plain_def_handler_steers_queues_and_schedules_without_await(q):
    def admin(state):
        q.queues.pause("reports")
        q.schedules.add("nightly", nothing, cron="@daily")
        return {"schedules": [each.name for each in q.schedules.list()]}

    assert await q.result(await q.dispatch(job(admin))) == {"schedules": ["nightly"]}
    assert (await q.queues.stats("reports"))[0].paused
