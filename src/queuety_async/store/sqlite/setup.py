"""Making a SQLite file ready: checking that it is ours to use, its settings, and migrations."""

from __future__ import annotations

import sqlite3
import time

from queuety_async.errors import IncompatibleDatabase
from queuety_async.store import schema
from queuety_async.store.interface import PATIENCE

TYPES = {"text": "TEXT", "int": "INTEGER", "float": "REAL", "bytes": "BLOB", "index_only": " WITHOUT ROWID"}

_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, a plain fsync does not reach the disk.
    "journal_size_limit = 67108864",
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
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.005)
    if mode not in ("wal", "memory"):
        raise sqlite3.OperationalError("this file system does not support write-ahead logging; use a local disk")


def configure(cursor: sqlite3.Cursor) -> None:
    for setting in _SETTINGS:
        cursor.execute(f"PRAGMA {setting}").fetchall()


def is_ready(cursor: sqlite3.Cursor, label: str, *, create: bool) -> bool:
    current = stored_format(cursor, label, create=create) == schema.FORMAT
    return current and cursor.execute("PRAGMA journal_mode").fetchall()[0][0] == "wal"


def migrate(cursor: sqlite3.Cursor, label: str) -> None:
    """The caller has the turn to write."""
    _use_wal(cursor)
    with cursor.connection:
        cursor.execute("BEGIN IMMEDIATE")
        for statement in schema.statements(stored_format(cursor, label, create=True), TYPES):
            cursor.execute(statement)
