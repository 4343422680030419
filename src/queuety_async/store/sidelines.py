"""Dispatches whose idempotency key or unique name a caller's open transaction is creating.

They must wait for that transaction. They do so here, so that the writer's other commands do not.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from queuety_async.core.model.records import UNIQUE
from queuety_async.core.model.tx import Tx
from queuety_async.errors import StoreUnavailable
from queuety_async.store.deciding import Command
from queuety_async.store.interface import Store

_BETWEEN_LOOKS = 0.05


class Sidelines:
    def __init__(self, store: Store, submit: Callable[[Command], None]) -> None:
        self._store = store
        self._submit = submit
        self._waits: dict[Command, asyncio.Task[None]] = {}

    @staticmethod
    def wanted_by(tx: Tx) -> dict[str, int]:
        """The unique names that a decision creates, with their runs. Ask before it is rolled back."""
        new = (each for name, each in tx.records.items() if name.startswith(UNIQUE.name) and not each.version)
        return {each.name: each.value for each in new if each.value}

    async def take_from(self, batch: Sequence[Command], keys: dict[str, int], names: dict[str, int]) -> list[Command]:
        """Returns the rest of the batch. A dispatch is known by its result, which lists the runs that it made."""
        pending: Collection[str] = ()
        with contextlib.suppress(StoreUnavailable):
            pending = await self._store.pending(keys, names) if keys or names else ()
        rest = []
        for command in batch:
            made = command.result if command.deadline and isinstance(command.result, list) else ()
            own = [[name for name in pending if of.get(name, 0) in made] for of in (keys, names)]
            if any(own):
                self._waits[command] = asyncio.create_task(self._wait(command, *own))
            else:
                rest.append(command)
        return rest

    async def _wait(self, command: Command, keys: list[str], names: list[str]) -> None:
        assert command.deadline and command.on_done
        held = True
        while held and time.monotonic() < command.deadline:
            await asyncio.sleep(_BETWEEN_LOOKS)
            with contextlib.suppress(StoreUnavailable):
                held = bool(await self._store.pending(keys[:1], names[:1]))
        del self._waits[command]
        if held:
            command.error = StoreUnavailable(
                "A transaction that has dispatched with the same idempotency key or unique name is still open. "
                "Try again once it has ended."
            )
            command.on_done(command)
        else:
            self._submit(command)

    def close(self) -> None:
        """Once the writer has closed, which then refuses them."""
        for command, wait in self._waits.items():
            wait.cancel()
            self._submit(command)
