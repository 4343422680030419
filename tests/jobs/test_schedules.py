import asyncio
import uuid
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil import tz

from queuety_async import BudgetExceeded, Capacity, Queuety, ScheduleNotFound, handler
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
    assert await serve(5, 10) == {"latest": [10], "all": [], "none": [10]}, "the clock came back"
    assert await serve(25, 20) == {"latest": [20], "all": [], "none": [30]}, "no tick fires twice"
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
        ({"cron": "0 0 * *"}, "number of fields"),
        ({"cron": "@reboot"}, "nicknames are"),
        ({"cron": "0~30 * * * *"}, "random"),
        ({"cron": "TZ=Asia/Tokyo @daily", "timezone": "UTC"}, "only one"),
        ({"cron": "TZ=UTC+02:00 @daily"}, "east by some"),
        ({"cron": "@daily", "timezone": "GMT+2"}, "east by some"),
        ({"cron": "@daily", "timezone": "localtime"}, "one worker to the next"),
        ({"cron": "@daily", "timezone": "IST"}, "Unknown timezone"),
        ({"cron": "@daily", "timezone": 2}, "Invalid timezone"),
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


async def test_each_usual_way_to_write_a_time_means_what_it_says(timed, note):
    # It is midnight on Tuesday 1 January.
    for cron, expected in {
        "@hourly": "01-01 01:00",
        "@daily": "01-02 00:00",
        "@MIDNIGHT": "01-02 00:00",
        "@weekly": "01-06 00:00",
        "@monthly": "02-01 00:00",
        "@annually": "01-01 00:00",
        "0 9 * * 7": "01-06 09:00",
        "0 9 * * sat-sun": "01-05 09:00",
        "0 9 * * Friday-Monday": "01-04 09:00",
        "0 9 ? march thurs": "03-07 09:00",
        "30 22-2/2 * nov-feb *": "01-01 00:30",
        "0 9 last * *": "01-31 09:00",
        "0 9 * * FRIL": "01-25 09:00",
        "0 9 * * mon#2  # the second Monday": "01-14 09:00",
        "CRON_TZ=Asia/Tokyo 0 10 * * *": "01-01 01:00",
        'TZ="europe/oslo"\n@daily': "01-01 23:00",
    }.items():
        await timed.schedules.add("one", note, cron=cron)
        assert f"{(await timed.schedules.list())[0].next_at:%m-%d %H:%M}" == expected, cron


async def test_each_usual_way_to_give_a_zone_means_what_it_says(timed, note):
    oslo, east = ("Europe/Oslo", 10), ("+03:00", 9)
    for zone, expected in [
        ("europe/oslo", oslo),
        (pytz.timezone("Europe/Oslo"), oslo),
        (pytz.timezone("Europe/Oslo").localize(datetime(2030, 1, 1)).tzinfo, oslo),
        (tz.gettz("Europe/Oslo"), oslo),
        *[(zone, ("UTC", 12)) for zone in ("utc", "Z", UTC, pytz.utc, tz.UTC)],
        *[(zone, east) for zone in ("+0300", "UTC+03:00", pytz.FixedOffset(180), tz.tzoffset(None, 10800))],
        (timezone(timedelta(hours=-5)), ("-05:00", 17)),
    ]:
        await timed.schedules.add("one", note, cron="0 12 1 7 *", timezone=zone)
        (info,) = await timed.schedules.list()
        assert (info.timezone, info.next_at.hour) == expected, zone


async def test_schedule_fires_on_a_machine_with_no_time_zones(spawn, monkeypatch):
    monkeypatch.setenv("PYTHONTZPATH", "")
    child = await spawn("""
import asyncio, zoneinfo
from datetime import UTC, datetime
from queuety_async import handler
from queuety_async.testing import MemoryQueuety

@handler
async def note(ctx):
    print(zoneinfo.TZPATH, ctx.scheduled_at.hour, flush=True)

async def main():
    async with MemoryQueuety(now=datetime(2030, 1, 1, tzinfo=UTC)) as q:
        await q.schedules.add("am", note, cron="0 9 * * *", timezone="Europe/Oslo")
        await q.advance(days=1)

asyncio.run(main())
""")
    await child.expect("() 8")


