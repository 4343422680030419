import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from queuety_async import BudgetExceeded, Capacity, Queuety, handler
from queuety_async.testing import MemoryQueuety

START = datetime(2030, 1, 1, tzinfo=UTC)
NEW_YORK = ZoneInfo("America/New_York")


@pytest.fixture
def ticks():
    return []


@pytest.fixture
def note(ticks):
    @handler
    async def note(ctx):
        ticks.append(ctx.scheduled_at)

    return note


def minutes(ticks):
    return sorted((tick - START) / timedelta(minutes=1) for tick in ticks)


async def test_cron_fires_in_its_zone_with_its_payload_and_options(timed):
    seen = []

    @handler
    async def report(state, ctx):
        seen.append((ctx.scheduled_at.isoformat(), state["to"]))

    flow = Queuety.workflow("morning").then(report)
    await timed.schedules.add(
        "am", flow, {"to": "é\0"}, cron="0 9 * * TUE,THU", timezone="Asia/Tokyo", queue="mail", priority="high"
    )
    await timed.advance(days=8)
    assert seen == [("2030-01-03T00:00:00+00:00", "é\0"), ("2030-01-08T00:00:00+00:00", "é\0")]
    (info,) = await timed.schedules.list()
    assert (info.name, info.target, info.last_at.day, info.next_at.day) == ("am", "morning", 8, 10)
    run = await timed.workflow_status(info.last_workflow_id)
    assert (run.queue, run.priority) == ("mail", "high")


async def test_interval_counts_from_adding_until_removed(timed, note, ticks):
    await timed.advance(minutes=1)
    await timed.schedules.add("poll", note, every=timedelta(minutes=10))
    await timed.advance(minutes=35)
    assert [await timed.schedules.remove("poll") for _ in range(2)] == [True, False]
    await timed.advance(hours=1)
    assert minutes(ticks) == [11, 21, 31]
    assert await timed.schedules.list() == []


async def test_adding_again_keeps_the_next_tick_unless_the_timing_changes(timed, note, ticks):
    for version in range(4):
        await timed.schedules.add("poll", note, {"version": version}, every=600)
        await timed.advance(minutes=3)
    (info,) = await timed.schedules.list()
    assert await timed.result(info.last_workflow_id) == {"version": 3}
    await timed.schedules.add("poll", note, every=300)
    await timed.advance(minutes=11)
    assert minutes(ticks) == [10, 17, 22]


@pytest.mark.parametrize("timing", [{"cron": "*/10 * * * *"}, {"every": 600}], ids=["cron", "every"])
async def test_downtime_is_caught_up_as_each_schedule_asks(database, timing):
    fired = {"latest": [], "all": [], "none": []}

    @handler
    async def note(state, ctx):
        fired[state["policy"]].append(ctx.scheduled_at)

    async def serve(start, for_minutes):
        async with MemoryQueuety(database, now=START + timedelta(minutes=start)) as q:
            for policy in fired:
                await q.schedules.add(policy, note, {"policy": policy}, catch_up=policy, **timing)
            await q.advance(minutes=for_minutes)
        found = {policy: minutes(ticks) for policy, ticks in fired.items()}
        for ticks in fired.values():
            ticks.clear()
        return found

    await serve(0, 0)
    assert await serve(35, 6) == {"latest": [30, 40], "all": [10, 20, 30, 40], "none": [40]}
    assert await serve(5, 10) == {"latest": [], "all": [], "none": []}, "the clock was set back"
    years = 10_000_000
    assert await serve(years + 5, 0) == {"latest": [years], "all": [*range(years - 990, years + 1, 10)], "none": []}


@pytest.mark.parametrize(
    ("overlap", "started"),
    [("allow", [10, 20, 30, 40, 50, 60]), ("skip", [10, 40]), ("buffer", [10, 20, 40])],
)
@pytest.mark.parametrize("fails", [False, True])
async def test_overlap_policy_decides_what_a_tick_does_beside_an_unfinished_run(
    timed, note, ticks, overlap, started, fails
):
    slow = Queuety.workflow("slow").then(note)
    slow = slow.wait_for_signal("never", timeout=24 * 60) if fails else slow.delay(minutes=24)
    await timed.schedules.add("slow", slow, every=600, overlap=overlap)
    await timed.advance(minutes=61)
    assert minutes(ticks) == started


async def test_cancelling_a_buffered_run_does_not_let_the_next_overlap(timed, note, ticks):
    slow = Queuety.workflow("slow").then(note).delay(minutes=35)
    await timed.schedules.add("slow", slow, every=600, overlap="buffer")
    await timed.advance(minutes=21)
    await timed.cancel_workflow((await timed.schedules.list())[0].last_workflow_id)
    await timed.advance(minutes=20)
    assert minutes(ticks) == [10]
    await timed.advance(minutes=5)
    assert minutes(ticks) == [10, 30]


