"""Running plain functions off the event loop, and letting them call back into it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Coroutine
from types import MethodType
from typing import Any, TypeVar, cast

import anyio
import anyio.to_thread

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_NO_LOOP = ("There is no current event loop", "no running event loop")


class Threads:
    def __init__(self) -> None:
        # Our own limiter, because anyio's default one also serves the host's sync endpoints. Slots bound the use.
        self._limiter = anyio.CapacityLimiter(math.inf)

    async def run(self, function: Callable[[], T]) -> T:
        """A thread cannot be interrupted, so a cancellation takes effect only once it has returned."""

        def guarded() -> T:
            try:
                return function()
            except SystemExit as stop:  # In a task of its own, it would end the event loop.
                raise RuntimeError(f"The function called sys.exit({stop.code!r}).") from stop
            except RuntimeError as error:
                if not str(error).startswith(_NO_LOOP):
                    raise
                raise RuntimeError(
                    "A plain def or lambda runs in a thread, which has no event loop. "
                    "Make it an `async def` that awaits what it starts."
                ) from error

        # A task of its own, because a native cancellation would abandon the thread despite anyio's shield.
        thread = asyncio.create_task(anyio.to_thread.run_sync(guarded, limiter=self._limiter))
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                await thread
            raise


class _FromAnyThread:
    def __init__(self, method: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        @functools.wraps(method)
        def call(context: Any, /, *args: Any, **kwargs: Any) -> Any:
            coroutine, loop = method(context, *args, **kwargs), context._attempt.engine.loop
            running = asyncio._get_running_loop()
            if running is loop:
                return coroutine
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
            return asyncio.wrap_future(future) if running else future.result()

        self.__wrapped__ = method
        self._call = call

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        # The class shows the coroutine function, so that a mock made from it has async methods.
        return self.__wrapped__ if instance is None else MethodType(self._call, instance)


def from_any_thread(method: F) -> F:
    """For a context's async method. Where nothing could await it, the call itself waits and returns the result."""
    return cast(F, _FromAnyThread(method))
