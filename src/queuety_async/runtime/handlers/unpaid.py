"""Whether a handler that has started again can have paid for anything anew, which decides if a charge is a repeat.

It can once it has awaited or blocked on anything but the runtime's own calls. This is told for each task and thread.
"""

from __future__ import annotations

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_BLOCK = 0.02
"""Seconds. A thread that has been kept from running for less is taken to have waited only for its turn."""


class _Watch:
    """Over a stretch of the handler's own code."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._thread = loop, threading.get_ident()
        self._task = asyncio.current_task() if asyncio._get_running_loop() is loop else None
        self._turns = 0
        if self._task:
            loop.call_soon(self._turn)
        self._since = self._time_blocked()

    def _time_blocked(self) -> float:
        return self._loop.time() - time.thread_time()

    def _turn(self) -> None:
        self._turns += 1
        if self._turns == 1:
            self._loop.call_soon(self._turn)

    def saw_nothing(self) -> bool:
        if threading.get_ident() != self._thread or self._time_blocked() - self._since > _LONGEST_BLOCK:
            return False
        # A task that was started in this stretch takes its first step one turn later.
        return self._task is None or self._turns <= (asyncio.current_task() is not self._task)


class Unpaid(NamedTuple):
    free: bool = False
    """Nothing can have been paid since the handler, or the nearest `once` or `reserve` block, began."""
    once: str | None = None
    """The key of the `once` that a charge would now follow."""
    watch: _Watch | None = None
    """`None` during a call of the runtime, and once there is nothing left to notice."""

    def so_far(self) -> Unpaid:
        return Unpaid(self.free and self.watch.saw_nothing(), self.once) if self.watch else self

    def follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """The handler's own code goes on from here."""
        UNPAID.set(Unpaid(self.free, self.once, _Watch(loop) if self.free else None))


_DOUBT = Unpaid()
UNPAID: ContextVar[Unpaid] = ContextVar("queuety_unpaid", default=_DOUBT)


def pause() -> Unpaid:
    """The runtime takes over from the handler's own code."""
    UNPAID.set(unpaid := UNPAID.get().so_far())
    return unpaid


def costs_nothing(call: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
    """For a call of the runtime that a handler may await."""

    @functools.wraps(call)
    async def unwatched(*args: P.args, **kwargs: P.kwargs) -> R:
        if not UNPAID.get().watch:
            return await call(*args, **kwargs)
        loop = asyncio.get_running_loop()
        pause()
        try:
            return await call(*args, **kwargs)
        finally:
            UNPAID.get().follow(loop)

    return unwatched
