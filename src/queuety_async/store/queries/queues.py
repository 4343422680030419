"""How much work queues hold."""

from __future__ import annotations

from collections.abc import Sequence

from queuety_async.core.model import lanes
from queuety_async.store.interface import Fetch, Row
from queuety_async.store.queries.lanes import FIRST_RANKS


def _under(prefix: str) -> str:
    return f"(lane > '{prefix}' AND lane < '{chr(ord(prefix) + 1)}')"


_WANTING_A_SLOT = " OR ".join(map(_under, (lanes.READY, lanes.LIMITED)))
_WAITING = ("paused", "waiting_for_signal", "waiting_for_timer", "waiting_for_workflows")


def _newest(status: str, column: str) -> str:
    return f"""(SELECT {column} FROM queuety_runs WHERE status BETWEEN '{status}' AND '{status}'
        ORDER BY status DESC, id DESC LIMIT $1) few"""


# Each reads index ranges of unfinished or failed runs, so completed ones cost nothing however many there are.
_READY = f"""
    SELECT lane, (
        SELECT count(*) FROM (SELECT 1 FROM queuety_lanes l WHERE l.lane = ranks.lane ORDER BY rank LIMIT $1) few
    ) FROM ({FIRST_RANKS}) ranks WHERE {_WANTING_A_SLOT}"""
_STOPPED = " UNION ALL ".join(
    f"SELECT '{status}', queue, count(*) FROM {_newest(status, 'queue')} GROUP BY queue"
    for status in ("failed", *_WAITING)
)
_RUNNING = f"SELECT count(*) FROM {_newest('running', 'id')}"
_BACKING_OFF = f"""
    SELECT queue, count(*) FROM queuety_runs WHERE id IN (
        SELECT id FROM queuety_runs WHERE status = 'running'
        EXCEPT SELECT run FROM queuety_lanes WHERE {_WANTING_A_SLOT} OR {_under(lanes.WORKER)}
    ) GROUP BY queue"""


async def ready_by_lane(fetch: Fetch, cap: int) -> Sequence[Row]:
    """`(lane, count)` of the calls that want a slot."""
    return await fetch(_READY, cap)


async def count_running(fetch: Fetch, cap: int) -> int:
    return int((await fetch(_RUNNING, cap))[0][0])


async def stopped(fetch: Fetch, cap: int) -> Sequence[Row]:
    """`(status, queue, count)` of the runs that have failed, are paused or wait."""
    return await fetch(_STOPPED, cap)


async def backing_off(fetch: Fetch) -> Sequence[Row]:
    """`(queue, count)` of the running runs that neither want a slot nor have one."""
    return await fetch(_BACKING_OFF)
