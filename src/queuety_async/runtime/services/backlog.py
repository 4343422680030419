"""How many calls wait in each queue, and for how long."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from queuety_async.core.model import lanes
from queuety_async.core.model.records import BUDGET_LINE
from queuety_async.store.queries import Loader
from queuety_async.store.queries import lanes as queries

_FRONTS_READ = 4
_RUNS_READ = 50


class Backlog(NamedTuple):
    calls: int = 0
    oldest_age: float = 0.0


def _queue_of(lane: str) -> str | None:
    """A run that waits for a named budget is parked, perhaps for a month, and no worker could help it."""
    route = lanes.route(lane)
    return None if route.limit.startswith(BUDGET_LINE.name) else route.queue or "default"


async def _oldest_age(reader: Loader, queue: str, fronts: Sequence[tuple[str, int]], now: float) -> float:
    """A rank tells the age of the run, which may have slept for most of it. Only the header tells that of the call."""
    ids: set[int] = set()
    for lane, rank in sorted(fronts, key=lambda front: front[1] % lanes.PRIORITY_SPAN)[:_FRONTS_READ]:
        ids.update(await queries.in_line(reader.fetch, lane, rank, _RUNS_READ))
    times = [
        task.since or run.updated_at
        for run in (await reader.runs(ids, {}, data=False)).values()
        if run
        for task in run.ready
        if task.lane and _queue_of(task.lane) == queue
    ]
    return max(0.0, now - min(times, default=now))


async def measure(reader: Loader, now: float) -> dict[str, Backlog]:
    """Of each queue that has one."""
    calls: Counter[str] = Counter()
    for lane, count in await queries.ready_by_lane(reader.fetch, lanes.NO_RANK):
        if queue := _queue_of(lane):
            calls[queue] += count
    fronts = defaultdict(list)
    for front in await queries.fronts(reader.fetch) if calls else ():
        fronts[_queue_of(front[0])].append(front)
    return {name: Backlog(count, await _oldest_age(reader, name, fronts[name], now)) for name, count in calls.items()}
