"""A thread that waits for a call on an event loop, and meanwhile does what only it may do.

A blocking database connection belongs to the thread that uses it, so statements on it are handed back there.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from queuety_async.errors import NotRunning

T = TypeVar("T")

_BETWEEN_LOOKS = 1.0
"""Seconds. A loop that is closed tells nobody of the calls that it never began."""


class CallingThread:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self.waiting = True

    async def run(self, function: Callable[[], T]) -> T:
        """Call it on the thread, in the thread's own context. Once it has begun, cancelling stops only the wait."""
        if not self.waiting:
            raise NotRunning("The thread that made this call no longer waits for it.")
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((function, outcome))
        return await asyncio.wrap_future(outcome)

    def wait(self, loop: asyncio.AbstractEventLoop, call: concurrent.futures.Future[T]) -> T:
        """An interrupt, such as Ctrl-C, cancels the call."""
        call.add_done_callback(lambda _: self._jobs.put(None))
        try:
            while not call.done():
                try:
                    if job := self._jobs.get(timeout=_BETWEEN_LOOKS):
                        _do(*job)
                except queue.Empty:
                    if loop.is_closed():
                        raise NotRunning("The runtime's event loop has closed.") from None
            return call.result()
        finally:
            self.waiting = False
            if not loop.is_closed():
                call.cancel()

    def submit(self, loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        token = _CALLING.set(self)
        try:
            return asyncio.run_coroutine_threadsafe(call, loop)
        finally:
            _CALLING.reset(token)


def _do(function: Callable[[], T], outcome: concurrent.futures.Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
        except BaseException:  # Such as Ctrl-C, which must not reach the loop.
            outcome.set_exception(NotRunning("The thread that made this call was interrupted."))
            raise


_CALLING: ContextVar[CallingThread | None] = ContextVar("queuety_calling_thread", default=None)


def calling_thread() -> CallingThread | None:
    """The thread that is blocked on the present call: a user of `SyncQueuety`, or a plain `def` handler."""
    thread = _CALLING.get()
    return thread if thread and thread.waiting else None


async def on_callers_thread(function: Callable[[], T]) -> T:
    """For a caller that awaits, that is the event loop's thread, which blocks as it does for their own statements."""
    thread = calling_thread()
    return await thread.run(function) if thread else function()


def wait_for(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> T:
    """Run it on the loop of another thread."""
    thread = CallingThread()
    return thread.wait(loop, thread.submit(loop, call))
