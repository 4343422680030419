"""The tasks inside one handler: their work in flight, and the order in which they are given their outcomes."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

_TURNS_TO_REACT = 8
"""Turns of the event loop in which a task that awaits another through `wait` or a group has seen it end."""
_LAST = (math.inf, 0)


class Parked(BaseException):
    """Unwinds a handler that must wait. Not an `Exception`, so that `except Exception` lets it pass."""


@dataclass(slots=True, eq=False)
class Work:
    """A `once` call or a `reserve` block in flight. It may be paid for, so it finishes before the attempt ends."""

    task: asyncio.Task[Any]
    outer: Work | None
    scope: str
    """The key of the nearest `once`. What is done inside one is skipped along with it."""
    done: asyncio.Future[None]

    def chain(self) -> Iterator[Work]:
        yield self
        if self.outer:
            yield from self.outer.chain()


WORK: ContextVar[Work | None] = ContextVar("queuety_work", default=None)
IN_THREAD: ContextVar[bool] = ContextVar("queuety_in_thread", default=False)


def scope() -> str:
    return work.scope if (work := WORK.get()) else ""


def current_task() -> asyncio.Task[Any]:
    return cast("asyncio.Task[Any]", asyncio.current_task())


async def let_others_react() -> None:
    for _ in range(_TURNS_TO_REACT):
        await asyncio.sleep(0)


async def settle(in_flight: set[Work], may_finish: Callable[[], bool]) -> None:
    """Wait for the work while it may finish, and then cancel the rest."""
    with contextlib.suppress(asyncio.CancelledError):
        while in_flight and may_finish():
            await asyncio.wait([work.done for work in in_flight])
    # A block of the handler's own task that is still open belongs to a generator which was dropped.
    if works := [work for work in in_flight if work.task is not current_task()]:
        for task in {work.task for work in works}:
            if not task.cancelling():  # A second cancellation would cut its `finally` short.
                task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([work.done for work in works])


class Line:
    """Lets tasks go on one at a time, lowest place first, each after the others have reacted to the one before."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[tuple[tuple[float, int], int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()
        self.moving: asyncio.Task[None] | None = None

    async def wait(self, place: tuple[float, int] | None) -> None:
        """With no place, it comes last."""
        turn = self._loop.create_future()
        heapq.heappush(self._waiting, (place or _LAST, next(self._tickets), turn))
        self.moving = self.moving or self._loop.create_task(self._move())
        await turn

    async def _move(self) -> None:
        place: tuple[float, int] = (0, 0)
        while self._waiting:
            if place != _LAST or self._waiting[0][0] != _LAST:
                await let_others_react()
            place, _, turn = heapq.heappop(self._waiting)
            if not turn.done():
                turn.set_result(None)
        self.moving = None
