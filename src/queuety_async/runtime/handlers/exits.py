"""Keeping `sys.exit()` in a task that a handler started from ending the host's process.

asyncio lets `SystemExit` out of the event loop, whoever awaits the task. Only a task factory can get in between.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any

from queuety_async.runtime.handlers.attempt import CURRENT


def as_failure(stop: SystemExit) -> RuntimeError:
    return RuntimeError(f"The function called sys.exit({stop.code!r}).")


async def _guarded(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except SystemExit as stop:
        raise as_failure(stop) from stop


class _Factory:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.previous, name)  # anyio looks at a factory to see whether it is the eager one.

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        guard = CURRENT.get() is not None and asyncio.iscoroutine(coroutine)
        given = _guarded(coroutine) if guard else coroutine
        task = self.previous(loop, given, **options) if self.previous else asyncio.Task(given, loop=loop, **options)
        if guard:
            task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it has begun.
        return task


@contextlib.contextmanager
def guarding(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """The loop's own factory, if it has one, still makes every task."""
    previous = loop.get_task_factory()
    factory = previous if isinstance(previous, _Factory) else _Factory(previous)
    factory.users += 1
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.previous)
