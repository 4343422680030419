from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from queuety_async import TimelineEvent
from queuety_async.dashboard import text, waterfall

START = datetime(2030, 1, 1, tzinfo=UTC)
OUTLINE = SimpleNamespace(info=None, steps=[SimpleNamespace(kind="then")])


def event(kind, end, **details):
    at = START + timedelta(seconds=end)
    return TimelineEvent(cursor="1-0", kind=kind, at=at, step="s", details=details, changes={}, appended={}, removed=[])


def attempt(start, end):
    common = {"visit": 1, "role": "step", "branch": None, "attempt": 1, "outcome": "ok", "cost_units": 1}
    return event("attempt", end, started_at=START + timedelta(seconds=start), **common)


@pytest.mark.parametrize(
    ("wait", "places", "squeezed"),
    [(1, [(0, 20), (20, 20), (40, 60)], False), (86400, [(0, 12.5), (12.5, 50), (62.5, 37.5)], True)],
)
def test_bars_are_to_scale_but_a_long_wait_does_not_flatten_the_attempts(wait, places, squeezed):
    woke = event("woke", 1 + wait, since=START + timedelta(seconds=1), outcome="done", visit=2)
    drawn = waterfall.draw([attempt(0, 1), woke, attempt(1 + wait, 4 + wait)], [], OUTLINE, None, START)
    assert ([(bar.left, bar.width) for bar in drawn.bars], drawn.squeezed) == (places, squeezed)
    assert (drawn.ticks[0], drawn.ticks[-1]) == (0, 4 + wait)


def test_durations_round_into_the_next_unit():
    spans = [text.span(seconds) for seconds in (0, 0.0042, 0.9999, 59.99, 3599.9, 3660, 90000)]
    assert spans == ["0 ms", "4.2 ms", "1 s", "1m", "1h", "1h 1m", "1d 1h"]


def test_money_is_shown_to_the_cent_or_to_three_digits():
    shown = [text.cost(units, True) for units in (0, 7, 3120, 90_000, 999_999, 1_234_567_890)]
    assert shown == ["$0.00", "$0.000007", "$0.00312", "$0.09", "$1.00", "$1,234.57"]
    assert [*map(text.dollars, (0, 7, 10_000_000))] == ["0", "0.000007", "10"]
