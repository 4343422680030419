"""Lanes: the index by which a process finds the runs that need it.

A run has at most one row `(lane, rank, run)` in each lane, derived from its header on every commit. The
rows are never the truth; they only say which run to load, lowest rank first.
"""

from __future__ import annotations

import hashlib
import zlib
from typing import Final, NamedTuple

from queuety_async.definition.handlers import REGISTRY

TIMER: Final = "t"
"""Runs with a time to wake at. The rank is that time."""
READY: Final = "q"
"""Prefix of the lanes of tasks that want a slot."""
LIMITED: Final = "g"
"""Prefix of the lanes of tasks that queue at a shared limit."""
WORKER: Final = "w"
"""Prefix of the lanes of the runs in which a worker holds a claim."""
GATE: Final = "h"
"""Runs with a human gate open. The rank is when the oldest one opened."""

ANY_QUEUE: Final = ""
NO_RANK: Final = 2**62
PRIORITY_SPAN: Final = 10**17
PRIORITY_RANKS: Final = {
    "urgent": 0,
    "high": PRIORITY_SPAN,
    "normal": 2 * PRIORITY_SPAN,
    "low": 3 * PRIORITY_SPAN,
}
_LONGEST_KEY = 40


class Route(NamedTuple):
    kind: str
    limit: str
    queue: str
    handler: str
    key: str = ""
    """The fairness key. Each has lanes of its own, so nothing is shared or counted at dispatch."""


def lane_key(key: str | None) -> str:
    """A fairness key as lanes have it. An entry in PostgreSQL's index has little room left for it."""
    if key and (len(key) > _LONGEST_KEY or not key.isascii()):
        return hashlib.sha256(key.encode()).hexdigest()[:_LONGEST_KEY]
    return key or ""


def task_lane(kind: str, limit: str, queue: str, handler: str, key: str | None) -> str:
    lane = f"{kind}{limit}\x1f{queue}\x1f{handler}"
    return f"{lane}\x1f{lane_key(key)}" if key else lane


def route(lane: str) -> Route:
    """The parts of a task lane."""
    return Route(lane[0], *lane[1:].split("\x1f"))


def task_rank(priority: str, since: float) -> int:
    return PRIORITY_RANKS[priority] + int(since * 1e6)


def time_rank(time: float) -> int:
    """Microseconds, rounded up so that a timer is never fetched before it is due."""
    return int(time * 1e6) + 1


def mark(worker: str, handler: str) -> str:
    """Stands for the code that a worker now has under a name. In a lane's `limit`, it keeps that code away."""
    # Short, because a name has room for only so many, and workers whose marks are dropped try again.
    return f"!{zlib.crc32(f'{worker}.{id(REGISTRY.get(handler))}'.encode()):08x}"
