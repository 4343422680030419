"""What there is to do, how much of it each queue holds, and what waits for a person."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from queuety_async.core.model import lanes
from queuety_async.core.model.records import POLICY, WORKER
from queuety_async.store.encryption import rows as decrypted
from queuety_async.store.interface import Fetch, Row
from queuety_async.store.queries.loader import Loader

# Hops from lane to lane along the index, so the cost does not depend on how long the lanes are.
_FIRST_RANKS: Final = """
    WITH RECURSIVE found(lane) AS (
        SELECT (SELECT lane FROM queuety_lanes WHERE lane > '' ORDER BY lane LIMIT 1)
        UNION ALL
        SELECT (SELECT lane FROM queuety_lanes WHERE lane > found.lane ORDER BY lane LIMIT 1)
        FROM found WHERE found.lane IS NOT NULL
    )
    SELECT lane, (SELECT rank FROM queuety_lanes l WHERE l.lane = found.lane ORDER BY rank LIMIT 1)
    FROM found WHERE lane IS NOT NULL"""
_NOTABLE_RECORDS: Final = f"""
    SELECT name, due, closed_until, value FROM queuety_records WHERE name = '{POLICY.name}'
    UNION ALL SELECT name, due, closed_until, '' FROM queuety_records
        WHERE name > '{WORKER.name}' AND name < '{WORKER.name}~'
    UNION ALL SELECT name, due, closed_until, '' FROM queuety_records WHERE closed_until > $1
    UNION ALL SELECT * FROM (
        SELECT name, due, closed_until, '' FROM queuety_records WHERE due IS NOT NULL ORDER BY due LIMIT 200
    ) soonest"""
_GATED: Final = "SELECT run FROM queuety_lanes WHERE lane = $2 ORDER BY rank, run LIMIT $1"


def _under(prefix: str) -> str:
    return f"(lane > '{prefix}' AND lane < '{chr(ord(prefix) + 1)}')"


_WANTING_A_SLOT = " OR ".join(map(_under, (lanes.READY, lanes.LIMITED)))
_WAITING = ("paused", "waiting_for_signal", "waiting_for_timer", "waiting_for_workflows", "waiting_for_budget")


def _newest(status: str, column: str) -> str:
    return f"""(SELECT {column} FROM queuety_runs WHERE status BETWEEN '{status}' AND '{status}'
        ORDER BY status DESC, id DESC LIMIT $1) few"""


# Each reads index ranges of unfinished or failed runs, so completed ones cost nothing however many there are.
_READY = f"""
    SELECT lane, (
        SELECT count(*) FROM (SELECT 1 FROM queuety_lanes l WHERE l.lane = ranks.lane ORDER BY rank LIMIT $1) few
    ) FROM ({_FIRST_RANKS}) ranks WHERE {_WANTING_A_SLOT}"""
_FIRST_OF_EACH_PRIORITY = ", ".join(
    f"(SELECT rank FROM queuety_lanes l WHERE l.lane = ranks.lane AND rank >= {first} ORDER BY rank LIMIT 1)"
    for first in lanes.PRIORITY_RANKS.values()
)
_FRONTS = f"SELECT lane, {_FIRST_OF_EACH_PRIORITY} FROM ({_FIRST_RANKS}) ranks WHERE {_WANTING_A_SLOT}"
_IN_LINE = "SELECT run FROM queuety_lanes WHERE lane = $1 AND rank >= $2 ORDER BY rank, run LIMIT $3"
_STOPPED = " UNION ALL ".join(
    [
        """SELECT 'failed', queue, count(*)
        FROM (SELECT queue FROM queuety_failures ORDER BY run DESC LIMIT $1) few GROUP BY queue""",
        *(f"SELECT '{status}', queue, count(*) FROM {_newest(status, 'queue')} GROUP BY queue" for status in _WAITING),
    ]
)
_RUNNING = f"SELECT count(*) FROM {_newest('running', 'id')}"
_BACKING_OFF = f"""
    SELECT queue, count(*) FROM queuety_runs WHERE id IN (
        SELECT id FROM queuety_runs WHERE status = 'running'
        EXCEPT SELECT run FROM queuety_lanes WHERE {_WANTING_A_SLOT} OR {_under(lanes.WORKER)}
    ) GROUP BY queue"""


async def first_ranks(fetch: Fetch) -> Sequence[Row]:
    """Each lane with its first rank."""
    return await fetch(_FIRST_RANKS)


async def notable_records(loader: Loader, now: float) -> Sequence[Row]:
    """`(name, due, closed_until, value)` of the records that matter to the scheduler. Only the policy has its value."""
    rows = await loader.fetch(_NOTABLE_RECORDS, now)
    return [(*row[:3], decrypted.record(loader.keys, row[0], row[3])) if row[3] else row for row in rows]


async def gated(fetch: Fetch, limit: int) -> list[int]:
    """The runs with a human gate open, longest waiting first."""
    return [row[0] for row in await fetch(_GATED, limit, lanes.GATE)]


async def count_gated(fetch: Fetch, cap: int) -> int:
    return int((await fetch(f"SELECT count(*) FROM ({_GATED}) few", cap, lanes.GATE))[0][0])


async def ready_by_lane(fetch: Fetch, cap: int) -> Sequence[Row]:
    """`(lane, count)` of the calls that want a slot."""
    return await fetch(_READY, cap)


async def fronts(fetch: Fetch) -> set[tuple[str, int]]:
    """`(lane, rank)` of the first call of each priority in each lane."""
    return {(lane, rank) for lane, *ranks in await fetch(_FRONTS) for rank in ranks if rank is not None}


async def in_line(fetch: Fetch, lane: str, rank: int, limit: int) -> list[int]:
    """The runs in a lane, from this rank on."""
    return [row[0] for row in await fetch(_IN_LINE, lane, rank, limit)]


async def count_running(fetch: Fetch, cap: int) -> int:
    return int((await fetch(_RUNNING, cap))[0][0])


async def stopped(fetch: Fetch, cap: int) -> Sequence[Row]:
    """`(status, queue, count)` of the runs that have failed, are paused or wait."""
    return await fetch(_STOPPED, cap)


async def backing_off(fetch: Fetch) -> Sequence[Row]:
    """`(queue, count)` of the running runs that neither want a slot nor have one."""
    return await fetch(_BACKING_OFF)
