"""Hints between processes that something was committed. Losing one only delays its discovery.

A hint advances a counter and notifies a channel. A direct connection listens; behind a pooler, where that
hears nothing, the counter is polled. Hints are sent after the commit, because `NOTIFY` inside it would make
the commits of the whole server take turns.
"""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Callable
from typing import Any

import asyncpg

from queuety_async.errors import StoreUnavailable
from queuety_async.store.interface import Conflict
from queuety_async.store.postgres import dialect
from queuety_async.store.postgres.address import Address
from queuety_async.store.postgres.clock import ServerClock
from queuety_async.store.postgres.connection import Connection

_SEND = "SELECT nextval('queuety_news'), pg_notify($1, $2)"
_COUNTER = "SELECT (SELECT last_value - (NOT is_called)::int FROM queuety_news)"
_STILL_OPEN = """
    SELECT id FROM unnest($1::text::int8[]) id WHERE NOT txid_visible_in_snapshot(id, txid_current_snapshot())"""

_SHORTEST_GAP = 0.004
_LONGEST_GAP = 0.032
"""Seconds between hints. The gap widens while this process keeps committing and no other does."""
_POLL = 0.06
_WATCH = 0.02
"""Seconds between looks at the open transactions of callers, or at a run that another has locked."""
_WHILE_LISTENING = 2.0
"""Seconds between reads of the counter that only set the clock and show that the listening connection works."""
_AFTER_FAULT = 0.25
_WITHOUT_HINTS = 0.9
"""Seconds after which a commit is assumed anyway: a process may die between its commit and its hint."""


class Notifications:
    def __init__(
        self, address: Address, schema: str, sender: str, on_notification: Callable[[], None], clock: ServerClock
    ) -> None:
        self._clock = clock
        self._connection = Connection(address)
        self._schema = schema
        self._channel = "queuety_" + hashlib.sha256(schema.encode()).hexdigest()[:32]
        self._sender = sender
        self._on_notification = on_notification
        self._wake = asyncio.Event()
        self._counter = -1
        self._unsent = False
        self._gap = _SHORTEST_GAP
        self._due_at = 0.0
        self._transactions: set[int] = set()
        self._stopping = False
        self._task = asyncio.create_task(self._serve(), name="queuety-notifications")

    def take(self) -> bool:
        """Whether another process may have committed since this last said so."""
        now = time.monotonic()
        if now < self._due_at:
            return False
        self._due_at = now + _WITHOUT_HINTS
        return True

    def announce(self) -> None:
        self._unsent = True
        self._wake.set()

    def announce_after(self, transaction: int) -> None:
        """Tell every process, this one too, once a caller's own transaction has ended."""
        if not self._transactions:
            self._wake.set()
        self._transactions.add(transaction)

    def expect(self) -> None:
        """Look again shortly: a lock that is let go without a commit sends no hint."""
        asyncio.get_running_loop().call_later(_WATCH, self._heard)

    async def flush(self) -> None:
        """Send the last hint and end."""
        self._stopping = True
        self._wake.set()
        if self._unsent or self._transactions:
            await asyncio.wait([self._task])

    async def close(self) -> None:
        self._task.cancel()
        self._connection.close()
        await asyncio.wait([self._task])

    def _heard(self) -> None:
        self._gap = _SHORTEST_GAP
        self._due_at = 0.0
        self._on_notification()

    def _notified(self, connection: object, pid: int, channel: str, sender: object) -> None:
        if sender != self._sender:
            self._heard()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            last = self._stopping
            try:
                await self._exchange()
            except (StoreUnavailable, Conflict):
                if self._stopping:
                    return
                await asyncio.sleep(_AFTER_FAULT)
                continue
            if last:
                return
            rest = _WATCH if self._transactions else _WHILE_LISTENING if self._connection.direct else _POLL
            timer = loop.call_later(rest, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()

    async def _listen(self) -> None:
        connection = self._connection

        async def subscribe(driver: asyncpg.Connection[Any]) -> None:
            driver.add_termination_listener(self._disconnected)
            if connection.direct:
                await driver.add_listener(self._channel, self._notified)

        await connection.use(subscribe)
        self._heard()

    def _disconnected(self, connection: object) -> None:
        self._wake.set()

    async def _exchange(self) -> None:
        connection = self._connection
        if not connection.connected:
            await self._listen()
        if watched := [*self._transactions]:
            still_open = {row[0] for row in await connection.fetch(_STILL_OPEN, [dialect.numbers(watched)])}
            if ended := set(watched) - still_open:
                self._transactions -= ended
                self._unsent = True
                self._heard()
        sending, self._unsent = self._unsent, False
        sql, parameters = (_SEND, (self._channel, self._sender)) if sending else (_COUNTER, ())
        counter = (await self._clock.ask(connection, *dialect.translate(sql, self._schema, parameters)))[0]
        if counter != self._counter + sending and not connection.direct:
            self._heard()
        self._counter = counter
        if sending and not self._stopping:
            await asyncio.sleep(self._gap)
            self._gap = min(2 * self._gap, _LONGEST_GAP) if self._unsent else _SHORTEST_GAP
