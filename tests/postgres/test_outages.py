import asyncio
import gc
import threading
import time
from collections import Counter

import pytest

from queuety_async import OutcomeUnknown, Queuety, StoreUnavailable, handler
from queuety_async.store import writer

pytestmark = pytest.mark.stores("postgres", "pgbouncer")

HEIRS = "FROM pg_stat_activity WHERE application_name = 'heir'"


@handler(name="outages.job")
async def job(state):
    return {"done": True}


@pytest.mark.parametrize("when", ["never", "first", "late"])
async def test_dispatch_whose_connection_breaks_at_the_commit_happens_once(proxy, when):
    async with Queuety(proxy.url, worker=False) as q:
        proxy.cut(b"marker", when)
        run = await q.dispatch(job, {"text": "marker"})
        assert proxy.sprung.is_set()
        if when == "late":
            proxy.deliver.set()
            await asyncio.wait_for(proxy.delivered.wait(), 30)
        assert [info.workflow_id for info in await q.list_workflows()] == [run]
        assert run == (1 if when == "first" else 2)


@pytest.mark.parametrize("when", ["never", "first"])
async def test_commit_that_cannot_be_looked_up_is_unknown_and_its_key_settles_it(database, proxy, when, monkeypatch):
    async with Queuety(proxy.url, worker=False) as q, Queuety(database, worker=False) as other:
        await q.dispatch(job)
        proxy.refuse_new()
        proxy.cut(b"marker", when)
        with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown):
            patch.setattr(writer, "PATIENCE", 0)
            await q.dispatch(job, {"text": "marker"}, idempotency_key="order")
        assert len(await other.list_workflows()) == (2 if when == "first" else 1)

        run = await other.dispatch(job, idempotency_key="order")

        assert [info.workflow_id for info in await other.list_workflows()] == [run, 1]


@pytest.mark.parametrize("when", ["never", "first", "late"])
async def test_claim_whose_connection_breaks_at_commit_runs_its_step_once(database, proxy, when):
    calls = []

    @handler
    async def step():
        calls.append(1)

    async with Queuety(proxy.url) as worker, Queuety(database, worker=False) as client:
        await worker.result(await worker.dispatch(job))
        proxy.cut(b"COMMIT\0", when)
        run = await client.dispatch(step)
        await client.result(run, timeout=30)
        assert proxy.sprung.is_set()
        proxy.deliver.set()
        assert (await client.workflow_status(run)).budget["transitions"] == 1
    assert calls == [1]


@pytest.mark.stores("postgres")
async def test_calls_give_up_on_a_silent_server_and_work_when_it_answers(proxy):
    async with Queuety(proxy.url) as q:
        first = await q.dispatch(job)
        await q.result(first)
        await q.workflow_status(first)
        proxy.flowing.clear()
        calls = [q.signal(first + 1, "go"), q.workflow_status(first), Queuety(proxy.url).start()]
        outcomes = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)
        assert [isinstance(outcome, StoreUnavailable) for outcome in outcomes] == [True] * 3
        assert not any(isinstance(outcome, OutcomeUnknown) for outcome in outcomes)
        proxy.flowing.set()
        assert await q.result(await q.dispatch(job), timeout=30) == {"done": True}


@pytest.mark.stores("postgres")
async def test_step_takes_one_round_trip(proxy):
    workflow = Queuety.workflow("trips")
    for _ in range(30):
        workflow = workflow.then(job)
    async with Queuety(proxy.url) as q:
        for _ in range(2):  # The first also stores the definition.
            await q.result(await q.dispatch(workflow))
        # The writer's messages, told from those of hints and surveys by the statements they name.
        names = [sent[5:].partition(b"\0")[0] for sent in proxy.sent if sent[:1] == b"P" and b"queuety_commit" in sent]
        proxy.sent.clear()
        await q.result(await q.dispatch(workflow))
        assert sum(any(name in sent for name in names) for sent in proxy.sent) == 31
        assert not any(b"BEGIN" in sent or b"COMMIT" in sent or b"queuety_commit" in sent for sent in proxy.sent)


