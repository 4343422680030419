"""Calls that commit with the caller's own transaction."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from queuety_async.core.commands import reencrypting
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.store import borrowed
from queuety_async.store.callers.unwrapping import caller_of, one_at_a_time
from queuety_async.store.calling_thread import calling_thread
from queuety_async.store.encryption.enrolling import is_listed
from queuety_async.store.interface import Session

R = TypeVar("R")


@contextlib.asynccontextmanager
async def session_of(engine: Engine, connection: Any) -> AsyncIterator[Session | None]:
    """`None` if there is no transaction to join, so that the call is made as without a connection."""
    if not engine.settings.joins_transactions:
        yield None
        return
    # A handler's thread may have handed async code to the loop, through `ctx.once`.
    blocking = calling_thread() is not None and engine.executor.caller() is None
    async with one_at_a_time(connection):
        yield await engine.store.borrow(await caller_of(connection, blocking=blocking))


def handlers_key(engine: Engine, what: str, details: bytes) -> str | None:
    """What keeps a handler that starts again from repeating the call. A memo would lock the handler's own run."""
    if (attempt := engine.executor.caller()) is None:
        return None
    replay = attempt.part(Replay)
    replay.admit()
    # Keys are stored in the clear, so its digest takes in something random that is encrypted with the run.
    return replay.key_for(f"{what} in {attempt.run.origin.trace}", details)


async def commit(engine: Engine, session: Session, command: Callable[..., R], *args: Any) -> R:
    if session.keys.label and not session.holds_the_writer and not is_listed(engine.cache.records, session.keys):
        # Apart, or the caller's transaction would hold the policy, and with it every process that has this key.
        await engine.writer.call(None, reencrypting.list_key)
    return await borrowed.commit(session, engine.settings.clock(), engine.settings.capacity, command, *args)
