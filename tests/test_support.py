"""The servers and child processes that the other tests rely on do what those tests assume."""

import signal
import sys

import asyncpg
import pytest


async def test_a_crashed_cluster_drops_connections_and_keeps_commits(cluster):
    url = cluster.new_database()
    before = await asyncpg.connect(url)
    await before.execute("CREATE TABLE kept AS SELECT 7 AS n")

    cluster.restart(crash=True)

    with pytest.raises((asyncpg.PostgresConnectionError, asyncpg.InterfaceError, ConnectionError)):
        await before.execute("SELECT 1")
    after = await asyncpg.connect(url)
    assert await after.fetchval("SELECT n FROM kept") == 7
    await after.close()


@pytest.mark.stores("pgbouncer")
async def test_pgbouncer_shares_a_server_connection_between_clients(database):
    url = database.partition("?")[0]
    clients = [await asyncpg.connect(url, statement_cache_size=0) for _ in range(25)]
    backends = set()
    for client in clients:
        async with client.transaction():
            backends.add(await client.fetchval("SELECT pg_backend_pid()"))
    for client in clients:
        await client.close()
    assert len(backends) < len(clients)


async def test_a_paused_child_is_silent_until_resumed(spawn):
    child = await spawn("import sys; print(sys.argv[1]); print(input().upper()); input()", "ready")
    assert await child.readline() == "ready"
    child.pause()
    await child.send("hello")
    with pytest.raises(TimeoutError):
        await child.readline(timeout=0.2)
    child.resume()
    assert await child.readline() == "HELLO"
    await child.kill()
    assert child.returncode == -signal.SIGKILL


async def test_a_child_that_dies_early_shows_its_error(spawn):
    child = await spawn("raise SystemExit('out of cheese')")
    with pytest.raises(AssertionError, match="out of cheese"):
        await child.expect("ready")


@pytest.mark.stores("postgres")
@pytest.mark.skipif(sys.platform != "linux", reason="Needs prlimit.")
def test_server_takes_no_write_while_its_disk_is_full(cluster, database):
    cluster.sql("CREATE TABLE before_full_disk AS SELECT 1")
    with cluster.full_disk(), pytest.raises(RuntimeError, match="psql failed"):
        cluster.sql("INSERT INTO before_full_disk VALUES (2)")
    assert cluster.sql("SELECT count(*) FROM before_full_disk") == "1"


WITHOUT_PROGRAMS = """
import shutil, sys, pytest
shutil.which = lambda *arguments, **options: None
sys.exit(pytest.main(["-p", "conftest", "-rsfE", "--continue-on-collection-errors", "--asyncio-mode=auto"]))
"""
NEEDING_PROGRAMS = """
import shutil, pytest
from playwright.async_api import async_playwright
from support.postgres import ProgramMissing

def test_each_store(database): pass

def test_pooler():
    raise ExceptionGroup("in a task", [ProgramMissing("pgbouncer was not found.")])

async def test_browser():
    async with async_playwright() as playwright:
        await playwright.chromium.launch(executable_path=shutil.which("chromium"))

@pytest.mark.skip
def test_marked(): pass

@pytest.mark.stores("postgres")
def test_on_one_store(database): pass
"""


@pytest.mark.parametrize(
    ("no_skips", "code", "summary"), [("", 0, " 1 passed, 6 skipped"), ("1", 1, " 2 failed, 1 passed, 4 errors")]
)
async def test_a_missing_program_skips_by_name_unless_skips_are_forbidden(spawn, tmp_path, no_skips, code, summary):
    (tmp_path / "test_needy.py").write_text(NEEDING_PROGRAMS)
    (tmp_path / "test_whole_file.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    env = {"CI": "true", "QUEUETY_NO_SKIPS": no_skips, "PLAYWRIGHT_BROWSERS_PATH": str(tmp_path)}
    child = await spawn(WITHOUT_PROGRAMS, env=env)
    assert await child.wait(timeout=100) == code, child.lines
    assert summary in child.lines[-1]
    for program in ("pg_ctl", "pgbouncer", "chromium"):
        assert any(f"{program} was not found" in line for line in child.lines)
