"""From what a caller passes as `connection=` to the driver's connection, inside the caller's transaction."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import sys
import weakref
from typing import Any

from queuety_async.store.callers import drivers
from queuety_async.store.callers.drivers import Caller, PostgresCaller, is_a
from queuety_async.store.calling_thread import on_callers_thread

_TURNS: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()


def _name(given: object) -> str:
    return f"{type(given).__module__}.{type(given).__qualname__}".removeprefix("builtins.")


def _inside_sqlalchemy(given: Any) -> Any:
    """It sends `BEGIN` and `SAVEPOINT` only with its next statement, and commits only what it knows to have begun."""
    connection = given if is_a(given, "sqlalchemy.engine", "Connection") else given.connection()
    connection.exec_driver_sql("SELECT 1").close()
    return connection.connection.driver_connection


def _inside_django(given: Any) -> Any:
    given.validate_thread_sharing()
    given.validate_no_broken_transaction()
    given.cursor().close()  # It connects, or renews a connection that has gone stale.
    return given.connection


def _lent_by_sqlalchemy(driver: object) -> bool:
    """Nothing on the connection says so, but SQLAlchemy's wrapper refers to it. Too slow to ask of every dispatch."""
    if "sqlalchemy.dialects.postgresql.asyncpg" not in sys.modules or not is_a(driver, "asyncpg", "Connection"):
        return False
    return any(is_a(holder, "sqlalchemy.engine", "AdaptedConnection") for holder in gc.get_referrers(driver))


def _is_async_sqlalchemy(given: object) -> bool:
    return is_a(given, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection", "async_scoped_session")


def one_at_a_time(given: Any) -> contextlib.AbstractAsyncContextManager[Any]:
    """Under `gather`, one call's rollback to its savepoint would take another's run back.

    A blocking connection needs no turns, and Django's or a scoped session stands for another one in each thread.
    """
    if not (_is_async_sqlalchemy(given) or drivers.asynchronous(given)):
        return contextlib.nullcontext()
    scoped = is_a(given, "sqlalchemy.ext.asyncio", "async_scoped_session")
    return _TURNS.setdefault(id(given() if scoped else given), asyncio.Lock())


async def caller_of(given: Any, *, blocking: bool) -> Caller:
    is_async = _is_async_sqlalchemy(given)
    if blocking and (is_async or drivers.asynchronous(given)):
        raise TypeError(f"A blocking call cannot use a {_name(given)}. Await the call on a Queuety instead.")
    driver = given
    if is_async:
        driver = await (given() if callable(given) else given).run_sync(_inside_sqlalchemy)
    elif is_a(given, "sqlalchemy.orm", "Session", "scoped_session") or is_a(given, "sqlalchemy.engine", "Connection"):
        driver = await on_callers_thread(lambda: _inside_sqlalchemy(given))
    elif is_a(given, "django.utils.connection", "ConnectionProxy") or is_a(
        given, "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        driver = await on_callers_thread(lambda: _inside_django(given))
    caller = drivers.blocking(driver) or drivers.asynchronous(driver)
    if caller is None:
        raise TypeError(
            "connection= takes a SQLAlchemy session or connection, a Django connection, or a psycopg, asyncpg, "
            f"aiosqlite or sqlite3 connection, not {_name(driver)}. From an engine or a pool, take a connection "
            "first, as in `async with pool.acquire() as connection`."
        )
    if isinstance(caller, PostgresCaller) and not caller.in_transaction and _lent_by_sqlalchemy(given):
        raise ValueError(
            "SQLAlchemy has not begun a transaction on this connection yet, so a rollback would not take the run "
            "back. Pass the AsyncSession or AsyncConnection itself as connection=."
        )
    return caller
