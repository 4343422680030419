import contextlib

import pytest

from support.connections import Own, is_postgres, orders_table, rows


@pytest.fixture
def orders(q, database):
    """Makes the application's table. `orders()` is what has been committed to it."""
    rows(database, f"CREATE TABLE {orders_table(database)} (run int8)")
    return lambda: sorted(run for (run,) in rows(database, f"SELECT run FROM {orders_table(database)}"))


@pytest.fixture
async def connect(q, database, orders):
    """`await connect(kind)` gives a connection of the application's."""
    async with contextlib.AsyncExitStack() as stack:
        usual = "asyncpg" if is_postgres(database) else "aiosqlite"
        yield lambda kind=usual, to=database: stack.enter_async_context(Own(kind, to, q))
