"""The server's settings, wrong clocks and crowded processes."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from queuety_async import Queuety, StoreUnavailable, handler
from queuety_async.store import writer
from queuety_async.testing import MemoryQueuety

pytestmark = pytest.mark.stores("postgres")


@handler(name="surroundings.job")
async def job():
    return {"done": True}


@pytest.fixture
def database_with(cluster, store, database):
    def make(*settings):
        name = cluster.new_database().rpartition("/")[2]
        cluster.sql("".join(f"ALTER DATABASE {name} SET {setting};" for setting in settings))
        return name, cluster.url(name, pgbouncer=store == "pgbouncer")

    return make


@pytest.mark.stores("postgres", "pgbouncer")
async def test_servers_timeouts_do_not_cut_off_a_slow_commit(cluster, database_with):
    name, url = database_with(
        "statement_timeout = 300",
        "lock_timeout = 1",
        "idle_in_transaction_session_timeout = 1",
        "default_transaction_isolation = serializable",
    )
    async with Queuety(url) as q:
        cluster.sql(
            """SET statement_timeout = 0; SET lock_timeout = 0;
            CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.4); RETURN NULL; END';
            CREATE TRIGGER slow AFTER INSERT ON queuety_journal EXECUTE FUNCTION slow()""",
            name,
        )
        run = await q.dispatch(job)
        assert await q.result(run, timeout=30) == {"done": True}
        assert [info.workflow_id for info in await q.list_workflows()] == [run]


async def test_read_only_database_is_named_and_waited_out(cluster, database_with, monkeypatch):
    name, url = database_with("default_transaction_read_only = off")
    async with Queuety(url, worker=False) as q:
        pass
    cluster.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    async with q:
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="default_transaction_read_only"):
            patch.setattr(writer, "PATIENCE", 0)
            await q.dispatch(job)
        cluster.sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        assert await q.dispatch(job) == 1


WRONG_CLOCK = """
import asyncio, sys, time
real, error = time.time, -7200
time.time = lambda: real() + error
from queuety_async import Queuety, handler

@handler(name="surroundings.jump")
async def jump():
    global error
    error = 3600

async def main():
    q = Queuety(sys.argv[1])
    for _ in range(2):
        async with q:
            run = await q.dispatch(Queuety.workflow("timed").must_complete_within(1800).then(jump).delay(0.05))
            await q.result(run, timeout=20)
            print((await q.workflow_status(run)).created_at.timestamp())

asyncio.run(main())
"""


@pytest.mark.stores("postgres", "pgbouncer")
async def test_time_is_the_servers_whatever_the_workers_clock_does(database, spawn):
    before = time.time()
    created = await (await spawn(WRONG_CLOCK, database)).finish()
    assert [before - 60 < float(moment) < time.time() + 60 for moment in created] == [True, True]


async def test_clock_catches_up_after_the_machine_slept(q, monkeypatch):
    class Slept:
        monotonic = staticmethod(lambda: time.monotonic() - 3600)

    monkeypatch.setattr("queuety_async.store.postgres.clock.time", Slept)
    async with asyncio.timeout(30):
        while (await q.workflow_status(await q.dispatch(job))).created_at.timestamp() < time.time() - 60:
            pass


async def test_test_runtime_keeps_its_own_clock(database):
    then = datetime(2020, 1, 1, tzinfo=UTC)
    async with MemoryQueuety(database, now=then) as q:
        assert (await q.workflow_status(await q.dispatch(job))).created_at == then


CROWDED = """
import asyncio, sys, threading, time
from queuety_async import Queuety, handler

everyone = threading.Barrier(100, lambda: times.append(time.monotonic()) or print("running"))
times = []

@handler(name="surroundings.compute")
def compute(state):
    everyone.wait()
    time.sleep(max(0, times[0] + state["n"] * 0.02 - time.monotonic()))
    while time.monotonic() < times[0] + 8:
        pass

async def main():
    async with Queuety(sys.argv[1], lease=3) as q:
        await q.dispatch_many(compute, [{"n": n} for n in range(100)])
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_worker_whose_threads_all_compute_keeps_its_work(q, database, spawn):
    repeated = []
    await (await spawn(CROWDED, database)).expect("running")

    @handler(name="surroundings.compute")
    async def compute(state):
        repeated.append(state["n"])

    for run in range(1, 101):
        await q.result(run, timeout=60)
    assert repeated == []
