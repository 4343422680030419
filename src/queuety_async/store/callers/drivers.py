"""Each driver's connection as one of the two things that a store can work through."""

from __future__ import annotations

import contextlib
import functools
import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from queuety_async.store.calling_thread import on_callers_thread

_PLACEHOLDER = re.compile(r""""[^"]*"|'[^']*'|\$(\d+)""")


class PostgresCaller(NamedTuple):
    fetch: Callable[[str, Sequence[Any], float], Awaitable[Sequence[Any]]]
    """Takes a statement, its parameters and a timeout. Raises asyncpg's errors, or `ServerError`."""
    in_transaction: bool
    """Also if the driver begins one with the next statement."""


class SqliteCaller(NamedTuple):
    run: Callable[[Callable[[sqlite3.Connection], Any]], Awaitable[Any]]
    """Calls a function with the connection, on the thread that it belongs to."""


Caller: TypeAlias = PostgresCaller | SqliteCaller


class ServerError(OSError):
    """An error of psycopg's, with the attributes that asyncpg's have."""

    def __init__(self, error: Any) -> None:
        self.sqlstate, self.severity_en = error.diag.sqlstate, error.diag.severity_nonlocalized
        super().__init__(error.diag.message_primary or str(error))


def is_a(given: object, module: str, *classes: str) -> bool:
    """Nothing is an instance of a class whose module was never imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(given, tuple(getattr(loaded, name, ()) for name in classes))


@functools.lru_cache(maxsize=256)
def _pyformat(sql: str) -> str:
    return _PLACEHOLDER.sub(lambda found: f"%({found[1]})s" if found[1] else found[0], sql.replace("%", "%%"))


def _arguments(sql: str, parameters: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    # Both versions take a tuple for a row, and a list for an array.
    return _pyformat(sql), {str(n): [*each] if type(each) is tuple else each for n, each in enumerate(parameters, 1)}


@contextlib.contextmanager
def _server_errors(connection: Any) -> Iterator[None]:
    try:
        yield
    except connection.Error as error:
        raise ServerError(error) from None


def _psycopg(connection: Any, fetch: Callable[[str, Sequence[Any], float], Awaitable[Sequence[Any]]]) -> Caller:
    return PostgresCaller(fetch, not connection.autocommit or bool(connection.info.transaction_status))


def _blocking_psycopg(connection: Any, new_cursor: Callable[[], Any]) -> Caller:
    def fetch(sql: str, parameters: Sequence[Any]) -> Any:
        with _server_errors(connection), new_cursor() as cursor:
            cursor.execute(*_arguments(sql, parameters))
            return cursor.fetchall() if cursor.description else []

    return _psycopg(connection, lambda sql, parameters, _: on_callers_thread(lambda: fetch(sql, parameters)))


def blocking(connection: Any) -> Caller | None:
    """Cursors are made apart from the connection's factories, which may give rows of any shape."""
    if isinstance(connection, sqlite3.Connection):
        return SqliteCaller(lambda work: on_callers_thread(lambda: work(connection)))
    if is_a(connection, "psycopg", "Connection"):
        psycopg = sys.modules["psycopg"]
        return _blocking_psycopg(connection, lambda: psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row))
    if is_a(connection, "psycopg2.extensions", "connection"):
        plain = sys.modules["psycopg2.extensions"].cursor
        return _blocking_psycopg(connection, lambda: plain(connection))
    return None


def asynchronous(connection: Any) -> Caller | None:
    if is_a(connection, "aiosqlite", "Connection"):
        # It has no public way to run several statements that a cancellation cannot part.
        return SqliteCaller(lambda work: connection._execute(work, connection._conn))
    if is_a(connection, "asyncpg", "Connection") or is_a(connection, "asyncpg.pool", "PoolConnectionProxy"):
        return PostgresCaller(
            lambda sql, parameters, timeout: connection.fetch(sql, *parameters, timeout=timeout),
            connection.is_in_transaction(),
        )
    if not is_a(connection, "psycopg", "AsyncConnection"):
        return None
    psycopg = sys.modules["psycopg"]

    async def fetch(sql: str, parameters: Sequence[Any], timeout: float) -> Any:
        with _server_errors(connection):
            async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
                await cursor.execute(*_arguments(sql, parameters))
                return await cursor.fetchall() if cursor.description else []

    return _psycopg(connection, fetch)
