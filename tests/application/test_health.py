"""What `q.health()` says of a sound runtime, and of each way to be unwell."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

from queuety_async import Queuety, SyncQueuety, handler
from queuety_async.client.admin import health


@handler(name="health.hold")
async def hold(ctx):
    ctx.deps.set()
    await asyncio.Event().wait()


def parts(found):
    return found.ok, found.database, found.loop, found.claiming


async def recovered(q):
    async with asyncio.timeout(30):
        while not await q.health():
            await asyncio.sleep(0.05)


async def test_full_worker_and_client_are_healthy_and_a_stopped_runtime_is_not(database):
    began = asyncio.Event()
    q = Queuety(database, concurrency=1, deps=began, shutdown_grace=0)
    assert "not started" in (await q.health()).problems[0]
    async with q, Queuety(database, worker=False) as client:
        await q.dispatch_many(hold, [{}, {}])
        await began.wait()
        assert parts(await q.health(timeout=30)) == (True, True, True, True)
        assert parts(await client.health(timeout=30)) == (True, True, True, None)
    assert parts(await q.health()) == (False, False, False, False)


@pytest.mark.stores("postgres")
async def test_database_outage_is_reported_in_time_and_leaves_the_loop_live(q, cluster):
    await asyncio.to_thread(cluster.stop, crash=True)
    assert parts(await q.health(timeout=0.3)) == (False, False, True, False)
    await asyncio.to_thread(cluster.start)
    await recovered(q)


@pytest.mark.stores("sqlite")
async def test_worker_that_can_read_but_not_claim_says_so(database):
    async with Queuety(database, deps=asyncio.Event(), shutdown_grace=0) as q:
        await q.dispatch(hold, delay=0.2)
        with contextlib.closing(sqlite3.connect(database)) as other:
            other.execute("BEGIN IMMEDIATE")
            await asyncio.sleep(0.3)
            found = await q.health(timeout=0.2)
            assert found.claiming is False and "could not claim" in found.problems[-1]
        await recovered(q)


async def test_slow_loop_and_a_worker_that_no_longer_looks_for_work_are_reported(monkeypatch):
    async with Queuety(":memory:") as q:
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)
        assert not (await q.health(timeout=0.05)).loop
        monkeypatch.setattr(health, "_LONGEST_WITHOUT_SURVEY", 0)
        assert parts(await q.health(timeout=30)) == (False, True, True, False)


def test_blocking_client_reports_a_database_that_it_cannot_open(tmp_path):
    with SyncQueuety(tmp_path / "absent.db", create=False) as missing, SyncQueuety(tmp_path / "new.db") as sound:
        assert "does not exist" in missing.health().problems[0]
        assert sound.health(timeout=30).ok
