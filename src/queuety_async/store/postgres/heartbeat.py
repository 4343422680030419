"""A worker's sign of life, sent from a thread of its own so that a blocked event loop does not silence it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from typing import Final

from queuety_async.errors import StoreUnavailable
from queuety_async.store.interface import PATIENCE, Conflict
from queuety_async.store.postgres import crowding, dialect
from queuety_async.store.postgres.address import Address
from queuety_async.store.postgres.connection import Connection
from queuety_async.store.schema import OUTDATED

# Nobody could send a heartbeat while the server was down, so silence counts from its start.
ALIVE: Final = """
    SELECT worker FROM queuety_heartbeats
    WHERE worker IN_TEXTS($1) AND greatest(beat_at, pg_postmaster_start_time()) + lease > clock_timestamp()"""
LISTED: Final = "SELECT worker FROM queuety_heartbeats WHERE worker IN_TEXTS($1)"
LEAVE: Final = "DELETE FROM queuety_heartbeats WHERE worker = $1"
_BEAT = f"""
    INSERT INTO queuety_heartbeats SELECT $1::text, clock_timestamp(), make_interval(secs => $2)
    WHERE NOT EXISTS ({OUTDATED})
    ON CONFLICT (worker) DO UPDATE SET beat_at = excluded.beat_at, lease = excluded.lease"""
_BEATS_PER_LEASE = 5
_LONGEST_LEASE = 1e9


class Heartbeat:
    def __init__(self, address: Address, schema: str, worker: str, lease: float) -> None:
        self.worker = worker
        self._address = address
        self._lease = lease
        self._sql = dialect.translate(_BEAT, schema)[0]
        self._owner = asyncio.get_running_loop()
        self._stopping = threading.Event()
        self._under_way = asyncio.Event()
        self._ended = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="queuety-heartbeat", daemon=True)
        self._doubt_until = 0.0

    @property
    def in_doubt(self) -> bool:
        """Whether this worker was cut off within the last lease. If so, the others may have been too."""
        return time.monotonic() < self._doubt_until

    async def start(self, connection: Connection) -> None:
        await self._beat(connection, PATIENCE)
        self._thread.start()
        # Connecting takes many round trips, so it must not have to compete with the first handlers for the GIL.
        await self._under_way.wait()

    async def stop(self) -> None:
        """Returns once no more heartbeats are sent. If this is cancelled, the thread still ends."""
        self._stopping.set()
        if self._thread.is_alive():
            await self._ended.wait()
            self._thread.join()

    async def _beat(self, connection: Connection, timeout: float) -> None:
        """Says how long to wait for the next, which in a crowded process may be longer than the lease."""
        lease = min(max(self._lease, crowding.round_trip()), _LONGEST_LEASE)
        await connection.query(self._sql, (self.worker, lease), timeout)

    def _rest(self, seconds: float) -> bool:
        """Returns whether to go on."""
        due = time.monotonic() + seconds
        stopping = self._stopping.wait(seconds)
        crowding.note(time.monotonic() - due)
        return not stopping and not self._owner.is_closed()

    def _tell(self, event: asyncio.Event) -> None:
        if not event.is_set():
            with contextlib.suppress(RuntimeError):  # The loop was closed without a `stop`.
                self._owner.call_soon_threadsafe(event.set)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                self._keep_beating(runner)
        finally:
            self._tell(self._under_way)
            self._tell(self._ended)

    def _keep_beating(self, runner: asyncio.Runner) -> None:
        interval, pause = min(self._lease / _BEATS_PER_LEASE, PATIENCE), 0.0
        connection = Connection(self._address)
        while self._rest(pause):
            try:
                runner.run(self._beat(connection, max(1.0, interval)))
            except (StoreUnavailable, Conflict):
                self._doubt_until, pause = math.inf, min(interval, 0.25)
            else:
                self._doubt_until, pause = min(self._doubt_until, time.monotonic() + self._lease), interval
            self._tell(self._under_way)
        connection.close()
