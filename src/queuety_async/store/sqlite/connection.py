"""A SQLite connection on its own thread, where a whole transaction costs one hop."""

from __future__ import annotations

import contextlib
import functools
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import aiosqlite
import anyio.to_thread
from pydantic_core import to_json

from queuety_async.errors import DamagedData, StoreUnavailable
from queuety_async.store.interface import PATIENCE, Locked, Row

T = TypeVar("T")

_MACROS = {
    r"IN_(?:INTS|TEXTS)\((\$\d+)\)": r"IN (SELECT value FROM json_each(\1))",
    r"PAIRS\((\$\d+)\)": r"(SELECT CAST(key AS INTEGER) AS id, value AS n FROM json_each(\1))",
    r"BYTES\((\$\d+)\)": r"\1",
    r"\$(\d+)": r":p\1",
}


@functools.lru_cache(maxsize=256)
def translate(sql: str) -> str:
    for pattern, expansion in _MACROS.items():
        sql = re.sub(pattern, expansion, sql)
    return sql


def query(cursor: sqlite3.Cursor, sql: str, *parameters: Any) -> list[Any]:
    """Run shared SQL."""
    bound = {
        f"p{number}": to_json(value).decode() if isinstance(value, list | dict) else value
        for number, value in enumerate(parameters, 1)
    }
    try:
        return cursor.execute(translate(sql), bound).fetchall()
    except sqlite3.OperationalError as error:
        if not str(error).startswith("Could not decode"):
            raise
    # One value that is not UTF-8 must not hide the other rows.
    cursor.connection.text_factory = _text_or_bytes
    try:
        return cursor.execute(translate(sql), bound).fetchall()
    finally:
        cursor.connection.text_factory = str


@contextlib.contextmanager
def transaction(cursor: sqlite3.Cursor) -> Iterator[None]:
    with cursor.connection:  # It rolls back after an error.
        cursor.execute("BEGIN IMMEDIATE")
        yield
        # As SQL: after a full disk has rolled the transaction back, `commit()` would report success.
        cursor.execute("COMMIT")


def _text_or_bytes(stored: bytes) -> str | bytes:
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored


class DamagedFile(DamagedData, StoreUnavailable):
    """Also a storage fault, so that the runtime holds its results and serves what it still can."""


class _Outcome:
    def __init__(self, value: object) -> None:
        self.fetchall = lambda: value


class _Callable(sqlite3.Connection):
    """Its `execute` runs a function. That is the public way to have aiosqlite's thread do several statements."""

    def execute(self, sql: str, work: Any = (), /) -> Any:
        return _Outcome(work(self.cursor()))


class Connection:
    def __init__(self, inner: aiosqlite.Connection, label: str) -> None:
        self._inner = inner
        self._label = label

    @classmethod
    async def open(cls, uri: str, label: str) -> Connection:
        # When aiosqlite fails to connect, its thread answers later, perhaps to a loop that has closed.
        await anyio.to_thread.run_sync(lambda: sqlite3.connect(uri, uri=True).close())
        options: dict[str, Any] = {"isolation_level": None, "timeout": PATIENCE / 4, "cached_statements": 512}
        return cls(await aiosqlite.connect(uri, uri=True, factory=_Callable, **options), label)

    async def run(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        """Cancelling stops only the wait: `work` still runs."""
        try:
            return cast(T, await self._inner.execute_fetchall("", cast(Any, work)))
        except (sqlite3.DatabaseError, OSError) as error:
            if type(error) in (sqlite3.DataError, sqlite3.ProgrammingError):
                raise
            if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) == sqlite3.SQLITE_BUSY:
                advice = "If the calling code has a transaction open on it, pass that as connection=, or commit first."
                raise Locked(f"{self._label}: {error}. {advice}") from error
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                advice = "Restore a backup, or rescue what is left with the sqlite3 shell's `.recover`."
                raise DamagedFile(f"{self._label} is damaged: {error}. {advice}") from error
            raise StoreUnavailable(f"{self._label}: {error}.") from error

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self.run(lambda cursor: query(cursor, sql, *parameters))

    async def close(self) -> None:
        await self._inner.close()
