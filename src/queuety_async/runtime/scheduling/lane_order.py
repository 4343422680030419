"""The first rank in each lane of tasks, kept so that lanes which are held back cost the others nothing."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence

from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER
from queuety_async.definition.handlers import REGISTRY

_UNSERVED = ""


class LaneOrder:
    """Both heaps keep outdated entries until these reach the top, or until `reconsider`."""

    def __init__(self, serves: Callable[[lanes.Route], bool]) -> None:
        self._serves = serves
        self.ranks: dict[str, int] = {}
        self._order: list[tuple[int, str]] = []
        self._aside: dict[str, set[str]] = {}
        """The lanes taken out of the order, by the limit that they wait for."""
        self._closed: dict[str, float] = {}
        self._openings: list[tuple[float, str]] = []
        self._paused: Sequence[str] = ()
        self._handlers = 0

    def move(self, lane: str, rank: int | None) -> None:
        if rank is None:
            self.ranks.pop(lane, None)
        else:
            self.ranks[lane] = rank
            heapq.heappush(self._order, (rank, lane))

    def close(self, limit: str, until: float) -> None:
        if self._closed.get(limit) != until:
            self._closed[limit] = until
            if until < NEVER:
                heapq.heappush(self._openings, (until, limit))

    def open(self, limit: str) -> None:
        self._closed.pop(limit, None)
        for lane in self._aside.pop(limit, ()):
            self.move(lane, self.ranks.get(lane))

    def pause(self, queues: Sequence[str]) -> None:
        self._paused = queues
        self.open(_UNSERVED)

    def reconsider(self) -> None:
        """Forget what is closed or paused, and the lanes not served here, which nothing else would cross off."""
        for lane in self._aside.get(_UNSERVED, ()):
            self.ranks.pop(lane, None)
        self._order = [(rank, lane) for lane, rank in self.ranks.items()]
        heapq.heapify(self._order)
        self._aside, self._closed, self._openings, self._paused = {}, {}, [], ()

    def next_opening(self, now: float) -> float | None:
        """Open the limits whose time has come, and tell when the next one's will."""
        while self._openings:
            until, limit = self._openings[0]
            if self._closed.get(limit) == until:
                if until > now:
                    return until
                self.open(limit)
            heapq.heappop(self._openings)
        return None

    def best(self, count: int, now: float) -> dict[str, int]:
        """The open lanes that come first, with their ranks."""
        self.next_opening(now)
        if self._handlers != len(REGISTRY):
            self._handlers = len(REGISTRY)
            self.open(_UNSERVED)
        found: dict[str, int] = {}
        while self._order and len(found) < count:
            rank, lane = heapq.heappop(self._order)
            if self.ranks.get(lane) != rank:
                continue
            route = lanes.route(lane)
            if route.limit in self._closed:
                self._aside.setdefault(route.limit, set()).add(lane)
            elif route.queue in self._paused or not self._serves(route):
                self._aside.setdefault(_UNSERVED, set()).add(lane)
            else:
                found[lane] = rank
        for lane, rank in found.items():
            self.move(lane, rank)
        return found