DOOMED = """
import asyncio, sys
from queuety_async import Queuety, handler

started = []

@handler(name="outages.taken_over")
async def hang(state):
    started.append(1)
    if len(started) == 250:
        print("running")
    await asyncio.Event().wait()

async def main():
    async with Queuety(sys.argv[1], concurrency=250, lease=1) as q:
        await q.dispatch_many(hang, [{"n": n} for n in range(250)])
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_server_restart_during_a_takeover_loses_no_run_hint_or_connection(database, store, cluster, spawn, until):
    calls = Counter()
    under_way, restarted = asyncio.Event(), asyncio.Event()

    @handler(name="outages.taken_over")
    async def finish(state):
        calls[state["n"]] += 1
        if len(calls) > 20:
            under_way.set()
            await restarted.wait()

    doomed = await spawn(DOOMED, database)
    await doomed.expect("running")
    await doomed.kill()
    named = database + "&application_name=heir" if store == "postgres" else database  # A pooler would keep the name.
    async with Queuety(named, concurrency=10) as q:
        await asyncio.wait_for(under_way.wait(), 30)
        await asyncio.to_thread(cluster.stop, crash=True)
        restarted.set()
        await asyncio.to_thread(cluster.start)
        for run in range(1, 251):
            await q.result(run, timeout=60)
        assert calls == dict.fromkeys(range(250), 1)
        if store == "postgres":
            await until(f"SELECT count(*) BETWEEN 1 AND 6 {HEIRS}")
        async with Queuety(database, worker=False) as client:
            assert await client.result(await client.dispatch(job), timeout=30) == {"done": True}
    if store == "postgres":
        await until(f"SELECT count(*) = 0 {HEIRS}")


@pytest.mark.stores("postgres")
async def test_outage_longer_than_the_lease_is_not_taken_for_a_death(database, cluster):
    calls, started, release = [], asyncio.Event(), asyncio.Event()

    @handler
    async def slow():
        calls.append(1)
        started.set()
        await release.wait()

    async with Queuety(database, lease=2) as q, Queuety(database, lease=2) as other:
        run = await q.dispatch(slow)
        await started.wait()
        await asyncio.to_thread(cluster.stop)
        await asyncio.sleep(2.1)
        await asyncio.to_thread(cluster.start)
        assert len(await other.workers()) == 2
        release.set()
        await other.result(run, timeout=30)
    assert calls == [1]


@pytest.mark.stores("postgres")
async def test_worker_whose_loop_is_blocked_stays_alive(database, cluster, schema):
    alive = f"SELECT beat_at + lease > clock_timestamp() FROM {schema}.queuety_heartbeats"
    async with Queuety(database, lease=1):
        time.sleep(1.5)
        assert cluster.sql(alive) == "t"
    assert cluster.sql(alive) == ""


@pytest.mark.stores("postgres")
async def test_cancelled_reads_and_a_stop_leave_nothing_behind(database, cluster, schema, until, caplog):
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    async with Queuety(database) as q:
        run = await q.dispatch(job)
        await q.result(run)
        for turns in range(40):
            reading = asyncio.create_task(q.workflow_status(run))
            for _ in range(turns):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
            assert (await q.workflow_status(run)).status == "completed"
    assert "queuety-heartbeat" not in {thread.name for thread in set(threading.enumerate()) - threads}
    await until(
        "SELECT count(*) = 0 FROM pg_stat_activity WHERE query LIKE '%\"" + schema + "\".%' AND pid <> pg_backend_pid()"
    )
    assert asyncio.all_tasks() == tasks
    assert cluster.sql(f"SELECT count(*) FROM {schema}.queuety_writers") == "0"
    gc.collect()
    assert not caplog.records
