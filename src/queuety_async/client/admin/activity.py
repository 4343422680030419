"""Throughput, latency and cost over time, read from the stored roll-ups."""

from __future__ import annotations

import asyncio
import contextlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from itertools import accumulate

from queuety_async.client.model import Model
from queuety_async.core.commands.metrics import COST, DURATIONS, FAILED, OK, RINGS, Counts
from queuety_async.definition.arguments import PERIOD, Duration, check
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader

_FLUSH_PATIENCE = 1.0

Row = list[int]


class Tally(Model):
    """The attempts that ended in a stretch of time, and what was spent in it."""

    succeeded: int
    failed: int
    cost_units: int
    median: float | None
    p95: float | None
    """Seconds that an attempt took, to within 13%, and at least 0.1 ms."""


class HandlerActivity(Model):
    """What one handler did, or all of them together."""

    total: Tally
    buckets: list[Tally]
    """Equal parts of the period, oldest first."""
    attempts: list[int]
    """How many ended in each of those parts."""


class Activity(Model):
    """What handlers did between `since` and `until`."""

    since: datetime
    until: datetime
    overall: HandlerActivity
    handlers: dict[str, HandlerActivity]


def _sum(rows: Iterable[Row]) -> Row:
    return [*map(sum, zip(*rows, strict=True))]


class _Table:
    """Counts as rows with the same columns, so that Python's own loops add them up."""

    def __init__(self, every: Iterable[Counts]) -> None:
        classes = sorted(set[str]().union(*every) & DURATIONS.keys(), key=DURATIONS.__getitem__)
        self._columns = [OK, FAILED, COST, *classes]
        self._seconds = [DURATIONS[each] for each in classes]
        self.blank = [0] * len(self._columns)
        self._idle = self._tally(self.blank)

    def row(self, counts: Counts) -> Row:
        return [*map(counts.get, self._columns, self.blank)]

    def _tally(self, row: Row) -> Tally:
        reached, median, p95 = [*accumulate(row[3:])], None, None
        if reached and (timed := reached[-1]):
            median = self._seconds[bisect_left(reached, (timed + 1) // 2)]
            p95 = self._seconds[bisect_left(reached, (timed * 19 + 19) // 20)]
        return Tally(succeeded=row[0], failed=row[1], cost_units=row[2], median=median, p95=p95)

    def series(self, rows: Sequence[Row], *, buckets: bool = True) -> HandlerActivity:
        return HandlerActivity(
            total=self._tally(_sum(rows)),
            buckets=[self._idle if row is self.blank else self._tally(row) for row in rows] if buckets else [],
            attempts=[row[0] + row[1] for row in rows],
        )


async def _read(reader: Loader, now: float, window: float, wanted: Collection[str] | None) -> Activity:
    ring = next((ring for ring in RINGS if window <= ring.window), None)
    if ring is None:
        raise ValueError(f"window is at most 7 days, for which activity is kept, not {window:,.0f} s.")
    intervals = ring.intervals(now, window)
    records = await reader.records([*map(ring.record, intervals)])
    stored = dict(record.value for record in records.values() if record.value and record.value.number in intervals)
    table = _Table(counts for by_handler in stored.values() for counts in by_handler.values())
    overall = [table.blank] * len(intervals)
    handlers: dict[str, list[Row]] = defaultdict(lambda: [table.blank] * len(intervals))
    for interval, by_handler in stored.items():
        index = interval - intervals.start
        for name, counts in by_handler.items():
            handlers[name][index] = table.row(counts)
        overall[index] = _sum([table.blank, *(handlers[name][index] for name in by_handler)])
    return Activity(
        since=datetime.fromtimestamp(intervals.start * ring.width, UTC),
        until=datetime.fromtimestamp(intervals.stop * ring.width, UTC),
        overall=table.series(overall),
        handlers={
            name: table.series(handlers[name], buckets=wanted is None or name in wanted) for name in sorted(handlers)
        },
    )


async def handler_activity(
    engine: Engine, window: Duration = 3600, *, buckets_of: Collection[str] | None = None
) -> Activity:
    """Attempts, their duration and their cost over the last `window`, of at most 7 days, by handler.

    The window is widened to whole buckets: 5 seconds for up to 5 minutes, a minute for up to an hour, 30
    minutes for up to a day, and else 3 hours. Other processes' last 5 seconds may be missing, and stay
    so if they crash. Purging runs does not change the figures.

    With many handlers it is quicker to name, in `buckets_of`, those whose `buckets` are wanted. The others have none.
    """
    seconds = check(PERIOD, window, "window")
    if isinstance(buckets_of, str):
        raise TypeError(f"buckets_of is a list of names, as in buckets_of=[{buckets_of!r}].")
    engine.activity.flush()
    with contextlib.suppress(TimeoutError):  # A database that takes no writes can still be read.
        await asyncio.wait_for(engine.activity.stored.wait(), _FLUSH_PATIENCE)
    return await _read(engine.reader, engine.settings.clock(), seconds, buckets_of)
