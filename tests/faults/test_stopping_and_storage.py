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
    ids = [await client.dispatch(job, {"gate": str(gate)}) for job in (scripted.held, scripted.stubborn)]
    await child.expect(f"began {ids[1]}")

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
