"""Noticing that another process has committed. SQLite has no notifications, so a thread polls."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from queuety_async.store.interface import PATIENCE
from queuety_async.store.sqlite.connection import Connection

_ALONE = 0.02
_IN_COMPANY = 0.002
"""Seconds between polls: for a process that has the database to itself, and after another has committed."""
_COMPANY_LASTS = 2.0


def _data_version(cursor: sqlite3.Cursor) -> int:
    return int(cursor.execute("PRAGMA data_version").fetchall()[0][0])


class Notifications:
    def __init__(self) -> None:
        self._seen = -1
        self._company_until = 0.0

    async def take(self, writer: Connection) -> bool:
        """Ask the writer's connection, which does not count its own commits."""
        seen, self._seen = self._seen, await writer.run(_data_version)
        if seen not in (-1, self._seen):
            self._company_until = time.monotonic() + _COMPANY_LASTS
        return seen != self._seen

    @contextlib.contextmanager
    def watching(self, path: Path, on_commit: Callable[[], None]) -> Iterator[None]:
        """Call back on the event loop soon after any process, this one too, has committed."""
        loop, stop = asyncio.get_running_loop(), threading.Event()

        def poll() -> None:
            seen = None
            # Without hints, the periodic survey still finds all.
            with contextlib.suppress(sqlite3.Error, RuntimeError):
                uri = f"{path.as_uri()}?mode=rw"
                with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=PATIENCE)) as connection:
                    cursor = connection.cursor()
                    while not stop.wait(_IN_COMPANY if time.monotonic() < self._company_until else _ALONE):
                        if seen != (seen := _data_version(cursor)):
                            loop.call_soon_threadsafe(on_commit)

        thread = threading.Thread(target=poll, name="queuety-notifications", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)
