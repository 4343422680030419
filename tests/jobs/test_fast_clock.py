"""A clock that was an hour fast comes back. A second runtime on the database stands for the moment when it was."""

from datetime import timedelta

import pytest

from queuety_async import Queuety, handler
from queuety_async.testing import MemoryQueuety

HOUR = timedelta(hours=1)


@pytest.mark.parametrize("timing", [{"every": 1}, {"cron": "* * * * * *"}], ids=["every", "cron"])
@pytest.mark.parametrize("added", ["before", "meanwhile", "again afterwards"])
async def test_schedule_goes_on_from_the_true_time(timed, database, timing, added):
    ticks, begin = [], timed.now

    @handler
    async def note(ctx):
        ticks.append((ctx.scheduled_at - begin).total_seconds())

    if added != "meanwhile":
        await timed.schedules.add("often", note, **timing)
    async with MemoryQueuety(database, now=begin + HOUR) as fast:
        await fast.schedules.add("often", note, **timing)
        await fast.advance(2)
    if added == "again afterwards":
        await timed.schedules.add("often", note, **timing)
    await timed.advance(3)
    assert sorted(tick for tick in ticks if tick < 3600) == [1, 2, 3]
    async with MemoryQueuety(database, now=begin + HOUR - timedelta(seconds=2)) as later:
        await timed.stop()
        await later.advance(6)
    assert sorted(tick for tick in ticks if tick > 3500) == [*range(3598, 3605)], "each tick fires once"


@pytest.mark.parametrize("limit", ["rate", "declared", "charged"])
@pytest.mark.parametrize("queued", ["meanwhile", "afterwards"])
async def test_limit_opens_again_within_one_period(database, limit, queued):
    calls = []

    @handler(rate_limit=(1, 10) if limit == "rate" else None)
    async def call(ctx):
        calls.append(ctx.workflow_id)
        await ctx.charge(int(limit == "charged"))

    flow = Queuety.workflow("w").then(call, cost_units=int(limit == "declared"))
    async with MemoryQueuety(database, concurrency=1) as fast:
        begin = fast.now
        await fast.advance(HOUR)
        await fast.queues.set_budget("default", 1, per=10)
        await fast.dispatch_many(flow, [{}] * (3 if queued == "meanwhile" else 1))
        await fast.advance()
    async with MemoryQueuety(database, now=begin, concurrency=1) as q:
        await q.dispatch_many(flow, [{}] * (0 if queued == "meanwhile" else 2))
        await q.advance(9)
        assert len(calls) == 1
        await q.advance(2)
        assert len(calls) == 2
