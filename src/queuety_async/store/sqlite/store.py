"""The store interface on a SQLite file or in memory."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from queuety_async.core.journal import Changes
from queuety_async.errors import IncompatibleDatabase, NotRunning, StoreUnavailable
from queuety_async.store import migrations
from queuety_async.store.callers.drivers import Caller, SqliteCaller
from queuety_async.store.interface import Row, Session, Store, Wanted, elsewhere
from queuety_async.store.sqlite import borrowing, locks, scrubbing, setup, writing
from queuety_async.store.sqlite.connection import Connection, query
from queuety_async.store.sqlite.ids import Ids
from queuety_async.store.sqlite.notifications import Notifications

T = TypeVar("T")

DUE = """
    SELECT lane, rank, run FROM queuety_lanes WHERE lane = ?1 AND (rank, run) >= (?4, ?5) AND rank <= ?2
    ORDER BY rank, run LIMIT ?3"""
_WAL_CHECK = 0.5

_OPEN: dict[SqliteStore, tuple[Path, int]] = {}
"""The file and process of each open store. A fork inherits this, along with SQLite's belief that it has locks."""


class SqliteStore(Store):
    _writer: Connection
    _reader: Connection

    def __init__(self, location: str) -> None:
        self.location = location
        self._label = f"SQLite database {location!r}"
        self._locks: Path | None = None
        self._turn: locks.Turn | None = None
        self._resources = contextlib.AsyncExitStack()
        self._last_id: int | None = None
        """The highest id as last seen; `commit` finds out if another process has moved on."""
        self._ids_given = 0
        self._ids: Ids | None = None
        self._wal_grew = False
        self._next_wal_check = 0.0
        self._notifications = Notifications()

    async def _connect(self, uri: str) -> Connection:
        try:
            connection = await Connection.open(uri, self._label)
        except sqlite3.OperationalError as error:
            raise IncompatibleDatabase(
                f"Cannot open {self._label} ({error}). It must be a writable file in a directory that exists."
            ) from None
        self._resources.push_async_callback(connection.close)
        return connection

    async def open(self, *, create: bool, on_notification: Callable[[], None]) -> None:
        label = self._label
        if self.location == ":memory:":
            self._writer = self._reader = await self._connect("file::memory:")
            await self._writer.run(lambda cursor: setup.prepare(cursor, label))
            return
        path = Path(self.location).expanduser().resolve()
        if not create and not path.exists():
            raise IncompatibleDatabase(f"{label} does not exist. Check the path, or run `queuety migrate`.")
        if path.is_file() and path.stat().st_size == 1:  # SQLite takes it for empty and would overwrite it.
            raise IncompatibleDatabase(f"{label} is not a usable SQLite database. Give another path.")
        if any(other == path and pid != os.getpid() for other, pid in _OPEN.values()):
            raise NotRunning(
                f"This process was forked while {label} was open, and using it here could corrupt it. "
                "Start the runtime after forking, or use the 'spawn' start method."
            )
        _OPEN[self] = (path, os.getpid())
        self._resources.callback(_OPEN.pop, self)
        self._resources.callback(self._close_locks)
        self._writer = await self._connect(path.as_uri())
        ready = await self._writer.run(lambda cursor: setup.is_ready(cursor, label, create=create))
        directory = self._locks = path.with_name(path.name + "-locks")
        self._turn = await self._writer.run(lambda _: locks.Turn(directory))
        self._ids = await self._writer.run(lambda _: Ids(directory))
        await self._writer.run(setup.configure)
        if not ready:
            await self._in_turn(lambda cursor: setup.prepare(cursor, label))
        await migrations.upgrade(setup.Upgrade(self._writer, self._in_turn, directory, label))
        self._reader = await self._connect(path.as_uri())
        self._resources.enter_context(self._notifications.watching(path, on_notification))

    def _close_locks(self) -> None:
        if self._ids:
            self._ids.close()
        if self._turn:
            self._turn.close()
            self._turn = None

    async def close(self) -> None:
        await self._resources.aclose()

    async def _in_turn(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        turn = self._turn

        def guarded(cursor: sqlite3.Cursor) -> T:
            assert turn
            with turn.guard:
                turn.take()
                try:
                    return work(cursor)
                finally:
                    turn.give_up()

        return await self._writer.run(guarded if turn else work)

    async def read(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._reader.fetch(sql, *parameters)

    async def execute(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._in_turn(lambda cursor: query(cursor, sql, *parameters))

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._writer.fetch(sql, *parameters)

    async def lock(self, runs: Collection[int], records: Collection[str]) -> None:
        def take(cursor: sqlite3.Cursor) -> int:
            if self._turn:
                with self._turn.guard:
                    self._turn.take()
            return writing.last_id(cursor)

        self._last_id = await self._writer.run(take)

    def _reserving(self) -> bool:
        return bool(self._ids and self._ids.in_use())

    async def due(self, wanted: Sequence[Wanted]) -> Sequence[Row]:
        return await self._writer.run(
            lambda cursor: [row for lane in wanted for row in cursor.execute(DUE, lane).fetchall()]
        )

    async def new_ids(self, count: int) -> Sequence[int]:
        if (ids := self._ids) and ids.in_use():
            return await self._writer.run(lambda cursor: ids.take(cursor, count))
        if self._last_id is None:
            self._last_id = await self._writer.run(writing.last_id)
        first = self._last_id + self._ids_given + 1
        self._ids_given += count
        return range(first, first + count)

    async def commit(self, changes: Changes) -> None:
        if changes.read_only:
            await self._writer.run(lambda cursor: writing.verify(cursor, changes))
            await self.unlock()
            return
        counted = self._ids_given > 0
        await self._in_turn(lambda cursor: writing.commit(cursor, changes, counted=counted, reserving=self._reserving))
        self._ids_given = 0
        if changes.inserts:
            self._last_id = max(row[0] for row in changes.inserts)

    async def unlock(self) -> None:
        self._ids_given = 0
        self.stalled()

    async def landed(self) -> bool:
        return False  # A commit here either reports success or has been rolled back.

    async def take_notification(self) -> bool:
        others_wrote = await self._notifications.take(self._writer)
        self._wal_grew |= others_wrote
        if self._wal_grew and self._locks and time.monotonic() > self._next_wal_check:
            self._wal_grew, self._next_wal_check = False, time.monotonic() + _WAL_CHECK
            with contextlib.suppress(OSError, StoreUnavailable):
                # Callers' connections leave checkpoints to us, and ours follow a commit. See `borrowing`.
                if os.path.getsize(f"{_OPEN[self][0]}-wal") > setup.WAL_LIMIT:
                    await self._in_turn(lambda cursor: query(cursor, writing.TOUCH))
        return others_wrote

    async def borrow(self, caller: Caller) -> Session | None:
        if not self._ids:
            raise ValueError("No connection= can lead to a database in memory. Give Queuety the connection's database.")
        if not isinstance(caller, SqliteCaller):
            raise elsewhere("on a PostgreSQL server", self._label)
        borrowed = borrowing.Borrowed(caller, self._ids, self.keys)
        return borrowed if await borrowed.join(_OPEN[self][0], self._label) else None

    async def enlist(self, worker: str) -> None:
        if directory := self._locks:
            presence = await self._writer.run(lambda _: locks.Presence(directory, worker))
            self._resources.callback(presence.close)

    async def dead(self, workers: Collection[str]) -> Collection[str]:
        if not (directory := self._locks):
            return ()
        return await self._reader.run(lambda _: [worker for worker in workers if locks.is_dead(directory, worker)])

    async def backup(self, path: str) -> None:
        def copy(cursor: sqlite3.Cursor) -> None:
            cursor.execute("VACUUM INTO ?", (path,))

        if self._locks is None:
            await self._writer.run(copy)
            return
        await self._apart(copy, f"Cannot copy {self._label} to {path!r}")

    async def scrub(self) -> None:
        if directory := self._locks:
            await self._apart(lambda cursor: scrubbing.scrub(cursor, directory), f"Cannot scrub {self._label}")

    async def _apart(self, work: Callable[[sqlite3.Cursor], None], label: str) -> None:
        """On a connection of its own, so that reads do not queue behind it."""
        async with contextlib.AsyncExitStack() as stack:
            connection = await Connection.open(_OPEN[self][0].as_uri(), label)
            stack.push_async_callback(connection.close)
            await connection.run(work)

    def stalled(self) -> None:
        turn = self._turn
        if turn and turn.guard.acquire(blocking=False):
            try:
                turn.give_up()
            finally:
                turn.guard.release()
