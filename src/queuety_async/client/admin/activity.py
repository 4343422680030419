"""Throughput, latency and cost over time, read from the stored roll-ups."""

from __future__ import annotations

import asyncio
import contextlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import accumulate

from queuety_async.client.model import Model
from queuety_async.core.commands import metrics
from queuety_async.core.commands.metrics import COST, DURATIONS, FAILED, OK, RINGS, Counts
from queuety_async.definition.arguments import PERIOD, Duration, check
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader

_FLUSH_PATIENCE = 1.0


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


class Activity(Model):
    """What handlers did between `since` and `until`."""

    since: datetime
    until: datetime
    overall: HandlerActivity
    handlers: dict[str, HandlerActivity]


def _sum(parts: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for counts in parts:
        metrics.add(total, counts)
    return total


def _tally(counts: Counts) -> Tally:
    classes = sorted(counts.keys() & DURATIONS.keys(), key=DURATIONS.__getitem__)
    reached = [*accumulate(map(counts.__getitem__, classes))]
    median, p95 = (
        DURATIONS[classes[bisect_left(reached, reached[-1] * share)]] if classes else None for share in (0.5, 0.95)
    )
    return Tally(
        succeeded=counts.get(OK, 0),
        failed=counts.get(FAILED, 0),
        cost_units=counts.get(COST, 0),
        median=median,
        p95=p95,
    )


def _series(parts: Sequence[Counts]) -> HandlerActivity:
    idle = _tally({})
    return HandlerActivity(total=_tally(_sum(parts)), buckets=[_tally(part) if part else idle for part in parts])


async def _read(reader: Loader, now: float, window: float) -> Activity:
    ring = next((ring for ring in RINGS if window <= ring.window), None)
    if ring is None:
        raise ValueError(f"window is at most 7 days, for which activity is kept, not {window:,.0f} s.")
    intervals = ring.intervals(now, window)
    records = await reader.records([*map(ring.record, intervals)])
    handlers: dict[str, list[Counts]] = defaultdict(lambda: [{}] * len(intervals))
    for interval, by_handler in (record.value for record in records.values() if record.value):
        if interval in intervals:
            for name, counts in by_handler.items():
                handlers[name][interval - intervals.start] = counts
    return Activity(
        since=datetime.fromtimestamp(intervals.start * ring.width, UTC),
        until=datetime.fromtimestamp(intervals.stop * ring.width, UTC),
        overall=_series([_sum(parts[index] for parts in handlers.values()) for index in range(len(intervals))]),
        handlers={name: _series(handlers[name]) for name in sorted(handlers)},
    )


async def handler_activity(engine: Engine, window: Duration = 3600) -> Activity:
    """Attempts, their duration and their cost over the last `window`, of at most 7 days, by handler.

    The window is widened to whole buckets: 5 seconds for up to 5 minutes, a minute for up to an hour, 30
    minutes for up to a day, and else 3 hours. Other processes' last 5 seconds may be missing, and stay
    so if they crash. Purging runs does not change the figures.
    """
    seconds = check(PERIOD, window, "window")
    engine.activity.flush()
    with contextlib.suppress(TimeoutError):  # A database that takes no writes can still be read.
        await asyncio.wait_for(engine.activity.stored.wait(), _FLUSH_PATIENCE)
    return await _read(engine.reader, engine.settings.clock(), seconds)
