"""Running plain functions off the event loop, and letting them call back into it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine
from types import MethodType
from typing import Any, TypeVar, cast

import anyio
import anyio.to_thread

from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.concurrency import IN_THREAD
from queuety_async.runtime.handlers.exits import as_failure
from queuety_async.runtime.handlers.unpaid import UNPAID, costs_nothing, pause
from queuety_async.store.calling_thread import wait_for

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_NO_LOOP = ("There is no current event loop", "no running event loop")


async def in_thread(attempt: Attempt, function: Callable[[], T]) -> T:
    """A thread cannot be interrupted, so a cancellation waits for it, but not past the attempt's timeout."""
    unpaid = UNPAID.get().so_far()

    def guarded() -> T:
        IN_THREAD.set(True)
        unpaid.follow(attempt.process.loop)
        try:
            return function()
        except SystemExit as stop:  # In a task of its own, it would end the event loop.
            raise as_failure(stop) from stop
        except RuntimeError as error:
            if not str(error).startswith(_NO_LOOP):
                raise
            raise RuntimeError(
                "A plain def or lambda runs in a thread, which has no event loop. "
                "Make it an `async def` that awaits what it starts."
            ) from error

    # A task of its own, because a native cancellation would abandon the thread despite anyio's shield.
    thread = asyncio.Task(anyio.to_thread.run_sync(guarded, limiter=attempt.process.threads), loop=attempt.process.loop)
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        thread.add_done_callback(lambda _: thread.cancelled() or thread.exception())
        ends: list[asyncio.Future[Any]] = [thread, *filter(None, [attempt.overdue])]
        while not any(each.done() for each in ends):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if attempt.process.closed:
                break
        if not thread.done():
            attempt.threads += (thread,)
        raise


def from_here(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> Any:
    """On `loop`, the coroutine itself. Elsewhere it runs there; and where nothing could await it, this waits for it."""
    running = asyncio._get_running_loop()
    if running is loop:
        return coroutine
    if running:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))
    unpaid = pause()

    async def call() -> T:
        nonlocal unpaid
        try:
            return await coroutine
        finally:
            unpaid = UNPAID.get()

    try:
        return wait_for(loop, call())
    finally:
        unpaid.follow(loop)


class _FromAnyThread:
    def __init__(self, method: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        unwatched = costs_nothing(method)

        @functools.wraps(method)
        def call(context: Any, /, *args: Any, **kwargs: Any) -> Any:
            return from_here(context._attempt.process.loop, unwatched(context, *args, **kwargs))

        self.__wrapped__ = method
        self._call = call

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        # The class shows the coroutine function, so that a mock made from it has async methods.
        return self.__wrapped__ if instance is None else MethodType(self._call, instance)


def from_any_thread(method: F) -> F:
    """For a context's async method. Where nothing could await it, the call itself waits and returns the result."""
    return cast(F, _FromAnyThread(method))
