"""What there is to do, and what waits for a person."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from queuety_async.core.model import lanes
from queuety_async.core.model.records import POLICY, WORKER
from queuety_async.store.interface import Fetch, Row

# Hops from lane to lane along the index, so the cost does not depend on how long the lanes are.
FIRST_RANKS: Final = """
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


async def first_ranks(fetch: Fetch) -> Sequence[Row]:
    """Each lane with its first rank."""
    return await fetch(FIRST_RANKS)


async def notable_records(fetch: Fetch, now: float) -> Sequence[Row]:
    """`(name, due, closed_until, value)` of the records that matter to the scheduler. Only the policy has its value."""
    return await fetch(_NOTABLE_RECORDS, now)


async def gated(fetch: Fetch, limit: int) -> list[int]:
    """The runs with a human gate open, longest waiting first."""
    return [row[0] for row in await fetch(_GATED, limit, lanes.GATE)]


async def count_gated(fetch: Fetch, cap: int) -> int:
    return int((await fetch(f"SELECT count(*) FROM ({_GATED}) few", cap, lanes.GATE))[0][0])
