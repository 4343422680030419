"""A migration survives kills, company and damage, and a process that meets a newer format stops."""

import asyncio
import json
import logging
import re
from pathlib import Path

import asyncpg
import pytest
from click.testing import CliRunner

from format import flows
from format.migrator import marking, spaces
from format.rows import contents, sql, stored_format
from queuety_async import DamagedData, IncompatibleDatabase, Queuety, handler
from queuety_async.cli import main
from queuety_async.store.migrations import format_1, upgrading
from queuety_async.store.schema import FORMAT

MIGRATOR = Path(__file__).with_name("migrator.py")
TEXTS = """
    SELECT head FROM queuety_runs UNION ALL SELECT body FROM queuety_definitions
    UNION ALL SELECT value FROM queuety_records WHERE name <> 'policy'"""
"""Without the policy, which any runtime stores anew if its text is not as it would write it."""
LAYOUT = {
    "sqlite": ["SELECT type, name, tbl_name, sql FROM sqlite_master"],
    "postgres": [
        """SELECT relname::text, relkind::text, reloptions::text, attnum::int, attname::text,
            format_type(atttypid, atttypmod), attnotnull, attcollation::int, atthasdef, attcompression::text
        FROM pg_class c LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
        WHERE relnamespace = 'public'::regnamespace""",
        "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
        "SELECT pg_get_constraintdef(oid), conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace",
        "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace",
    ],
}


async def opened(database):
    async with Queuety(database, worker=False):
        return database


def mark_headers(monkeypatch):
    headers = format_1.MIGRATION.rewrites[0]
    monkeypatch.setattr(headers, "convert", marking(headers.convert))


async def times_rewritten(database):
    return [spaces(text) for (text,) in await sql(database, TEXTS)]


async def test_migrated_schema_equals_a_new_one(restore, store, request, tmp_path):
    async def layout(database):
        rows = [row for query in LAYOUT[store] for row in await sql(await opened(database), query)]
        return sorted(re.sub(r"(\\n|\s)+", " ", repr(row)) for row in rows)

    new = str(tmp_path / "new.db") if store == "sqlite" else request.getfixturevalue("cluster").new_database()
    assert await layout(await restore(1)) == await layout(new) != []


async def test_each_row_is_rewritten_once_however_often_the_migration_is_killed(restore, spawn):
    database = await restore(1)
    texts = len(await times_rewritten(database))
    first, second, last = [await spawn(MIGRATOR, database, *pages) for pages in ([1], [5], [])]
    await first.send()
    await first.expect("hanging")
    await first.kill()
    assert 0 < sum(await times_rewritten(database)) < texts
    await second.send()
    for _ in range(3):
        await second.expect("page")
    await second.kill()  # Wherever it is in reading, converting or committing.
    assert 0 in await times_rewritten(database)
    await last.send()
    await last.finish()
    assert await times_rewritten(database) == [1] * texts


@pytest.mark.stores("sqlite", "postgres", "pgbouncer")
async def test_processes_that_open_at_once_rewrite_each_row_once_and_all_see_the_whole(restore, spawn):
    database = await restore(1)
    texts, ((runs,),) = len(await times_rewritten(database)), await sql(database, "SELECT count(*) FROM queuety_runs")
    children = [await spawn(MIGRATOR, database) for _ in range(2)]
    for child in children:
        await child.expect("ready")
    for child in children:
        await child.send()
    assert [(await child.finish())[-1] for child in children] == [f"open {runs}"] * 2
    assert await times_rewritten(database) == [1] * texts


async def test_page_that_another_process_has_committed_meanwhile_is_not_written_again(restore, spawn, monkeypatch):
    database = await restore(1)
    other, read = await spawn(MIGRATOR, database), upgrading._page

    async def overtaken(*arguments):
        await other.send()
        await other.finish()
        return await read(*arguments)

    monkeypatch.setattr(upgrading, "_page", overtaken)
    mark_headers(monkeypatch)
    assert set(await times_rewritten(await opened(database))) == {1}


async def test_rows_that_do_not_change_are_not_written(restore, store):
    database, job = await restore(1), """body LIKE '%"form":"job"%'"""
    if store == "sqlite":
        refuse = "BEGIN SELECT raise(ABORT, ''); END"
        await sql(database, f"CREATE TRIGGER kept BEFORE UPDATE ON queuety_definitions WHEN NOT old.{job} {refuse}")
    else:
        await sql(database, f"ALTER TABLE queuety_definitions ADD CHECK ({job}) NOT VALID")
    bodies = await sql(await opened(database), f"SELECT {job}, body LIKE '%inherited%' FROM queuety_definitions")
    assert set(bodies) == {(True, True), (False, False)}


async def test_page_of_large_rows_is_short(restore, monkeypatch):
    convert, pages = upgrading._convert, []

    def measured(rewrite, page):
        pages.append([len(text) for _, text in page])
        return convert(rewrite, page)

    monkeypatch.setattr(upgrading, "_convert", measured)
    monkeypatch.setattr(upgrading, "_PAGE_CHARACTERS", 5000)
    await opened(await restore(1))
    assert max(sum(sizes[:-1]) for sizes in pages) < 5000 < max(map(sum, pages))


