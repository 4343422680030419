"""Schedules: their policies, their spellings, downtime and a wrong clock."""

import asyncio
import itertools
import zoneinfo
from datetime import UTC, timedelta, timezone

from faults import handlers, internals
from faults.stories.telling import ending, events, give, story, until
from faults.verdicts import expect, refused, require
from queuety_async import Capacity


async def _ticks(q, name):
    """The schedule's runs, oldest first, each with its tick."""
    infos = [info for info in await q.list_workflows(limit=1000) if info.state.get("schedule") == name][::-1]
    hidden = await internals.hidden(q, [info.workflow_id for info in infos])
    return [(hidden[info.workflow_id].tick, info) for info in infos]


async def _fired(q, name, count):
    async def enough():
        return len(ticks := await _ticks(q, name)) >= count and ticks

    return await until(enough)


async def _info(q, name):
    return next(each for each in await q.schedules.list() if each.name == name)


@story
async def overlap(q, world):
    policy, state = world.random.choice(("skip", "buffer")), {"schedule": "slow", "seconds": 0.5}
    await q.schedules.add(
        "slow", give, state | world.random.choice(({}, {"obstacle": "always"})), every=0.2, overlap=policy
    )
    await _fired(q, "slow", 4)
    await q.schedules.remove("slow")
    spans = []
    for _, info in await _ticks(q, "slow"):
        await ending(q, info.workflow_id)
        last = (await events(q, info.workflow_id, "attempt"))[-1]
        spans.append((last.details["started_at"].timestamp(), last.at.timestamp()))
    for (_, ended), (began, _) in itertools.pairwise(spans):
        require(ended <= began + world.skew, f"Ticks overlapped under {policy!r}")


@story
async def downtime(q, world):
    policy = world.random.choice(("all", "latest", "none"))
    timing = world.random.choice(({"every": 600}, {"cron": "*/10 * * * *"}, {"cron": "7 */10 * * * *"}))
    world.set_clock(10)
    for _ in range(2):
        await q.schedules.add("tens", give, {"schedule": "tens"}, catch_up=policy, **timing)
    first = (await _info(q, "tens")).next_at.timestamp()
    world.set_clock(3300)

    async def moved():
        return (await _info(q, "tens")).next_at.timestamp() > first

    await until(moved)
    ticks = [round(tick - first) for tick, _ in await _ticks(q, "tens")]
    expect(ticks, {"all": [0, 600, 1200, 1800, 2400], "latest": [2400], "none": []}[policy], "The ticks caught up")
    await q.schedules.remove("tens")


@story
async def pause_and_trigger(q, world):
    """Workers that knew when the next tick was due fire none in a pause, and triggered runs take their turns."""
    await q.schedules.add("held", give, {"schedule": "held", "seconds": 0.1}, every=0.2, overlap="skip", catch_up="all")
    await _fired(q, "held", 1)
    await q.schedules.pause("held")
    before = len(await _ticks(q, "held"))
    await asyncio.sleep(0.5)
    ids = [await q.schedules.trigger("held") for _ in range(2)]
    await ending(q, ids[1])
    require((await q.workflow_status(ids[0])).ended_at, "A triggered run overlapped an earlier one")
    expect((await _info(q, "held")).last_status, "completed", "The last run's status")
    await asyncio.sleep(0.5)
    ticks = await _ticks(q, "held")
    expect(len(ticks), before + 2, "The runs of a paused schedule")
    await q.schedules.resume("held")
    following = (await _fired(q, "held", before + 3))[before + 2]
    require(following[0] > ticks[-1][0] + 0.5, "A tick of the pause was caught up")
    await q.schedules.remove("held")


@story(alone=True)
async def fast_clock(q, world):
    """Once the clock is right again the schedule goes on from there, and no tick fires twice."""
    await q.schedules.add("often", give, {"schedule": "often"}, every=1)
    for leap in range(1, world.random.choice((2, 2, 11))):
        world.set_clock(1000 * leap)
        await _fired(q, "often", len(await _ticks(q, "often")) + 1)
    world.set_clock(0)
    if world.random.random() < 0.5:
        await q.schedules.add("often", handlers.plain, {"schedule": "often"}, every=1)
    before = len(await _ticks(q, "often"))
    for _ in range(100):
        await asyncio.sleep(1)
        if going := len(await _ticks(q, "often")) >= before + 2:
            break
    require(going, "A schedule stood still after the clock came back")
    await q.schedules.remove("often")


@story(queues=["default", "other"])
async def nobody_runs_it(q, world):
    target, options, words = world.random.choice(
        (("stories.absent", {}, "has the handler"), (give, {"queue": "nowhere"}, "serves the queue"))
    )
    await q.schedules.add("orphan", target, {"schedule": "orphan"}, every=0.3, **options)
    await _fired(q, "orphan", 1)
    await asyncio.sleep(2)
    error, ticks = (await _info(q, "orphan")).error, await _ticks(q, "orphan")
    await q.schedules.remove("orphan")
    expect(len(ticks), 1, "The runs of a schedule that nobody can run")
    require(words in str(error) or "No live worker" in str(error), f"The schedule's error is {error}")
    await q.cancel_workflow(ticks[0][1].workflow_id)


_SPELLINGS = (
    ("@daily", None, "01-16 00:00"),
    ("0 9 * jan-feb FRI-MON # mornings", "utc", "01-15 09:00"),
    ("0 22-2/2 ? * *", "+02:00", "01-15 20:00"),
    ("CRON_TZ=Asia/Tokyo 0 9 last * *", None, "01-31 00:00"),
    ("0 0 * * FRIL", "UTC-05:00", "01-29 05:00"),
    ("0 12 * * saturday", zoneinfo.ZoneInfo("Europe/Berlin"), "01-16 11:00"),
    ("0 12 * * *", timezone(timedelta(hours=-3)), "01-15 15:00"),
)
"""With the first tick of each after the simulation's epoch, in UTC."""
_UNCLEAR = (
    *((cron, None) for cron in ("@reboot", "0 ~ * * *", "* * *", "61 * * * *", "0 0 * * MON#6", "0 0 * * FOO")),
    *(("@daily", zone) for zone in ("local", "GMT+2", "Mars/Olympus", 2, timezone(timedelta(seconds=1)))),
)


@story
async def spellings(q, world):
    for cron, zone, tick in _SPELLINGS:
        await q.schedules.add("spelt", give, cron=cron, timezone=zone)
        expect(f"{(await _info(q, 'spelt')).next_at.astimezone(UTC):%m-%d %H:%M}", tick, f"The first tick of {cron}")
    for cron, zone in _UNCLEAR:
        await refused(ValueError, q.schedules.add("spelt", give, cron=cron, timezone=zone), f"{cron} in {zone}")
    await q.schedules.remove("spelt")


@story(capacity=Capacity(state_bytes=3000))
async def tick_too_large(q, world):
    """The workers cannot take the tick, so the schedule says why."""
    roomy = await world.client(Capacity())
    await roomy.schedules.add("large", give, {"schedule": "large", "large": "x" * 3000}, every=0.2)

    async def error():
        return (await _info(q, "large")).error

    require("state_bytes" in await until(error), "The schedule's error does not name the limit")
    expect(await _ticks(q, "large"), [], "Its runs")
    await q.schedules.remove("large")
