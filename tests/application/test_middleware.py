"""What a runtime puts around every attempt: middleware, context variables, and the rule for retries."""

import asyncio
import contextlib
import contextvars
import threading

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

from queuety_async import Context, NotDurable, Queuety, WorkflowFailed, handler, task, workflow
from queuety_async.testing import MemoryQueuety

SHOP = contextvars.ContextVar("shop", default=None)


def noting(seen, label):
    async def middleware(ctx, call_next):
        try:
            result = await call_next()
        except BaseException as error:
            seen.append((label, ctx.step_name, type(error).__name__))
            raise
        seen.append((label, ctx.step_name, result))
        return result

    return middleware


async def test_a_runtimes_middleware_wraps_every_kind_of_attempt_outside_the_handlers_own(database):
    seen = []

    @task(middleware=[noting(seen, "own")], backoff=0)
    def flaky() -> int:
        return 1 // (Context.current().attempt - 1)

    @handler(name="step")
    async def step(state):
        return {"a": 1}

    @workflow
    async def body() -> int:
        return await flaky.call()

    async with Queuety(database, middleware=[noting(seen, "all")]) as q:
        await (await body.dispatch()).result()
        await q.result(await q.workflow("w").then(step).dispatch())
    assert seen == [
        ("own", "flaky", "ZeroDivisionError"),
        ("all", "flaky", "ZeroDivisionError"),
        ("own", "flaky", 1),
        ("all", "flaky", 1),
        ("all", "step", {"a": 1}),
    ]


async def test_it_sees_timeouts_and_cancellations():
    seen, began = [], asyncio.Event()

    @task(max_attempts=1)
    async def stuck() -> None:
        began.set()
        await asyncio.Event().wait()

    async with Queuety(":memory:", middleware=[noting(seen, "all")]):
        run = await stuck.dispatch()
        await began.wait()
        await run.cancel()
        with pytest.raises(WorkflowFailed):
            await (await stuck.options(timeout=0.01).dispatch()).result()
    assert [outcome for *_, outcome in seen] == ["CancelledError", "TimeoutError"]


async def test_its_blocking_part_is_entered_in_the_thread_of_a_plain_def():
    local = threading.local()

    class Lending:
        async def __call__(self, ctx, call_next):
            return await call_next()

        @contextlib.contextmanager
        def blocking(self):
            local.connection = "lent"
            yield
            del local.connection

    @task
    def read() -> str:
        return local.connection

    async with MemoryQueuety(middleware=[Lending()]):
        assert await (await read.dispatch()).result() == "lent"


@pytest.mark.parametrize("options", [{"middleware": print}, {"middleware": [3]}, {"processes": 0}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Queuety(**options)


async def test_tasks_threads_and_bodies_see_the_variables_of_the_start():
    @task
    def in_thread() -> str:
        return SHOP.get()

    @workflow
    async def body() -> list[str]:
        return [SHOP.get(), await in_thread.call()]

    SHOP.set("acme")
    async with MemoryQueuety():
        SHOP.set("a request's")
        assert await (await body.dispatch()).result() == ["acme", "acme"]


async def test_a_runtime_started_inside_a_handler_is_not_part_of_that_attempt():
    @workflow
    async def body() -> bool:
        try:
            return bool(Context.current())
        except NotDurable:
            return False

    @task
    async def outer() -> bool:
        async with Queuety(":memory:") as inner:
            return await (await body.options(queuety=inner).dispatch()).result()

    async with MemoryQueuety():
        assert await (await outer.dispatch()).result() is False


@pytest.mark.parametrize(("second", "attempts"), [(ConnectionError, 2), (KeyError, 1)])
async def test_retry_on_retries_a_group_if_it_names_every_member(second, attempts):
    made = []

    @task(retry_on=OSError, max_attempts=2, backoff=0)
    async def both() -> None:
        made.append(1)
        raise ExceptionGroup("both", [OSError(), second()])

    async with MemoryQueuety() as q:
        await q.wait_for_status(await both.dispatch())
    assert len(made) == attempts


def test_retry_on_refuses_a_function_that_would_have_to_be_awaited():
    with pytest.raises(TypeError, match="plain def"):
        task(retry_on=asyncio.sleep)


async def test_sentry_gets_each_failed_attempt_once_with_that_attempts_tags_alone():
    events = []

    class Local(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    async def sentry(ctx, call_next):
        with sentry_sdk.isolation_scope() as scope:
            scope.set_tag("workflow_id", ctx.workflow_id)
            try:
                return await call_next()
            except Exception as error:
                sentry_sdk.capture_exception(error)
                raise

    @task(max_attempts=1)
    def broken(tenant: str) -> None:
        sentry_sdk.set_tag(tenant, "yes")
        raise LookupError(tenant)

    quiet = [LoggingIntegration(event_level=None)]
    sentry_sdk.init("http://key@localhost/1", transport=Local(), default_integrations=False, integrations=quiet)
    try:
        async with MemoryQueuety(middleware=[sentry]) as q:
            runs = {tenant: await broken.dispatch(tenant) for tenant in "ab"}
            await q.advance()
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    told = sorted((each["exception"]["values"][-1]["value"], sorted(each["tags"])) for each in events)
    assert told == [(tenant, [tenant, "workflow_id"]) for tenant in runs]
