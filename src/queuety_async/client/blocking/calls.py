"""Making one call of a runtime from a thread that blocks, and choosing the runtime."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from queuety_async.client.binding import STARTED, usable
from queuety_async.client.blocking.portal import IN_USE, Displaced
from queuety_async.definition.arguments import Duration, optional_seconds
from queuety_async.errors import NotDurable, NotRunning
from queuety_async.runtime.functions.loop import BodyLoop
from queuety_async.runtime.handlers.attempt import CURRENT
from queuety_async.runtime.handlers.concurrency import IN_THREAD
from queuety_async.runtime.handlers.threads import from_here

T = TypeVar("T")


def refuse_on_loop(instead: str) -> None:
    loop = asyncio._get_running_loop()
    if isinstance(loop, BodyLoop):
        raise NotDurable(f"A workflow function cannot block. Use `await {instead}(...)`, or move that line to a @task.")
    if loop:
        raise NotRunning(
            f"A blocking call would hold up this thread's event loop. Use the async Queuety here, as in "
            f"`await {instead}(...)`, or make the call in a thread with asyncio.to_thread."
        )


def _of_the_handler() -> Any:
    attempt = CURRENT.get()
    return attempt.process.owner if attempt and attempt.process.pid == os.getpid() else None


def default_runtime() -> Any:
    """The calling handler's, else a started one for tests, else that of the only database which the program has."""
    if runtime := _of_the_handler():
        return runtime
    started = [each for each, engine in STARTED.copy().items() if not engine.closed and engine.pid == os.getpid()]
    known: list[Any] = [*(portal.runtime for portal in IN_USE.copy()), *started]
    known = [each for each in known if each._for_tests] or known
    if not known:
        raise NotRunning("There is no client to dispatch with. Make one first, as in `q = SyncQueuety(database)`.")
    if len(known) > 1 and (count := len({each._settings.identity or each for each in known})) > 1:
        raise NotRunning(
            f"This program has clients of {count} databases. Choose one, as in `fn.options(queuety=q)`, "
            "or close those that it is done with."
        )
    return known[0]


def call(runtime: Any, work: Callable[[Any], Awaitable[T]], *, only_waits: bool = False) -> T:
    """`work` gets the runtime, on its loop. In a handler on the same database, the call is that handler's own."""
    if runtime._portal and (own := _of_the_handler()) and own._settings.shares_database(runtime._settings):
        runtime = own
    while runtime._portal:
        with contextlib.suppress(Displaced):
            return cast(T, runtime._portal.call(work, only_waits))
    if (engine := runtime._started) is None or engine.closed or engine.pid != os.getpid():
        usable(engine)

    async def on_its_loop() -> T:
        IN_THREAD.set(False)
        return await work(runtime)

    return cast(T, from_here(engine.loop, on_its_loop()))


def wait(runtime: Any, work: Callable[[Any, float | None], Awaitable[T]], timeout: Duration | None) -> T:
    """For a call that only waits. It does not hold up a fork, and goes on afterwards with the time that is left."""
    seconds, deadline = optional_seconds(timeout, "timeout"), None

    def resumed(q: Any) -> Awaitable[T]:
        nonlocal deadline
        if seconds is None or deadline is None:
            deadline = time.monotonic() + (seconds or 0)
            return work(q, seconds)
        return work(q, max(0.0, deadline - time.monotonic()))

    return call(runtime, resumed, only_waits=True)
