"""Operating-system locks beside the database: whose turn it is to write, and which workers are alive.

Each lock is an empty SQLite file with a transaction open. That gives locks which work on every platform,
die with their process, are not inherited by a fork, and also hold between two runtimes in one process.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from pathlib import Path

from queuety_async.store.interface import PATIENCE

_TURN = "turn"


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)


def _lock_file(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(exist_ok=True)
    connection = _connect(path, "rwc")
    connection.execute("PRAGMA journal_mode = OFF")
    return connection


def _is_busy(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


class Turn:
    """Held around each write and its automatic checkpoint.

    SQLite before 3.51.3 can lose commits when one connection checkpoints as another writes. Its own busy
    handler also sleeps for up to 100 ms at a time, which lets a busy writer starve the rest.
    """

    def __init__(self, directory: Path, name: str = _TURN) -> None:
        self._connection = _lock_file(directory / name)
        self.guard = threading.RLock()
        """Keeps the turn from being given up by another thread in the middle of a write."""

    def take(self) -> None:
        began = time.monotonic()
        while not self._connection.in_transaction:
            try:
                self._connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - began
                if not _is_busy(error) or waited > PATIENCE / 4:
                    raise
                time.sleep(0.0002 if waited < 0.5 else 0.005)

    def give_up(self) -> None:
        with self.guard:
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()


class Presence:
    """A worker's sign of life."""

    def __init__(self, directory: Path, worker: str) -> None:
        self._path = directory / worker
        self._connection = _lock_file(self._path)
        self._connection.execute("BEGIN EXCLUSIVE")

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(OSError):
            self._path.unlink()


def workers(directory: Path) -> list[str]:
    """Those that have a lock file, dead or alive."""
    return [path.name for path in directory.iterdir() if path.name.isalnum() and path.name != _TURN]


def is_dead(directory: Path, worker: str) -> bool:
    path = directory / Path(worker).name
    if not path.exists():
        return True
    try:
        with contextlib.closing(_connect(path, "ro")) as probe:
            probe.execute("PRAGMA schema_version").fetchall()
    except sqlite3.OperationalError:
        return False
    with contextlib.suppress(OSError):
        path.unlink()
    return True
