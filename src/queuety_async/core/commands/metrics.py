"""Roll-ups: what each handler did in each interval of time, kept in records that all processes add to.

Each resolution is a ring of records. A new interval takes the record of one that no window reaches any more, so
nothing has to be deleted and their number is fixed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, NamedTuple, TypeAlias

from queuety_async.core.model.records import Record, RecordKind
from queuety_async.core.model.tx import Tx

Counts: TypeAlias = dict[str, int]
"""`OK`, `FAILED`, `COST`, and the attempts in each class of `DURATIONS`. A zero is left out."""
OK: Final = "ok"
FAILED: Final = "failed"
COST: Final = "cost"
DURATIONS: Final = {str(n): 10 ** (n / 10) for n in range(-40, 71)}
"""The seconds in the middle of each class: ten classes to a power of ten, from 0.1 ms to 115 days."""


class Interval(NamedTuple):
    number: int
    handlers: dict[str, Counts]


ACTIVITY: Final = RecordKind("activity:", Interval)


class Ring(NamedTuple):
    window: int
    """The seconds that it covers."""
    width: int
    """The seconds in each interval, which are numbered from the epoch."""

    def intervals(self, now: float, window: float) -> range:
        """Those that overlap the last `window` seconds."""
        return range(int((now - window) // self.width), int(now // self.width) + 1)

    def record(self, interval: int) -> str:
        # One more for the interval in progress, and one for a process whose clock is ahead.
        return f"{ACTIVITY.name}{self.width}:{interval % (self.window // self.width + 2)}"


RINGS: Final = (Ring(300, 5), Ring(3600, 60), Ring(86400, 1800), Ring(7 * 86400, 10800))
"""Finest first. Each width is a multiple of the first."""


def add(total: Counts, counts: Mapping[str, int]) -> None:
    for key, count in counts.items():
        total[key] = total.get(key, 0) + count


def fold(tx: Tx, counted: Mapping[int, Mapping[str, Counts]]) -> None:
    """Add counts, given by interval of the finest ring and by handler, to every ring."""
    places = [
        (ring.record(interval), interval, handlers)
        for finest, handlers in counted.items()
        for ring in RINGS
        # What an outage held up for longer than a ring's window must not replace something newer.
        if (interval := finest * RINGS[0].width // ring.width) >= ring.intervals(tx.now, ring.window).start
    ]
    tx.need_records(name for name, _, _ in places)
    for name, interval, handlers in places:
        record: Record[Interval] = tx.record_named(name)
        if record.value is None or record.value.number != interval:
            record.value = Interval(interval, {})
        for handler, counts in handlers.items():
            add(record.value.handlers.setdefault(handler, {}), counts)
