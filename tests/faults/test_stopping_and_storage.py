"""`stop()` whatever handlers and the database do, and storage that fails and comes back."""

import asyncio
import contextlib
import os
import sqlite3
import sys

import pytest

from faults import scripted
from queuety_async import Queuety, StoreUnavailable
from queuety_async.store import writer


@pytest.fixture
def outage(store, database, request):
    """A context in which the database takes no write."""

    @contextlib.asynccontextmanager
    async def locked():
        with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.asynccontextmanager
    async def stopped():
        cluster = request.getfixturevalue("cluster")
        await asyncio.to_thread(cluster.stop, crash=True)
        try:
            yield
        finally:
            await asyncio.to_thread(cluster.start)

    return locked if store == "sqlite" else stopped


async def test_stop_lets_handlers_finish_and_starts_nothing_new(database, gate, tmp_path):
    flow = Queuety.workflow("two").then(scripted.held).then(scripted.quick)
    q = Queuety(database, shutdown_grace=60)
    await q.start()
    run_id = await q.dispatch(flow, {"gate": str(gate)})

    stopping = asyncio.create_task(q.stop())
    await asyncio.sleep(0.05)
    assert not stopping.done()
    gate.touch()
    await stopping

    async with Queuety(database, worker=False) as client:
        info = await client.workflow_status(run_id)
    assert (info.status, info.current_step, "count" in info.state) == ("running", 1, False)


async def test_stop_hands_back_unfinished_steps_without_using_an_attempt(client, worker, database, gate):
    child = await worker(shutdown_grace=0, lease=600)
    jobs = (scripted.held, scripted.stubborn, scripted.threaded)
    ids = [await client.dispatch(job, {"gate": str(gate)}) for job in jobs]
    for _ in jobs:
        await child.expect("began")

    await child.send()
    await child.expect("stopped")
    await child.kill()

    gate.touch()
    async with Queuety(database) as q:
        for run_id in ids:
            state = await q.result(run_id, timeout=30)
            attempts = [event.details for event in await q.workflow_timeline(run_id) if event.kind == "attempt"]
            assert (state["pid"], state["attempt"]) == (os.getpid(), 1)
            assert [attempt["outcome"] for attempt in attempts] == ["released", "ok"]


async def test_stop_returns_with_the_database_gone_and_a_handler_that_will_not_end(
    client, worker, database, gate, outage
):
    child = await worker(shutdown_grace=0, lease=1)
    run_id = await client.dispatch(scripted.stubborn, {"gate": str(gate)})
    await child.expect("began")

    async with outage():
        await child.send()
        await child.expect("stopped")
        await child.kill()

    gate.touch()
    async with Queuety(database) as q:
        assert (await q.result(run_id, timeout=30))["attempt"] == 1


async def test_outage_refuses_callers_and_holds_finished_results(q, gate, outage, monkeypatch, capfd):
    monkeypatch.setattr(writer, "PATIENCE", 0.1)
    run_id = await q.dispatch(scripted.held, {"gate": str(gate)})

    async with outage():
        gate.touch()
        with pytest.raises(StoreUnavailable):
            await q.dispatch(scripted.quick)

    assert (await q.result(run_id, timeout=30))["attempt"] == 1
    assert capfd.readouterr().out.count("began") == 1
    assert [info.workflow_id for info in await q.list_workflows()] == [run_id]


@pytest.mark.stores("sqlite")
@pytest.mark.skipif(sys.platform == "win32", reason="Needs a limit on file sizes.")
async def test_disk_that_fills_and_frees_loses_no_write_and_fails_no_run(spawn, database):
    child = await spawn(
        """
        import asyncio, json, os, resource, sys
        from faults import scripted
        from queuety_async import Queuety, StoreUnavailable
        from queuety_async.store import writer

        writer.PATIENCE = 0.2
        flow = Queuety.workflow("long").max_attempts(1)
        for _ in range(10):
            flow = flow.then(scripted.quick)

        async def main():
            async with Queuety(sys.argv[1]) as q:
                room = os.path.getsize(sys.argv[1] + "-wal") + 1_000_000
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
                ids = []
                try:
                    while True:
                        ids.append(await q.dispatch(flow, {"padding": "x" * 5000}))
                except StoreUnavailable:
                    assert await q.list_workflows("running")
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
                await asyncio.gather(*map(q.result, ids))
                scripted.say(*ids)

        asyncio.run(main())
        """,
        database,
    )

    *steps, acknowledged = await child.finish()

    async with Queuety(database, worker=False) as q:
        stored = await q.list_workflows(limit=10_000)
    assert [str(info.workflow_id) for info in reversed(stored)] == acknowledged.split()
    assert {(info.status, info.state["count"]) for info in stored} == {("completed", 10)}
    assert len(steps) == 10 * len(stored)
    with contextlib.closing(sqlite3.connect(database)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def before_each_commit(cluster, database, code):
    """Have the server run PL/pgSQL at the end of every transaction that advances a run. Returns the SQL to undo it."""
    schema = database.partition("schema=")[2]
    cluster.sql(
        f"""CREATE FUNCTION {schema}.hook() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {code}; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER hook AFTER INSERT ON {schema}.queuety_journal INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION {schema}.hook()"""
    )
    return f"DROP FUNCTION {schema}.hook CASCADE"


@pytest.mark.stores("postgres", "pgbouncer")
async def test_server_that_has_no_room_for_a_while_loses_no_write_and_fails_no_run(
    q, cluster, database, gate, monkeypatch, capfd
):
    """The chaos run fills the write-ahead log's disk, which ends the server. A table's only makes it refuse."""
    flow = Queuety.workflow("two").max_attempts(1).then(scripted.held).then(scripted.quick)
    ids = await q.dispatch_many(flow, [{"gate": str(gate)}] * 20)
    free = await asyncio.to_thread(before_each_commit, cluster, database, "RAISE disk_full")

    gate.touch()
    monkeypatch.setattr(writer, "PATIENCE", 0.2)
    with pytest.raises(StoreUnavailable, match="disk_full") as refusal:
        await q.dispatch(scripted.quick)
    await asyncio.to_thread(cluster.sql, free)

    assert refusal.type is StoreUnavailable
    assert [(await q.result(run_id, timeout=30))["count"] for run_id in ids] == [1] * 20
    assert len(await q.list_workflows()) == capfd.readouterr().out.count("began") == 20


@pytest.mark.stores("sqlite")
async def test_sqlite_syncs_every_commit(q):
    full = 2
    assert await q._engine.store.fetch("PRAGMA synchronous") == [(full,)]


@pytest.mark.stores("postgres")
async def test_postgres_syncs_every_commit_though_its_default_is_not_to(cluster, database):
    async with Queuety(database + "&synchronous_commit=off") as q:
        assert (await q._engine.store.read("SHOW synchronous_commit"))[0][0] == "off"
        check = "ASSERT current_setting('synchronous_commit') = 'on'"
        await asyncio.to_thread(before_each_commit, cluster, database, check)

        assert await q.result(await q.dispatch(scripted.quick), timeout=30) == {"count": 1}
