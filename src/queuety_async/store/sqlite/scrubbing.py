"""Rewriting a file so that nothing of its deleted rows is left.

`secure_delete` is not enough: it misses the stale copies that a page keeps after its cells were moved.
"""

from __future__ import annotations

import contextlib
import sqlite3
import time
from pathlib import Path

from queuety_async.store.interface import PATIENCE
from queuety_async.store.sqlite import locks, setup, writing

_READERS_WAIT = 100
"""Milliseconds for which one try at emptying the log holds up writers while it waits for readers."""


def _empty_log(cursor: sqlite3.Cursor) -> bool:
    ((usual,),) = cursor.execute("PRAGMA busy_timeout").fetchall()
    cursor.execute(f"PRAGMA busy_timeout = {_READERS_WAIT}").fetchall()
    busy = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
    cursor.execute(f"PRAGMA busy_timeout = {usual}").fetchall()
    return not busy


def scrub(cursor: sqlite3.Cursor, lock_directory: Path) -> None:
    setup.configure(cursor)
    cursor.execute("PRAGMA temp_store = FILE")  # Or the copy that VACUUM makes would be held in memory.
    # Each checkpoint must directly follow a commit, in the same turn. See `borrowing`.
    cursor.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
    with contextlib.closing(locks.Turn(lock_directory)) as turn:
        turn.take()
        cursor.execute("VACUUM")
        give_up = time.monotonic() + PATIENCE
        while not _empty_log(cursor):
            turn.give_up()
            if time.monotonic() > give_up:
                raise sqlite3.OperationalError(
                    "another connection's open transaction can still see the old pages. End it, and scrub again"
                )
            time.sleep(_READERS_WAIT / 1000)
            turn.take()
            cursor.execute(writing.TOUCH)
