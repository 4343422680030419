"""Writing through a caller's own connection, which holds SQLite's write lock until its transaction ends.

So nothing here may wait for the store's writer or for its turn. The turn is what rules out the WAL-reset bug, in which
a write resets the WAL just as a checkpoint begins. Only a WAL that has been copied whole can be reset. Each of our
checkpoints directly follows a commit of ours, in the same turn, so it never begins on such a WAL unless someone else
has made a checkpoint in between. That is why the caller's connection is told to make none.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from queuety_async.core.journal import Changes
from queuety_async.errors import StoreUnavailable
from queuety_async.store.callers.drivers import SqliteCaller
from queuety_async.store.interface import Conflict, Row, elsewhere
from queuety_async.store.sqlite import writing
from queuety_async.store.sqlite.connection import query
from queuety_async.store.sqlite.ids import Ids
from queuety_async.store.sqlite.setup import WAL_LIMIT
from queuety_async.values.keyring import Keyring

T = TypeVar("T")

_WAL_RESET_BUG = sqlite3.sqlite_version_info < (3, 51, 3)
_LEGACY_TRANSACTIONS = -1
TAKE_LOCK = "DELETE FROM queuety_meta WHERE 0"


def leaving_checkpoints() -> tuple[str, ...]:
    """What to run on a caller's connection."""
    return ("PRAGMA wal_autocheckpoint = 0", f"PRAGMA journal_size_limit = {WAL_LIMIT}") if _WAL_RESET_BUG else ()


class Borrowed:
    holds_the_writer = True

    def __init__(self, caller: SqliteCaller, ids: Ids, keys: Keyring) -> None:
        self.keys = keys
        self._caller = caller
        self._ids = ids

    async def _run(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        def plainly(connection: sqlite3.Connection) -> T:
            texts, connection.text_factory = connection.text_factory, str
            try:
                with contextlib.closing(sqlite3.Cursor(connection)) as cursor:  # It has no row factory.
                    return work(cursor)
            finally:
                connection.text_factory = texts

        try:
            result: T = await self._caller.run(plainly)
        except sqlite3.OperationalError as error:
            busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            advice = " Retry the transaction. If it reads before it writes, begin it with BEGIN IMMEDIATE." * busy
            raise StoreUnavailable(f"The connection given as connection=: {error}.{advice}") from error
        return result

    async def join(self, path: Path, label: str) -> bool:
        """Take the write lock in the caller's transaction, if they have one. Reading first could make it fail."""

        def join(cursor: sqlite3.Cursor) -> bool:
            connection, theirs = cursor.connection, cursor.execute("PRAGMA database_list").fetchall()[0][2]
            if not (os.path.exists(theirs) and path.samefile(theirs)):
                raise elsewhere(repr(theirs or ":memory:"), label)
            for setting in leaving_checkpoints():
                cursor.execute(setting).fetchall()
            legacy = getattr(connection, "autocommit", _LEGACY_TRANSACTIONS) == _LEGACY_TRANSACTIONS
            if connection.in_transaction:
                cursor.execute(TAKE_LOCK)
            elif legacy and connection.isolation_level is not None:  # It begins one before each first write.
                cursor.execute("BEGIN IMMEDIATE")
            return connection.in_transaction

        return await self._run(join)

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._run(lambda cursor: query(cursor, sql, *parameters))

    async def new_ids(self, count: int) -> Sequence[int]:
        return await self._run(lambda cursor: self._ids.take(cursor, count))

    async def commit(self, changes: Changes) -> None:
        def write(cursor: sqlite3.Cursor) -> None:
            if not cursor.connection.in_transaction:
                raise ValueError("The transaction of connection= ended during the call. Await the call first.")
            cursor.execute("SAVEPOINT queuety")
            try:
                writing.apply(cursor, changes, counted=False)
            except BaseException as error:
                if cursor.connection.in_transaction:  # A full disk rolls all of it back.
                    cursor.execute("ROLLBACK TO queuety").execute("RELEASE queuety")
                if isinstance(error, sqlite3.IntegrityError):
                    raise Conflict from None
                raise
            cursor.execute("RELEASE queuety")

        await self._run(write)
