"""No byte of a deleted run's values stays behind."""

import asyncio
import contextlib
import json
import sqlite3

import pytest

from queuety_async import Queuety, StoreUnavailable
from queuety_async.store.sqlite import scrubbing
from support import markers

GONE, KEPT = "Zq7gone", "Zq7kept"


@pytest.fixture
def search(database, store, request):
    cluster = None if store == "sqlite" else request.getfixturevalue("cluster")
    return lambda marker: markers.found(database, marker, cluster)


async def everything(q):
    runs = await q.list_workflows(limit=1000)
    return {run.workflow_id: (run.status, run.state, await q.workflow_timeline(run.workflow_id)) for run in runs}


async def test_no_value_of_any_kind_of_run_outlasts_deletion_and_scrubbing(q, database, search):
    await markers.plant(q, KEPT, tags={"tenant": KEPT})
    others = await everything(q)
    ids = await markers.plant(q, GONE, tags={"tenant": GONE})
    assert await search(GONE) >= markers.PLACES

    async with Queuety(database, worker=False) as client:
        await client.delete_workflows(tags={"tenant": GONE}, cancel=True)
        await client.schedules.remove(markers.schedule_of(ids))
        await client.scrub()
        assert await search(GONE) == set()
    assert await search(KEPT) >= markers.PLACES
    assert await everything(q) == others


async def test_nor_in_a_database_that_release_0_1_wrote(database, search, release):
    earlier = await release("plant", database, GONE, KEPT)
    gone, kept = json.loads((await earlier.finish())[-1])
    before = await search(KEPT)
    assert {"payload", "error", "blob"} <= before - {"?"} == await search(GONE) - {"?"}

    async with Queuety(database) as q:
        others = {run: past for run, past in (await everything(q)).items() if run >= min(kept)}
        for run in gone:
            await q.delete_workflow(run, cancel=True)
        await q.schedules.remove(markers.schedule_of(gone))
        await q.scrub()
        assert await search(GONE) == set()
        assert await search(KEPT) >= before - {"?"}
        assert await everything(q) == others


@pytest.mark.stores("sqlite")
async def test_scrub_goes_on_beside_live_work_and_says_when_a_reader_holds_the_old_pages(
    q, database, search, monkeypatch
):
    monkeypatch.setattr(scrubbing, "PATIENCE", 0.2)
    run = await q.dispatch(markers.give, {"given": f"{GONE}-payload"})
    await q.result(run)
    with contextlib.closing(sqlite3.connect(database)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM queuety_runs").fetchall()
        await q.delete_workflow(run)
        with pytest.raises(StoreUnavailable, match="open transaction"):
            await q.scrub()
        assert await search(GONE)

    live = await q.dispatch_many(markers.give, [{"given": "other-payload"}] * 200)
    await asyncio.gather(q.scrub(), q.scrub(), *map(q.result, live))
    assert await search(GONE) == set()


@pytest.mark.stores("sqlite")
async def test_signal_of_a_callers_transaction_goes_although_no_worker_has_taken_it_up(database, search):
    async with Queuety(database, worker=False) as q:
        run = await q.dispatch(Queuety.workflow("held").wait_for_signal("go"))
        with contextlib.closing(sqlite3.connect(database)) as connection, connection:
            await q.signal(run, "other", f"{GONE}-signal", connection=connection)
        assert await search(GONE) == {"signal"}
        await q.delete_workflow(run, cancel=True)
        await q.scrub()
        assert await search(GONE) == set()


@pytest.mark.stores("postgres", "pgbouncer")
async def test_scrub_drops_the_samples_in_postgresql_statistics(q, cluster):
    ids = await q.dispatch_many(markers.give, [{"given": f"{marker}-payload"} for marker in (GONE, KEPT, KEPT)])
    await asyncio.gather(*map(q.result, ids))
    schema = q._database.rpartition("=")[2]
    samples = f"SELECT histogram_bounds FROM pg_stats WHERE schemaname = '{schema}'"
    cluster.sql(f"ANALYZE {schema}.queuety_journal")
    await q.delete_workflow(ids[0])
    assert GONE in cluster.sql(samples)
    await q.scrub()
    assert GONE not in cluster.sql(samples)
