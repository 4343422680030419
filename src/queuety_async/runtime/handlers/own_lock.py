"""A handler with a transaction of its own on the runtime's SQLite file, in which it calls the runtime.

That call waits for the handler's own lock, and the runtime cannot see who holds it.
"""

from __future__ import annotations

import asyncio
from typing import Any

from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.store.interface import Locked
from queuety_async.store.sqlite.borrowing import TAKE_LOCK
from queuety_async.store.writer import Writer

_AT_ONCE = 0.5
_BETWEEN_LOOKS = 0.1


async def blamed(attempt: Attempt, error: Locked) -> Exception:
    """A storage fault uses no attempt, so this one would come back for ever, and stop all other runs each time.

    It is the handler's own if the lock goes when the handler ends, and this is not its first start in vain.
    """
    task = attempt.task
    if task.starts - task.parks - task.crashes <= task.attempt:
        return error
    try:
        async with asyncio.timeout(_AT_ONCE):
            await attempt.process.store.execute(TAKE_LOCK)
    except (TimeoutError, StoreUnavailable):
        return error
    own = RuntimeError(
        "The handler called the runtime while a transaction of its own held the write lock of their SQLite file. "
        "Pass that transaction as connection=, or make the call after its commit."
    )
    own.__cause__ = error
    return own


async def unless_locked(writer: Writer, commit: asyncio.Future[Any]) -> None:
    """Wait for a commit that the handler can do without. It still happens once the lock is free."""
    try:
        while not (commit.done() or isinstance(writer.fault, Locked)):
            await asyncio.wait([commit], timeout=_BETWEEN_LOOKS)
        if commit.done():
            commit.result()
    finally:
        commit.cancel()
