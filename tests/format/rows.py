"""Looking at a database from outside."""

import contextlib
import sqlite3

import asyncpg


async def sql(database, statement):
    if not database.startswith("postgresql"):
        with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
    server, _, schema = database.partition("?schema=")
    connection = await asyncpg.connect(server, statement_cache_size=0)
    try:
        async with connection.transaction():
            await connection.execute(f"SET LOCAL search_path = {schema or 'public'}")
            return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()


async def contents(database):
    """Every row of every table."""
    listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
    if database.startswith("postgresql"):
        listing = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    tables = [name for (name,) in await sql(database, listing)]
    return {name: sorted(await sql(database, f"SELECT * FROM {name}"), key=repr) for name in tables}


async def stored_format(database):
    return (await sql(database, "SELECT value FROM queuety_meta WHERE name = 'format'"))[0][0]