async def test_buffer_with_catch_up_all_runs_missed_ticks_in_order(database, note, ticks):
    slow = Queuety.workflow("slow").then(note).delay(seconds=10)
    for start in (0, 45):
        async with MemoryQueuety(database, now=START + timedelta(minutes=start)) as q:
            await q.schedules.add("slow", slow, every=600, overlap="buffer", catch_up="all")
            await q.advance(25)
    assert ticks == [START + timedelta(minutes=n) for n in (10, 20, 30)]


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        (datetime(2030, 3, 9), {"30 1": ["01:30"] * 3, "30 2": ["02:30", "03:00", "02:30"]}),
        (datetime(2030, 11, 2), {"30 1": ["01:30"] * 3, "30 2": ["02:30"] * 3}),
    ],
    ids=["spring", "autumn"],
)
async def test_daily_tick_fires_once_across_a_clock_change_with_two_workers(database, day, expected):
    fired = {}

    @handler
    async def note(state, ctx):
        fired.setdefault(state["cron"], []).append(ctx.scheduled_at.astimezone(NEW_YORK).strftime("%H:%M"))

    crons = {f"{seconds}{time} * * *": times for time, times in expected.items() for seconds in ("", "0 ")}
    now = day.replace(tzinfo=NEW_YORK)
    async with MemoryQueuety(database, now=now) as one, MemoryQueuety(database, now=now) as two:
        for cron in crons:
            await one.schedules.add(cron, note, {"cron": cron}, cron=cron, timezone="America/New_York")
        for _ in range(3):
            await asyncio.gather(one.advance(hours=22), two.advance(hours=22))
        runs = await one.list_workflows()
        for run in runs:
            await one.result(run.workflow_id)
    assert (fired, len(runs)) == (crons, 12)


async def test_restart_inside_the_repeated_hour_does_not_fire_again(database, note, ticks):
    for now in (datetime(2030, 11, 3, 1, 10, fold=0), datetime(2030, 11, 3, 1, 10, fold=1)):
        async with MemoryQueuety(database, now=now.replace(tzinfo=NEW_YORK)) as q:
            for name in ("old", f"new{now.fold}"):
                await q.schedules.add(name, note, cron="30 1 * * *", timezone=NEW_YORK)
            await q.advance(minutes=40)
    assert ticks == [datetime(2030, 11, 3, 5, 30, tzinfo=UTC)] * 2


async def test_hundreds_of_schedules_due_together_all_fire(timed, note, ticks):
    await asyncio.gather(*(timed.schedules.add(f"tenant {n}", note, cron="0 * * * *") for n in range(450)))
    await timed.advance(hours=1)
    assert minutes(ticks) == [60] * 450


async def test_tick_that_a_worker_cannot_start_is_kept_and_holds_up_nothing(database, note, ticks):
    async with MemoryQueuety(database, now=START) as q:
        await q.schedules.add("big", note, {"text": "x" * 500}, every=600)
        await q.schedules.add("small", note, every=420)
    async with MemoryQueuety(database, now=START, capacity=Capacity(state_bytes=100)) as q:
        await q.advance(minutes=15)
        assert "limit is 100" in (await q.schedules.list())[0].error
    assert minutes(ticks) == [7, 14]
    async with MemoryQueuety(database, now=START + timedelta(minutes=17)) as q:
        await q.advance()
        assert (await q.schedules.list())[0].error is None
    assert minutes(ticks) == [7, 10, 14]


async def test_bad_schedule_is_refused_when_added(client, note):
    for options, message in [
        ({}, "either cron= or every="),
        ({"cron": "* * * * *", "every": 5}, "either cron= or every="),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "61 * * * * *"}, "bad second"),
        ({"cron": "@daily"}, "number of fields"),
        ({"cron": "0 0 31 2 *"}, "bad day"),
        ({"cron": "0 0 */20 * 1#2"}, "no date matches"),
        ({"cron": 5}, "Invalid cron"),
        ({"every": 0}, "Invalid every"),
        ({"every": 1e-9}, "shortest interval"),
        ({"every": 5, "timezone": "Mars/Olympus"}, "Unknown timezone"),
        ({"every": 5, "timezone": "America"}, "Unknown timezone"),
        ({"every": 5, "overlap": "queue"}, "'skip'"),
        ({"every": 5, "catch_up": True}, "'latest'"),
    ]:
        with pytest.raises(ValueError, match=message):
            await client.schedules.add("bad", note, **options)
    flow = Queuety.workflow("flow").then(note)
    with pytest.raises(BudgetExceeded):
        await client.schedules.add("bad", flow.max_state_bytes(5), {"text": "too long"}, every=5)
    with pytest.raises(ValueError, match="idempotency key"):
        await client.schedules.add("bad", flow.idempotency_key("once"), every=5)
    assert await client.schedules.list() == []
