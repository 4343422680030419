import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import NonRetryable, Queuety, handler
from queuety_async.runtime.services import activity as counting
from queuety_async.testing import MemoryQueuety

MIDNIGHT = datetime(2030, 1, 1, tzinfo=UTC)
WINDOWS = (300, 3600, 86400, 7 * 86400)


@handler(name="activity.count", cost_units=2)
async def count(state):
    return {"n": state.get("n", 0) + 1}


async def work(q, runs):
    await asyncio.gather(*map(q.result, await q.dispatch_many(count, [{}] * runs)))


async def succeeded(q):
    return [(await q.handler_activity(window)).overall.total.succeeded for window in WINDOWS]


async def rows(q):
    return await q._engine.store.read("SELECT name, stamp FROM queuety_records WHERE name LIKE 'activity:%'")


async def test_activity_adds_up_to_what_the_runs_did_and_outlives_them(q):
    @handler(name="activity.flaky", backoff=0)
    async def flaky(ctx):
        await ctx.charge(10)
        raise NonRetryable("no") if ctx.attempt == 2 else OSError("again")

    await q.result(await q.dispatch(Queuety.workflow("loop").then(count, "count").repeat_until("count", "n", 40)))
    await q.wait_for_status(
        await q.dispatch(Queuety.workflow("live").then(count).wait_for_approval()), "waiting_for_signal"
    )
    await q.wait_for_status(await q.dispatch(flaky), "failed")
    assert await q.purge(0) == 2
    for window in WINDOWS:
        activity = await q.handler_activity(window)
        totals = {name: each.total for name, each in activity.handlers.items()}
        assert {name: (each.succeeded, each.failed, each.cost_units) for name, each in totals.items()} == {
            "activity.count": (41, 0, 82),
            "activity.flaky": (0, 2, 20),
        }
        assert sum(bucket.cost_units for bucket in activity.overall.buckets) == activity.overall.total.cost_units == 102


async def test_activity_falls_in_the_bucket_of_its_time():
    async with MemoryQueuety(now=MIDNIGHT) as q:
        for runs in (5, 1, 0, 2):
            await work(q, runs)
            await q.advance(minutes=1)
        await q.advance(30)
        activity = await q.handler_activity(3600)
        assert [bucket.succeeded for bucket in activity.overall.buckets] == [0] * 56 + [5, 1, 0, 2, 0]
        assert (activity.since, activity.until) == (MIDNIGHT - timedelta(minutes=56), MIDNIGHT + timedelta(minutes=5))
        brief = (await q.handler_activity(3600, buckets_of=[])).handlers["activity.count"]
        assert (brief.attempts[-5:], brief.buckets, brief.total) == ([5, 1, 0, 2, 0], [], activity.overall.total)
        assert (await q.handler_activity(180)).overall.total.succeeded == 2


async def test_each_window_is_whole_however_much_came_since():
    async with MemoryQueuety(now=MIDNIGHT) as q:
        for runs, days in ((1, 1), (2, 6), (4, 0.98), (8, 0.02)):
            await work(q, runs)
            await q.advance(days=days)
        await work(q, 2500)
        assert await succeeded(q) == [2500, 2508, 2512, 2514]
        with pytest.raises(ValueError, match="at most 7 days"):
            await q.handler_activity(timedelta(days=7, seconds=1))


async def test_new_intervals_take_the_rows_of_old_ones():
    async with MemoryQueuety(now=MIDNIGHT) as q:
        for _ in range(130):
            await q.advance(5)
            await work(q, 1)
            assert (await q.handler_activity(300)).overall.buckets[-1].succeeded == 1
        assert await succeeded(q) == [61, 130, 130, 130]
        assert len(await rows(q)) == 62 + 11 + 1 + 1


async def test_latency_is_within_the_stated_error():
    gates = [asyncio.Event() for _ in range(20)]

    @handler(name="activity.slow")
    async def slow(state):
        await gates[state["n"]].wait()

    async with MemoryQueuety(now=MIDNIGHT) as q:
        runs = await q.dispatch_many(slow, [{"n": n} for n in range(20)])
        await q.advance(patience=0.001)
        for run, gate in zip(runs, gates, strict=True):
            await q.advance(0.7, patience=0.001)
            gate.set()
            await q.result(run)
        total = (await q.handler_activity()).handlers["activity.slow"].total
        assert (total.median, total.p95) == pytest.approx((7, 13.3), rel=0.13)


async def test_workers_add_to_the_same_totals_and_stop_stores_the_rest(database):
    async def worker(queue):
        async with Queuety(database, queues=[queue]) as q:
            for _ in range(5):
                await q.handler_activity()
                await q.result(await q.dispatch(count, queue=queue))

    async with Queuety(database, worker=False) as client:
        await asyncio.gather(*map(worker, "abc"))
        assert await succeeded(client) == [15] * 4


async def test_a_running_worker_reports_unasked_and_an_idle_one_commits_nothing(database, monkeypatch):
    monkeypatch.setattr(counting, "_EVERY", 0.001)
    async with Queuety(database) as q, Queuety(database, worker=False) as client:
        await work(q, 3)
        async with asyncio.timeout(30):
            while await succeeded(client) != [3] * 4:
                await asyncio.sleep(0.01)
        await q.handler_activity()
        commits, commit = [], q._engine.store.commit
        monkeypatch.setattr(q._engine.store, "commit", lambda changes: commits.append(changes) or commit(changes))
        await asyncio.sleep(0.05)
        await q.handler_activity()
        assert not commits
