"""Deciding one command inside a caller's own transaction, so that it commits or rolls back with their rows."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.core.commands import posting
from queuety_async.core.model.tx import Slots, Tx
from queuety_async.errors import StoreUnavailable
from queuety_async.store import schema
from queuety_async.store.cache import Cache
from queuety_async.store.deciding import Command, PartlyApplied, decide
from queuety_async.store.encryption.rows import encrypted
from queuety_async.store.interface import Conflict, Session
from queuety_async.values import Capacity

R = TypeVar("R")

_TRIES = 20


async def commit(session: Session, now: float, capacity: Capacity, function: Callable[..., R], *args: Any) -> R:
    """Nothing is claimed or cached, because the caller may yet roll back."""
    apart = False
    for _ in range(_TRIES):
        cache = Cache(session)
        tx = Tx(now, random.Random(), capacity, Slots(), cache.runs, cache.records, apart=apart)
        command = Command(function, args)
        try:
            await decide(tx, cache, [command])
            if command.error:
                raise command.error
            changes = posting.only_writes(tx)
            if not apart and posting.changes_what_is_shared(changes):
                apart = True
                continue
            if not changes.read_only:
                await session.commit(encrypted(session.keys, changes))
        except PartlyApplied as failed:
            raise failed.error from None
        except Conflict:
            if reason := await schema.overtaken(session.fetch):
                raise reason from None
            continue
        result: R = command.result
        return result
    raise StoreUnavailable("The call kept conflicting with other transactions. Retry your transaction.")
