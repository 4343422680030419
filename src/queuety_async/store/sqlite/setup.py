"""Making a SQLite file ready: checking that it is ours to use, its settings and tables, and its side of a migration."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from queuety_async.errors import IncompatibleDatabase
from queuety_async.store import migrations, schema
from queuety_async.store.interface import PATIENCE, Row
from queuety_async.store.migrations import MOVE_BOOKMARK, REMOVE_BOOKMARK, Migration, Rewrite
from queuety_async.store.sqlite import locks
from queuety_async.store.sqlite.connection import Connection, query, transaction

TYPES = {"text": "TEXT", "int": "INTEGER", "float": "REAL", "bytes": "BLOB", "index_only": " WITHOUT ROWID"}
TYPES |= {"find": "instr", "char": "char"}

WAL_LIMIT = 64 * 2**20
_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, a plain fsync does not reach the disk.
    f"journal_size_limit = {WAL_LIMIT}",
    "cache_size = -16000",
    "temp_store = MEMORY",
    "secure_delete = OFF",
)


def stored_format(cursor: sqlite3.Cursor, label: str, *, create: bool) -> int:
    """Only reads."""
    try:
        listed = cursor.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'queuety_*'")
        tables = [name for (name,) in listed.fetchall()]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            raise
        raise IncompatibleDatabase(
            f"{label} is not a usable SQLite database: it is another kind of file, or its start is damaged. "
            "Give another path, or restore a backup."
        ) from None
    columns = {row[1] for row in cursor.execute("PRAGMA table_info(queuety_meta)").fetchall()}
    rows = cursor.execute(schema.FORMAT_QUERY).fetchall() if tables and columns >= {"name", "value"} else []
    return schema.check(label, tables, rows[0][0] if rows else None, create=create)


def _use_wal(cursor: sqlite3.Cursor) -> None:
    # The switch can ignore the busy timeout while another process is reading.
    give_up = time.monotonic() + PATIENCE
    while True:
        try:
            (mode,) = cursor.execute("PRAGMA journal_mode = WAL").fetchall()[0]
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            if time.monotonic() > give_up:
                raise sqlite3.OperationalError(
                    "an open transaction keeps it from being set up. Run `queuety migrate` first"
                ) from error
            time.sleep(0.005)
    if mode not in ("wal", "memory"):
        raise sqlite3.OperationalError("this file system does not support write-ahead logging; use a local disk")


def configure(cursor: sqlite3.Cursor) -> None:
    for setting in _SETTINGS:
        cursor.execute(f"PRAGMA {setting}").fetchall()


def is_ready(cursor: sqlite3.Cursor, label: str, *, create: bool) -> bool:
    """Whether `prepare` has nothing to do."""
    has_tables = stored_format(cursor, label, create=create) > 0
    return has_tables and cursor.execute("PRAGMA journal_mode").fetchall()[0][0] == "wal"


def prepare(cursor: sqlite3.Cursor, label: str) -> None:
    """The caller has the turn to write."""
    _use_wal(cursor)
    with transaction(cursor):
        for statement in () if stored_format(cursor, label, create=True) else schema.creation(TYPES):
            cursor.execute(statement)


class Upgrade:
    """The `migrations.Database` of a file."""

    def __init__(
        self,
        connection: Connection,
        in_turn: Callable[[Callable[[sqlite3.Cursor], Any]], Awaitable[Any]],
        lock_directory: Path,
        label: str,
    ) -> None:
        self.label = label
        self._connection = connection
        self._in_turn = in_turn
        self._locks = lock_directory

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._connection.fetch(sql, *parameters)

    async def begin(self, migration: Migration) -> None:
        def is_due(cursor: sqlite3.Cursor) -> bool:
            # Listed before the format is read, so that none can be a worker of this release.
            workers = locks.workers(self._locks)
            if stored_format(cursor, self.label, create=False) != migration.source:
                return False
            if alive := [worker for worker in workers if not locks.is_dead(self._locks, worker)]:
                raise migrations.refusal(self.label, migration, alive)
            return True

        def change_tables(cursor: sqlite3.Cursor) -> None:
            with transaction(cursor):
                for statement in migration.beginning(TYPES) if is_due(cursor) else ():
                    cursor.execute(statement)

        # First without the turn, which a frozen worker may be holding.
        if await self._connection.run(is_due):
            await self._in_turn(change_tables)

    async def advance(self, old: str, new: str, rewrite: Rewrite, rows: Sequence[Row]) -> bool:
        def write(cursor: sqlite3.Cursor) -> bool:
            with transaction(cursor):
                if moved := query(cursor, MOVE_BOOKMARK, old, new):
                    update = f"UPDATE {rewrite.table} SET {rewrite.column} = ?2 WHERE {rewrite.key} = ?1"
                    cursor.executemany(update, rows)
            return bool(moved)

        return bool(await self._in_turn(write))

    async def finish(self, bookmark: str) -> None:
        await self._in_turn(lambda cursor: query(cursor, REMOVE_BOOKMARK, bookmark))
