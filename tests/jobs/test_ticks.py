import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from queuety_async.core.calendar.ticks import Cron, Interval

CRONS = ["*/20 * * * *", "30 1,2 * * *", "0 0 * * *", "*/30 1 * * *", "10,50 15 2 * * *", "0 0 * * * *"]
CHANGES = {
    "America/New_York": [(3, 10), (11, 3)],
    "Australia/Lord_Howe": [(4, 7), (10, 6)],
    "America/Havana": [(3, 10), (11, 3)],
}


def check_against_walking(ticks, start, seed):
    walked = [ticks.after(start)]
    while len(walked) < 200 and walked[-1] < start + 5 * 86400:
        walked.append(ticks.after(walked[-1]))
    assert walked == sorted(set(walked))
    rng = random.Random(seed)
    for _ in range(20):
        now = rng.choice([rng.choice(walked[:-1]), rng.uniform(walked[0], walked[-1])])
        most = rng.choice([1, 3])
        assert ticks.after(now) == next(tick for tick in walked if tick > now)
        assert ticks.latest(walked[0], now, most) == [tick for tick in walked if tick <= now][-most:]


@pytest.mark.parametrize("zone", CHANGES)
def test_catching_up_finds_the_same_ticks_as_never_stopping(zone):
    for month, day in CHANGES[zone]:
        for cron in CRONS:
            start = datetime(2030, month, day - 2, tzinfo=UTC).timestamp()
            check_against_walking(Cron(cron, ZoneInfo(zone)), start, f"{cron} {month}")


@pytest.mark.parametrize("seconds", [0.01, 0.1, 1 / 3, 7, 3600])
def test_rounding_neither_repeats_nor_drops_a_tick_of_an_interval(seconds):
    start = 1_900_000_000.123456
    check_against_walking(Interval(seconds, start), start, seconds)