async def test_damaged_rows_stay_as_they_are_and_the_other_runs_open(restore, store, caplog):
    database = await restore(1)
    garbage = "CAST(x'ff00fe' AS TEXT)" if store == "sqlite" else "'[['"
    await sql(database, f"UPDATE queuety_journal SET events = {garbage} WHERE run = 1 AND seq = 1")
    await sql(database, "UPDATE queuety_runs SET head = 'garbage' WHERE id = 2")
    await sql(database, "UPDATE queuety_records SET value = '{' WHERE name = 'schedule:daily'")
    async with Queuety(database, worker=False) as q:
        assert "Damaged rows were left as they are" in caplog.text
        for damaged in (1, 2):
            with pytest.raises(DamagedData):
                await q.export_workflow(damaged)
        assert (await q.export_workflow(3))["status"] == "cancelled"
    assert await sql(database, f"SELECT run, seq FROM queuety_journal WHERE events = {garbage}") == [(1, 1)]
    assert await sql(database, "SELECT head FROM queuety_runs WHERE id = 2") == [("garbage",)]
    assert await sql(database, "SELECT name FROM queuety_records WHERE value = '{'") == [("schedule:daily",)]


@pytest.mark.stores("sqlite")
async def test_rows_with_damaged_keys_hide_no_others(restore, monkeypatch):
    database = await restore(1)
    await sql(database, "INSERT INTO queuety_definitions VALUES (x'00', 0, '[]'), (x'01', 0, '[]'), (x'02', 0, '[]')")
    monkeypatch.setattr(upgrading, "_PAGE_ROWS", 2)
    monkeypatch.setattr(format_1.MIGRATION.rewrites[2], "convert", lambda text, _: text + " ")
    left = await sql(await opened(database), "SELECT body FROM queuety_definitions WHERE body NOT LIKE '% '")
    assert left == [("[]",)] * 3


async def test_migrate_command_shows_progress_apart_from_its_data(restore, monkeypatch):
    database = await restore(1)
    monkeypatch.setattr(upgrading, "_REPORT_EVERY", 0)
    done = await asyncio.to_thread(CliRunner().invoke, main, ["migrate", "--db", database, "--json"])
    assert (done.exit_code, json.loads(done.stdout)) == (0, {"ready": True})
    shares = [int(share) for share in re.findall(r"Migrated \d+ of \d+ rows \((\d+)%\)", done.stderr)]
    assert shares == sorted(shares) and shares[0] == 0 and shares[-1] == 100 and len(set(shares)) > 2
    assert await stored_format(database) == FORMAT
    again = await asyncio.to_thread(CliRunner().invoke, main, ["migrate", "--db", database])
    assert (again.exit_code, again.stderr) == (0, "")


async def raise_format(database):
    """As the first transaction of a later release's migration does. Returns what is then stored."""
    await sql(database, "UPDATE queuety_meta SET value = value + 1 WHERE name = 'format'")
    return await runs_and_records(database)


async def runs_and_records(database):
    """A process that stops takes its own heartbeat and fence away."""
    stored = await contents(database)
    return {table: rows for table, rows in stored.items() if table not in ("queuety_heartbeats", "queuety_writers")}


def newer():
    return pytest.raises(IncompatibleDatabase, match=f"format {FORMAT + 1}, from a newer release.*Upgrade")


@handler(name="migrating.held")
async def held(ctx):
    ctx.deps["began"].set()
    await ctx.deps["go"].wait()


async def test_worker_that_meets_a_newer_format_writes_nothing_and_says_so(database, caplog):
    deps = {"began": asyncio.Event(), "go": asyncio.Event()}
    async with Queuety(database, deps=deps) as q:
        result = asyncio.ensure_future(q.result(await q.dispatch(held)))
        await deps["began"].wait()
        before = await raise_format(database)
        deps["go"].set()
        with newer():
            await result
        with newer():
            await q.workflow_status(1)
    assert await runs_and_records(database) == before
    assert any("newer release" in each.message and each.levelno == logging.CRITICAL for each in caplog.records)


@pytest.mark.parametrize("columns_changed", [False, True])
async def test_client_that_meets_a_newer_format_writes_nothing_and_says_so(database, columns_changed):
    async with Queuety(database, worker=False) as q:
        await q.dispatch(flows.add)
        if columns_changed:
            await sql(database, "ALTER TABLE queuety_records RENAME COLUMN stamp TO other")
        before = await raise_format(database)
        with newer():
            await q.dispatch(flows.add)
    assert await runs_and_records(database) == before


@pytest.mark.stores("postgres")
async def test_dispatch_through_a_callers_connection_meets_a_newer_format_too(database):
    connection = await asyncpg.connect(database.partition("?")[0])
    async with Queuety(database, worker=False) as q:
        await q.dispatch(flows.add, connection=connection)
        before = await raise_format(database)
        async with connection.transaction():
            with newer():
                await q.dispatch(flows.add, connection=connection)
    await connection.close()
    assert await runs_and_records(database) == before
