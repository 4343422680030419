"""Throughput, latency and cost over time, tallied from the newest journal entries.

Nothing is counted as runs commit, which keeps that path short. The price is a bound on what one call reads.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, Final

from pydantic_core import from_json

from queuety_async.api.outline import Reading
from queuety_async.api.recent import Allowance, backwards
from queuety_async.core.events import FIELDS
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.store.queries import ENTRIES_AFTER, Loader

ENDED_RUNS: Final = 2000
LIVE_RUNS: Final = 200
"""Of each status."""

LATELY_ENDED: Final = """
    SELECT ended_at, id, version FROM queuety_runs WHERE ended_at >= $1 ORDER BY ended_at DESC LIMIT $2"""
NEWEST_LIVE: Final = " UNION ALL ".join(
    f"""SELECT * FROM (SELECT updated_at, id, version, status FROM queuety_runs
        WHERE status BETWEEN '{status}' AND '{status}' ORDER BY status DESC, id DESC LIMIT $1) {status}_runs"""
    for status in WorkflowStatus
    if status not in ("completed", "failed", "cancelled")
)

_LONG = 32
"""A run with more entries than this is read by itself, from its end."""
_HANDLER, _STARTED, _OUTCOME, _COST = (
    3 + FIELDS["attempt"].index(name) for name in ("handler", "started_at", "outcome", "cost_units")
)
_CHARGER, _CHARGED = (3 + FIELDS["charge"].index(name) for name in ("handler", "cost_units"))

Sample = tuple[float, str | None, float | None, int]
"""When, the attempt's outcome (none for a charge), its seconds, and the cost."""


class Tally(Reading):
    """The attempts that ended in a stretch of time, and what was spent in it."""

    succeeded: int
    failed: int
    cost_units: int
    median: float | None
    p95: float | None
    """Seconds that an attempt took."""


class HandlerActivity(Reading):
    """What one handler did, or all of them together."""

    total: Tally
    buckets: list[Tally]
    """Equal parts of the period, oldest first."""


class Activity(Reading):
    """What handlers did between `since` and `until`."""

    since: datetime
    until: datetime
    shortened: bool
    """The window held more than one call reads, so `since` is later than was asked for."""
    partial: bool
    """Some runs were read only in part or not at all, so the figures are lower bounds."""
    overall: HandlerActivity
    handlers: dict[str, HandlerActivity]


def _tally(samples: Sequence[Sample]) -> Tally:
    outcomes = [sample[1] for sample in samples]
    seconds = sorted(sample[2] for sample in samples if sample[2] is not None)
    median, p95 = (seconds[math.ceil(len(seconds) * share) - 1] if seconds else None for share in (0.5, 0.95))
    return Tally(
        succeeded=outcomes.count("ok"),
        failed=outcomes.count("failed") + outcomes.count("crashed"),
        cost_units=sum(sample[3] for sample in samples),
        median=median,
        p95=p95,
    )


def _series(samples: Sequence[Sample], since: float, until: float, buckets: int) -> HandlerActivity:
    parts: list[list[Sample]] = [[] for _ in range(buckets)]
    scale = buckets / max(until - since, 1e-6)
    for sample in samples:
        parts[min(buckets - 1, int((sample[0] - since) * scale))].append(sample)
    idle = _tally([])
    return HandlerActivity(total=_tally(samples), buckets=[_tally(part) if part else idle for part in parts])


class _Survey:
    """Reads runs in order of their last commit, so that running out of allowance only shortens the window."""

    def __init__(self, reader: Loader, since: float) -> None:
        self.since = since
        self.partial = False
        self.samples: dict[str, list[Sample]] = defaultdict(list)
        self._reader = reader
        self._allowance = Allowance()

    def _note(self, events: Iterable[Any]) -> None:
        for event in events:
            if event[0] == "attempt":
                timed = event[_STARTED] is not None and event[_OUTCOME] in ("ok", "failed")
                seconds = max(0.0, event[1] - event[_STARTED]) if timed else None
                self.samples[event[_HANDLER]].append((event[1], event[_OUTCOME], seconds, event[_COST]))
            elif event[0] == "charge":
                self.samples[event[_CHARGER]].append((event[1], None, None, event[_CHARGED]))

    async def _read_long(self, run_id: int, version: int) -> None:
        allowance = self._allowance
        allowance.page = min(allowance.page, _LONG)
        async with aclosing(backwards(self._reader, run_id, version, allowance)) as entries:
            async for seq, events in entries:
                self._note(events)
                if seq == 1 or (events and events[0][1] < self.since):
                    return
        self.partial = True

    async def read(self, runs: list[tuple[float, int, int]]) -> None:
        """`runs` are the time of the last commit, the id and the version, oldest first."""
        allowance = self._allowance
        while runs and runs[-1][0] >= self.since and allowance.left:
            if runs[-1][2] > _LONG:
                await self._read_long(*runs.pop()[1:])
                continue
            page, entries = {}, 0
            while runs and runs[-1][2] <= _LONG and entries < allowance.page:
                _, run_id, version = runs.pop()
                page[run_id] = 0
                entries += version
            rows = await self._reader.fetch(ENTRIES_AFTER, page)
            allowance.spend(rows)
            for row in rows:
                self._note(from_json(row[2]))
        if runs:
            self.since = max(self.since, math.nextafter(runs[-1][0], math.inf))


async def read(reader: Loader, until: float, window: float, buckets: int) -> Activity:
    start = until - window
    ended = await reader.fetch(LATELY_ENDED, start, ENDED_RUNS + 1)
    live = await reader.fetch(NEWEST_LIVE, LIVE_RUNS)
    survey = _Survey(reader, math.nextafter(ended[-1][0], math.inf) if len(ended) > ENDED_RUNS else start)
    # A run that ended between the two queries is in neither; one that was retried, in both.
    runs = {row[1]: (row[0], row[1], row[2]) for row in (*ended, *live)}
    await survey.read(sorted(runs.values()))
    since = min(survey.since, until)
    statuses = [row[3] for row in live]
    kept = {name: [each for each in samples if each[0] >= since] for name, samples in sorted(survey.samples.items())}
    return Activity(
        since=datetime.fromtimestamp(since, UTC),
        until=datetime.fromtimestamp(until, UTC),
        shortened=since > start,
        partial=survey.partial or any(statuses.count(status) == LIVE_RUNS for status in set(statuses)),
        overall=_series([each for samples in kept.values() for each in samples], since, until, buckets),
        handlers={name: _series(samples, since, until, buckets) for name, samples in kept.items() if samples},
    )
