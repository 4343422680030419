"""From what a caller passes as `connection=` to the driver's connection, inside the caller's transaction."""

from __future__ import annotations

import gc
import sys
from typing import Any

import asyncpg


def _from_sqlalchemy(given: object, *classes: str) -> bool:
    module = sys.modules.get("sqlalchemy.ext.asyncio")
    return module is not None and isinstance(given, tuple(getattr(module, name) for name in classes))


def _lent_by_sqlalchemy(driver: object) -> bool:
    """Nothing on the connection says so, but SQLAlchemy's wrapper refers to it. Too slow to ask of every dispatch."""
    if "sqlalchemy.dialects.postgresql.asyncpg" not in sys.modules:
        return False
    wrapper = sys.modules["sqlalchemy.engine"].AdaptedConnection
    return any(isinstance(holder, wrapper) for holder in gc.get_referrers(driver))


async def driver_of(given: Any) -> Any:
    """SQLAlchemy sends `BEGIN` and `SAVEPOINT` only with its next statement. Ours would slip in before them."""
    if _from_sqlalchemy(given, "AsyncSession", "async_scoped_session"):
        given = await given.connection()
    if _from_sqlalchemy(given, "AsyncConnection") and given.dialect.driver == "asyncpg":
        await given.exec_driver_sql("SELECT 1")
        return (await given.get_raw_connection()).driver_connection
    if not isinstance(given, asyncpg.Connection | asyncpg.pool.PoolConnectionProxy):
        raise TypeError(
            "connection= takes an asyncpg connection, or SQLAlchemy's AsyncSession or AsyncConnection on asyncpg, "
            f"not {type(given).__name__}. From a pool, use `async with pool.acquire() as connection`."
        )
    if not given.is_in_transaction() and _lent_by_sqlalchemy(given):
        raise ValueError(
            "SQLAlchemy has not begun a transaction on this connection yet, so a rollback would not take the run "
            "back. Pass the AsyncSession or AsyncConnection itself as connection=."
        )
    return given