@pytest.mark.parametrize("overlap", ["allow", "skip", "buffer"])
async def test_schedule_without_its_handler_stalls_one_run_says_why_and_recovers(timed, overlap):
    name, ticks = f"schedules.gone.{uuid.uuid4().hex}", []
    await timed.schedules.add("hourly", name, cron="@hourly", overlap=overlap)
    await timed.advance(hours=6)
    assert len(await timed.list_workflows()) == 1
    assert name in (await timed.schedules.list())[0].error

    @handler(name=name)
    async def back(ctx):
        ticks.append(ctx.scheduled_at.hour)

    await timed.advance(hours=2)
    assert ticks == [1, 7, 8]
    assert (await timed.schedules.list())[0].error is None


async def test_ticks_are_held_only_while_no_worker_serves_the_queue(database, note, ticks):
    async with MemoryQueuety(database, now=START, queues=["other"]) as q:
        await q.schedules.add("mail", note, every=600, queue="mail", catch_up="all")
        await q.advance(minutes=30)
        assert "queue 'mail'" in (await q.schedules.list())[0].error
        assert len(await q.list_workflows()) == 1
        # Its clock stands still, so the first runtime goes on firing the ticks.
        async with MemoryQueuety(database, now=q.now, queues=["mail"]) as mailer:
            await mailer.queues.pause("mail")
            await q.advance(minutes=10)
            assert (await q.schedules.list())[0].error is None
            await mailer.queues.resume("mail")
            for run in await q.list_workflows():
                await mailer.result(run.workflow_id)
    assert minutes(ticks) == [10, 20, 30, 40]


async def test_skip_sees_an_older_run_that_is_retried(timed, note, ticks):
    flow = Queuety.workflow("slow").then(note).wait_for_signal("go", timeout=300)
    await timed.schedules.add("slow", flow, every=600, overlap="skip")
    await timed.advance(minutes=11)
    first = (await timed.schedules.list())[0].last_workflow_id
    await timed.advance(minutes=27)
    await timed.retry_workflow(first)
    await timed.advance(minutes=13)
    assert minutes(ticks) == [10, 20, 30, 50]


async def test_paused_schedule_drops_its_ticks_and_stays_paused_when_it_is_added_again(timed, note, ticks):
    await timed.schedules.add("poll", note, every=600, catch_up="all")
    await timed.advance(minutes=15)
    await timed.schedules.pause("poll")
    await timed.advance(minutes=10)
    await timed.schedules.add("poll", note, every=600, catch_up="all")
    await timed.advance(minutes=10)
    (info,) = await timed.schedules.list()
    assert (info.paused, info.next_at, info.last_status) == (True, None, "completed")
    for _ in range(2):
        await timed.schedules.resume("poll")
    await timed.advance(minutes=10)
    assert minutes(ticks) == [10, 40]
    await timed.purge(0)
    assert (await timed.schedules.list())[0].last_status is None


async def test_trigger_starts_a_run_beside_the_ticks_that_overlaps_none(timed):
    await timed.schedules.add("slow", Queuety.workflow("slow").wait_for_signal("go"), every=600, overlap="skip")
    await timed.schedules.pause("slow")
    first, second = await asyncio.gather(*(timed.schedules.trigger("slow") for _ in range(2)))
    await timed.schedules.resume("slow")
    await timed.advance(minutes=15)
    (info,) = await timed.schedules.list()
    assert (info.last_workflow_id, info.last_status) == (second, "waiting_for_workflows")
    assert info.next_at == START + timedelta(minutes=20)
    await timed.cancel_workflow(first)
    assert (await timed.schedules.list())[0].last_status == "waiting_for_signal"
    for call in (timed.schedules.pause, timed.schedules.resume, timed.schedules.trigger):
        with pytest.raises(ScheduleNotFound, match="'other'"):
            await call("other")


async def test_handler_that_starts_again_triggers_once(timed, note, ticks):
    @handler(backoff=0)
    async def button(ctx):
        await Queuety.result(await timed.schedules.trigger("poll"))
        assert ctx.attempt > 1

    await timed.schedules.add("poll", note, every=600)
    await timed.result(await timed.dispatch(button))
    assert minutes(ticks) == [0]
