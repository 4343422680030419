"""Hints between processes that something was committed. Losing one only delays its discovery.

A hint advances a counter and notifies a channel. A direct connection listens; behind a pooler, where that
hears nothing, the counter is polled. Hints are sent after the commit, because `NOTIFY` inside it would make
the commits of the whole server take turns.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable

from queuety_async.errors import StoreUnavailable
from queuety_async.store.interface import Conflict
from queuety_async.store.postgres import dialect
from queuety_async.store.postgres.address import Address
from queuety_async.store.postgres.connection import Connection

_SEND = "SELECT nextval('queuety_news'), pg_notify($1, $2)"
_COUNTER = "SELECT last_value - (NOT is_called)::int FROM queuety_news"
_STILL_OPEN = "SELECT id FROM unnest($1::text::int8[]) id WHERE txid_status(id) = 'in progress'"

_BETWEEN_HINTS = 0.01
_POLL = 0.06
_WHILE_LISTENING = 2.0
"""Seconds between reads of the counter that only show whether the listening connection still works."""
_AFTER_FAULT = 0.25
_WITHOUT_HINTS = 0.9
"""Seconds after which there is taken to be news anyway: a process may die between its commit and its hint."""


class News:
    def __init__(self, address: Address, schema: str, sender: str, on_news: Callable[[], None]) -> None:
        self._connection = Connection(address)
        self._schema = schema
        self._channel = "queuety_" + hashlib.sha256(schema.encode()).hexdigest()[:32]
        self._sender = sender
        self._on_news = on_news
        self._wake = asyncio.Event()
        self._counter = -1
        self._unsent = False
        self._due_at = 0.0
        self._transactions: set[int] = set()
        self._stopping = False
        self._task = asyncio.create_task(self._serve(), name="queuety-news")

    def take(self) -> bool:
        """Whether there may be news since this last said so."""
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
        self._transactions.add(transaction)
        self._wake.set()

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

    def _heard(self, *_: object) -> None:
        self._due_at = 0.0
        self._on_news()

    def _notified(self, connection: object, pid: int, channel: str, sender: object) -> None:
        if sender != self._sender:
            self._heard()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            last = self._stopping
            rest = _AFTER_FAULT
            with contextlib.suppress(StoreUnavailable, Conflict, ValueError):
                await self._exchange()
                rest = _BETWEEN_HINTS if self._transactions else 0
            if last:
                return
            if rest and not self._stopping:
                await asyncio.sleep(rest)
            elif not self._stopping:
                timer = loop.call_later(_WHILE_LISTENING if self._connection.direct else _POLL, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    async def _listen(self) -> None:
        connection = self._connection
        await connection.use(lambda driver: asyncio.sleep(0, driver.add_termination_listener(self._disconnected)))
        if connection.direct:
            await connection.use(lambda driver: driver.add_listener(self._channel, self._notified))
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
        counter = (await connection.fetch(*dialect.translate(sql, self._schema, parameters)))[0][0]
        if counter != self._counter + sending and not connection.direct:
            self._heard()
        self._counter = counter
        if sending and not self._stopping:
            await asyncio.sleep(_BETWEEN_HINTS)
