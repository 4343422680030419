"""Deciding one command through a caller's own connection, so that it commits with their transaction."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.core import journal
from queuety_async.core.model.tx import Slots, Tx
from queuety_async.errors import StoreUnavailable
from queuety_async.store import schema
from queuety_async.store.cache import Cache
from queuety_async.store.deciding import Command, PartlyApplied, decide
from queuety_async.store.encryption.rows import encrypted
from queuety_async.store.interface import Conflict, Store
from queuety_async.values import Capacity

R = TypeVar("R")

_TRIES = 20


async def commit(store: Store, now: float, capacity: Capacity, function: Callable[..., R], *args: Any) -> R:
    """Nothing is claimed or cached, because the caller may yet roll back."""
    for _ in range(_TRIES):
        cache = Cache(store)
        tx = Tx(now, random.Random(), capacity, Slots(), cache.runs, cache.records)
        command = Command(function, args)
        try:
            await decide(tx, cache, [command])
            if command.error:
                raise command.error
            await store.commit(encrypted(store.keys, journal.collect(tx)))
        except PartlyApplied as failed:
            raise failed.error from None
        except Conflict:
            if reason := await schema.overtaken(store.read):
                raise reason from None
            continue
        result: R = command.result
        return result
    raise StoreUnavailable("The dispatch kept conflicting with other transactions. Retry your transaction.")
