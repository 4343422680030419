"""A sequence of ids outside the database, where a caller's rollback cannot take them back.

It is zero until a caller's transaction first dispatches. Until then the writer counts on from the last id that was
committed, which costs nothing. From then on it takes its ids here too: callers do not wait for their turn, so they
could overtake it at every try.
"""

from __future__ import annotations

import mmap
import sqlite3
import threading
from pathlib import Path

from queuety_async.store.sqlite import locks, writing


class Ids:
    def __init__(self, directory: Path) -> None:
        with (directory / "last-id").open("a+b") as file:
            if not file.tell():
                file.truncate(8)
            self._memory = mmap.mmap(file.fileno(), 8)
        self._directory = directory
        self._guard = threading.Lock()
        self._turn: locks.Turn | None = None

    def in_use(self) -> bool:
        """It comes into use under the database's write lock."""
        return any(self._memory[:])

    def take(self, cursor: sqlite3.Cursor, count: int) -> range:
        committed = writing.last_id(cursor)  # The file is not synced, and may be older or newer than the database.
        with self._guard:
            turn = self._turn = self._turn or locks.Turn(self._directory, "last-id-turn")
            turn.take()
            try:
                last = max(committed, int.from_bytes(self._memory[:]))
                self._memory[:] = (last + count).to_bytes(8)
            finally:
                turn.give_up()
        return range(last + 1, last + count + 1)

    def close(self) -> None:
        with self._guard:
            self._memory.close()
            if self._turn:
                self._turn.close()
