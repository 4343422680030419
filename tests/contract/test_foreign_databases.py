"""A database that is not ours, or is from a newer release, gets a clear error and is left as it was."""

import contextlib
import sqlite3

import asyncpg
import pytest

from contract.parts import count, run
from queuety_async import IncompatibleDatabase, NotRunning, Queuety, QueuetyError


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def refused(path, says, error=IncompatibleDatabase, **options):
    before = contents(path.parent)
    q = Queuety(path, **options)
    with pytest.raises(error, match=says) as caught:
        await q.start()
    assert path.name in str(caught.value)
    assert contents(path.parent) == before
    with pytest.raises(NotRunning):
        await q.dispatch(count)


@pytest.mark.parametrize(
    "content",
    [b"x", b"\n", b"name,price\r\ntea,3\r\n", bytes(range(256)) * 40, b"SQLite format 3\0" + b"\xff" * 5000],
    ids=len,
)
async def test_file_that_is_no_database_is_untouched(tmp_path, content):
    (tmp_path / "notes.db").write_bytes(content)
    await refused(tmp_path / "notes.db", "another path")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("table", ["queuety_jobs (id)", "queuety_meta (id)", "queuety_meta (name, value)"])
async def test_tables_with_our_prefix_that_we_did_not_make_are_untouched(tmp_path, journal, table):
    execute(tmp_path / "app.db", f"PRAGMA journal_mode = {journal}; CREATE TABLE {table}")
    await refused(tmp_path / "app.db", "did not make")


async def test_file_from_a_newer_release_is_untouched(tmp_path):
    async with Queuety(tmp_path / "app.db") as q:
        await run(q, count)
    execute(tmp_path / "app.db", "UPDATE queuety_meta SET value = value + 1 WHERE name = 'format'")
    await refused(tmp_path / "app.db", "newer release.*Upgrade")


async def test_create_false_makes_no_file_and_no_table(tmp_path):
    await refused(tmp_path / "typo.db", "typo.db", QueuetyError, create=False)
    execute(tmp_path / "app.db", "CREATE TABLE users (name)")
    await refused(tmp_path / "app.db", "migrate", create=False)


async def test_folder_or_path_in_a_missing_folder_is_refused_with_the_cause(tmp_path):
    (tmp_path / "data").mkdir()
    await refused(tmp_path / "data", "must be a writable file", QueuetyError)
    await refused(tmp_path / "missing" / "app.db", "directory that exists", QueuetyError)


async def test_applications_own_tables_and_version_are_kept(tmp_path):
    path = tmp_path / "app.db"
    execute(path, "PRAGMA user_version = 7; CREATE TABLE users (name); INSERT INTO users VALUES ('Ada')")
    async with Queuety(path) as q:
        await run(q, count, idempotency_key="k")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT name, user_version FROM users, pragma_user_version").fetchall() == [
            ("Ada", 7)
        ]
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        assert [name for name in names if not name.startswith("queuety_")] == ["users"]
        assert connection.execute("SELECT count(*) FROM queuety_workflow_dispatch_keys").fetchall() == [(1,)]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("newer", [False, True])
async def test_postgres_schema_that_is_foreign_or_newer_is_untouched(database, newer):
    if newer:
        async with Queuety(database) as q:
            await run(q, count)
    server, _, schema = database.partition("?schema=")
    connection = await asyncpg.connect(server, server_settings={"search_path": schema})

    async def dump():
        tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
        return {name: await connection.fetch(f"SELECT xmin::text, * FROM {name}") for (name,) in tables}

    try:
        await connection.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
        await connection.execute(
            "UPDATE queuety_meta SET value = value + 1 WHERE name = 'format'"
            if newer
            else "CREATE TABLE queuety_jobs (id int)"
        )
        before = await dump()
        with pytest.raises(IncompatibleDatabase, match="newer release" if newer else "did not make"):
            await Queuety(database).start()
        assert await dump() == before != {}
    finally:
        await connection.close()
