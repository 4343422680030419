"""Who goes next: the highest priority, within that the fairness keys in turn, and within a key the lowest rank.

Runs without a key share the key `""`. The lanes of a shared limit take turns among themselves, and stand in the main
line as one entry, so that a limit opens and closes at the same cost however many keys wait at it.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER
from queuety_async.definition.handlers import REGISTRY
from queuety_async.store.interface import Row

_LANES_PER_ROUND = 32
_MIXED = "\x1f"
"""With a limit's name, the key under which it takes turns while several keys wait at it."""


class Turn(NamedTuple):
    """Lanes of one key, best first."""

    priority: int
    key: str
    lanes: list[str]


class _Line:
    """Outdated entries stay in a key's heap until they reach its top, and a key in its ring until `tidy`."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[str, int]] = {}
        self._rings: dict[int, OrderedDict[str, list[tuple[int, str]]]] = {}
        self._emptied: set[tuple[int, str]] = set()

    def put(self, name: str, key: str, rank: int) -> None:
        if self.entries.get(name) != (key, rank):
            self.entries[name] = key, rank
            if (priority := rank // lanes.PRIORITY_SPAN) not in self._rings:
                self._rings = dict(sorted([*self._rings.items(), (priority, OrderedDict())]))
            heap = self._rings[priority].setdefault(key, [])
            heapq.heappush(heap, (rank, name))
            if len(heap) > 2 * len(self.entries) + _LANES_PER_ROUND:  # Nothing comes off while an older one is stuck.
                heap[:] = sorted({entry for entry in heap if self.entries.get(entry[1]) == (key, entry[0])})

    def had_turn(self, priority: int, key: str) -> None:
        if key in self._rings.get(priority, ()):
            self._rings[priority].move_to_end(key)

    def first(self, turns: int, names: int = 1) -> list[Turn]:
        """So many turns, with about so many names among those of one priority."""
        found: list[Turn] = []
        for priority, ring in self._rings.items():
            for key, heap in ring.items():
                if len(found) >= turns:
                    break
                if best := self._best(key, heap, names // len(ring) or 1):
                    found.append(Turn(priority, key, best))
                else:
                    self._emptied.add((priority, key))
        return found

    def tidy(self) -> None:
        """Not while claims are being decided: a key whose only call is then refused keeps its turn."""
        for priority, key in self._emptied:
            if not self._rings[priority].get(key, True):
                del self._rings[priority][key]
        self._emptied = set()

    def _best(self, key: str, heap: list[tuple[int, str]], count: int) -> list[str]:
        best: dict[str, int] = {}
        while heap:
            rank, name = heap[0]
            if self.entries.get(name) == (key, rank):
                if len(best) == count - 1 and name not in best:
                    break
                best[name] = rank
            heapq.heappop(heap)
        last = [heap[0][1]] if heap else []
        for name, rank in best.items():
            heapq.heappush(heap, (rank, name))
        return [*best, *last]

    def head(self) -> tuple[int, str | None]:
        """The next rank, and its key unless another waits at the same priority."""
        if not (turns := self.first(2)):
            return lanes.NO_RANK, ""
        alone = len(turns) == 1 or turns[1].priority != turns[0].priority
        return self.entries[turns[0].lanes[0]][1], turns[0].key if alone else None


class LaneOrder:
    """The first rank in each lane of tasks. Lanes that are held back cost the others nothing."""

    def __init__(self, serves: Callable[[lanes.Route], bool]) -> None:
        self._serves = serves
        self.ranks: dict[str, int] = {}
        self._runs: dict[str, int] = {}
        """The first run of that rank, where it is known."""
        self._unserved: set[str] = set()
        self._main = _Line()
        self._limits: dict[str, _Line] = {}
        self._changed: dict[str, None] = {}
        """The limits whose entries in the main line are out of date."""
        self._closed: dict[str, float] = {}
        self._openings: list[tuple[float, str]] = []
        self._paused: Sequence[str] = ()
        self._handlers = 0

    def start(self, lane: str) -> tuple[int, int]:
        """The rank and run before which the lane is known to be empty."""
        return self.ranks.get(lane, lanes.NO_RANK), self._runs.get(lane, 0)

    def move(self, lane: str, rank: int | None, run: int = 0) -> None:
        route = lanes.route(lane)
        limited = route.kind == lanes.LIMITED
        if rank is None:
            self.ranks.pop(lane, None)
            self._runs.pop(lane, None)
        else:
            self.ranks[lane], self._runs[lane] = rank, run
            if route.queue in self._paused or not self._serves(route):
                self._unserved.add(lane)
                rank = None
        if self._changed and not limited:
            self._enter_limits()  # So that keys join their ring in the order in which they came.
        line = self._limits.get(route.limit) if limited else self._main
        if rank is not None:
            (line or self._limits.setdefault(route.limit, _Line())).put(lane, route.key, rank)
        elif line:
            line.entries.pop(lane, None)
        if limited:
            self._changed[route.limit] = None

    def _enter_limits(self) -> None:
        changed, self._changed = self._changed, {}
        for limit in changed:
            line = self._limits.get(limit)
            if line and not line.entries:
                del self._limits[limit]
            if line and line.entries and limit not in self._closed:
                rank, key = line.head()
                self._main.put(limit, _MIXED + limit if key is None else key, rank)
            else:
                self._main.entries.pop(limit, None)

    def close(self, limit: str, until: float) -> None:
        if self._closed.get(limit) != until:
            self._closed[limit] = until
            self._changed[limit] = None
            if until < NEVER:
                heapq.heappush(self._openings, (until, limit))

    def open(self, limit: str) -> None:
        if self._closed.pop(limit, None) is not None:
            self._changed[limit] = None

    def pause(self, queues: Sequence[str]) -> None:
        if queues != self._paused:
            self._paused = queues
            self._place_again([*self.ranks])

    def _place_again(self, names: Iterable[str]) -> None:
        self._unserved = set()
        for lane in names:
            self.move(lane, self.ranks.get(lane))

    def reconsider(self, still_closed: Container[str]) -> None:
        """Open the other limits, and forget the lanes not served here, which nothing else would cross off."""
        for lane in self._unserved:
            self.move(lane, None)
        self._unserved = set()
        for limit in [limit for limit in self._closed if limit not in still_closed]:
            self.open(limit)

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

    def refresh(self, now: float) -> None:
        """Before a transaction."""
        self.next_opening(now)
        self._enter_limits()
        self._main.tidy()
        if self._handlers != len(REGISTRY):
            self._handlers = len(REGISTRY)
            self._place_again(self._unserved)

    def head(self) -> tuple[int, str | None]:
        """As `Slots.backlog` and `Slots.backlog_key`."""
        self._enter_limits()
        return self._main.head()

    def next_turns(self, slots: int, most_at: Callable[[str], int]) -> list[Turn]:
        """The turns that could fill so many slots, with no more at one limit than it is likely to admit."""
        self._enter_limits()
        turns: list[Turn] = []
        for turn in self._main.first(slots, min(slots, _LANES_PER_ROUND)):
            if self._limits and not self._limits.keys().isdisjoint(turn.lanes):
                turns += self._within_limits(turn, lambda limit: min(slots, most_at(limit)))
            else:
                turns.append(turn)
        return turns

    def _within_limits(self, turn: Turn, most_at: Callable[[str], int]) -> list[Turn]:
        inner: dict[str, list[str]] = {}
        for name in turn.lanes:
            if line := self._limits.get(name):
                line.tidy()
            most = most_at(name) if turn.key.startswith(_MIXED) else 1
            for each in line.first(most, _LANES_PER_ROUND) if line else [turn._replace(lanes=[name])]:
                inner.setdefault(each.key, []).extend(each.lanes)
        return [Turn(turn.priority, key, names) for key, names in inner.items()]

    def served(self, lane: str, rank: int) -> None:
        """A call from this lane has had its turn, so its key goes to the back."""
        route, priority = lanes.route(lane), rank // lanes.PRIORITY_SPAN
        key = route.key
        if line := self._limits.get(route.limit):
            self._main.had_turn(priority, _MIXED + route.limit)
            key = self._main.entries.get(route.limit, (key,))[0]
            line.had_turn(priority, route.key)
            self._changed[route.limit] = None
        self._main.had_turn(priority, key)


def in_order(rows: Iterable[Row], turns: Sequence[Turn]) -> list[Row]:
    """The `(lane, rank, run)` that were found in the lanes of these turns, as they are to be served."""
    ranked = sorted(rows, key=lambda row: (row[1], row[2]))
    if len(turns) == 1:
        return ranked
    turn_of = {lane: number for number, turn in enumerate(turns) for lane in turn.lanes}
    laps: Counter[tuple[int, int]] = Counter()

    def position(row: Row) -> tuple[int, int, int]:
        priority, turn = whose = row[1] // lanes.PRIORITY_SPAN, turn_of[row[0]]
        laps[whose] += 1
        return priority, laps[whose], turn

    return sorted(ranked, key=position)
