"""The server's time, read without a round trip."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from queuety_async.store.interface import Row
from queuety_async.store.postgres.connection import Connection


class ServerClock:
    """An offset from the monotonic clock, so that nothing done to this machine's own clock moves it."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    async def ask(self, connection: Connection, sql: str, parameters: Sequence[Any] = ()) -> Row:
        """The one row of a query that has no `FROM`, with the server's time taken along."""
        sent = time.monotonic()
        *row, seen = (await connection.fetch(f"{sql}, date_part('epoch', clock_timestamp())", parameters))[0]
        # The server looked at some moment of the round trip. Moving no further than that proves means that a
        # slow answer does no harm.
        self._offset = min(max(self._offset, seen - time.monotonic()), seen - sent)
        return row
