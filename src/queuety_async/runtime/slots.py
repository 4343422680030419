"""The slots of this process. A handler takes one, and lends it while it waits for something that may need one."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from queuety_async.core.lifecycle.attempts import Report
from queuety_async.store.writer import Writer


@dataclass(slots=True, eq=False, kw_only=True)
class SlotUser:
    holds_slot: bool = True
    lenders: int = 0
    interrupted: Literal["revoked", "timeout", "stopping"] | None = None
    report: Report | None = None
    """Set once it has ended."""


class SlotPool:
    def __init__(self, concurrency: int, writer: Writer) -> None:
        self._concurrency = concurrency
        self._writer = writer
        self.busy = 0
        """A slot is free again when its attempt's report is committed."""
        self._returning: deque[tuple[SlotUser, asyncio.Future[None]]] = deque()

    @property
    def free(self) -> int:
        return self._concurrency - self.busy - len(self._returning)

    def give_back(self, user: SlotUser) -> None:
        self.busy -= user.holds_slot
        user.holds_slot = False

    def readmit(self) -> None:
        """Give free slots back to the handlers that lent theirs."""
        while self._returning and self.busy < self._concurrency:
            user, admitted = self._returning.popleft()
            if not (user.lenders or user.holds_slot or user.report):
                user.holds_slot = True
                self.busy += 1
            if not admitted.done():
                admitted.set_result(None)

    @contextlib.asynccontextmanager
    async def lending(self, user: SlotUser) -> AsyncIterator[None]:
        user.lenders += 1
        self.give_back(user)
        self._writer.kick()
        try:
            yield
        finally:
            user.lenders -= 1
            if not user.lenders and not user.interrupted:
                admitted = asyncio.get_running_loop().create_future()
                self._returning.append((user, admitted))
                if not self._writer.committing:  # Otherwise the batch in hand may be claiming the free slots.
                    self.readmit()
                await admitted
