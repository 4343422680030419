"""Finding the runs of a `Selection`.

Each filter has an index that gives its runs in order of id. A search samples those that apply, walks the one with the
fewest runs, and checks the other filters by primary key. It chooses for itself because SQLite keeps no statistics
here, and PostgreSQL keeps one plan for a statement whatever its parameters.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from queuety_async.core.model.selection import Selection
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.store.interface import Fetch
from queuety_async.store.queries.loader import pages
from queuety_async.store.queries.walks import (
    GROUPED_BY,
    GROUPS,
    KEY_BLOCKS,
    KEYS,
    NO_ID,
    TIME_BLOCKS,
    Parameters,
    Walk,
    at,
    conditions,
    key_range,
    time_range,
)
from queuety_async.store.schema import BLOCK

_SAMPLE = 2000
"""Index entries read to judge how many runs a filter has."""
_STATUSES = [each.value for each in WorkflowStatus]
_RANGES_A_QUERY = 4 * len(_STATUSES)
"""So that all the statuses of one name and queue are read at one moment."""
_MOST_GROUPS = 5000
_LAST_ID = "SELECT max(id) FROM queuety_runs"


class Failures(NamedTuple):
    name: str
    step: str
    error_type: str
    runs: int
    first: float
    last: float
    newest: int


class Search:
    """The runs of a selection that existed when it was begun."""

    def __init__(self, fetch: Fetch, where: Selection) -> None:
        self._fetch, self._where = fetch, where
        self._low, self._high = 0, NO_ID
        self._key_blocks: list[int] = []
        self._time_blocks: list[int] = []
        self._groups: Sequence[Sequence[str]] | None = None
        self._sizes: dict[object, float] = {}

    @classmethod
    async def begin(cls, fetch: Fetch, where: Selection, below: int = NO_ID) -> Search:
        search = cls(fetch, where)
        search._high = min(below, ((await fetch(_LAST_ID))[0][0] or 0) + 1)
        if where.since is not None or where.until is not None:
            search._time_blocks = search._narrow(await fetch(TIME_BLOCKS, *time_range(where)))
        if where.key_prefix is not None:
            search._key_blocks = search._narrow(await fetch(KEY_BLOCKS, *key_range(where.key_prefix)))
        if where.name is not None or where.queue is not None:
            groups = await fetch(GROUPS, where.name or "", _MOST_GROUPS)
            search._groups = groups if len(groups) < _MOST_GROUPS else None
        return search

    def _narrow(self, rows: Sequence[Sequence[int]]) -> list[int]:
        blocks = sorted(n for (n,) in rows if self._low < (n + 1) * BLOCK and n * BLOCK < self._high)
        self._low = max(self._low, blocks[0] * BLOCK - 1) if blocks else 0
        self._high = min(self._high, (blocks[-1] + 1) * BLOCK) if blocks else 0
        return blocks

    def _walks(self, where: Selection) -> list[Walk]:
        def walk(table: str, columns: tuple[str, ...], ranges: Sequence[Sequence[Any]], **done: Any) -> Walk:
            run = "id" if table == "queuety_runs" else "run"
            return Walk(table, run, columns, ranges, dataclasses.replace(where, **done))

        found = []
        if self._groups is not None:
            # Every status that is wanted, and not only those that were seen, since runs keep moving between them.
            pairs = dict.fromkeys((name, queue) for name, _, queue in self._groups)
            ranges = [
                (name, status, queue)
                for name, queue in pairs
                if where.name in (None, name) and where.queue in (None, queue)
                for status in (_STATUSES if where.statuses is None else where.statuses)
            ]
            found.append(walk("queuety_runs", GROUPED_BY, ranges, name=None, statuses=None, queue=None))
        elif where.statuses is not None:
            found.append(walk("queuety_runs", ("status",), [(each,) for each in where.statuses], statuses=None))
        if where.parent is not None:
            found.append(walk("queuety_runs", ("parent",), [(where.parent,)], parent=None))
        if where.error_type is not None:
            types = [(where.error_type,)] if where.statuses is None or "failed" in where.statuses else []
            found.append(walk("queuety_failures", ("error_type",), types, error_type=None, statuses=None))
        for name, value in where.tags.items():
            others = {other: each for other, each in where.tags.items() if other != name}
            found.append(walk("queuety_tags", ("value", "name"), [(value, name)], tags=others))
        if where.key_prefix is not None:
            keys = [(n, *key_range(where.key_prefix)) for n in self._key_blocks]
            found.append(walk(KEYS, (), keys, key_prefix=None)._replace(within="dispatch_key"))
        if where.since is not None or where.until is not None:
            times = [
                (n, *time_range(where)) for n in self._time_blocks if self._low // BLOCK <= n <= self._high // BLOCK
            ]
            found.append(walk("queuety_runs", (), times, since=None, until=None)._replace(within="created_at"))
        return found or [walk("queuety_runs", (), [()])]

    async def _read(
        self,
        walk: Walk,
        ranges: Sequence[Sequence[Any]],
        outer: str,
        limit: int,
        after: int | None = None,
    ) -> Sequence[Sequence[Any]]:
        """Runs `outer` on the newest `limit` runs of each range, or on the oldest `after` an id."""
        bind, run = Parameters(), f"d.{walk.run}"
        low, order = (self._low, "DESC") if after is None else (after, "ASC")
        tail = f"{run} > {bind(low)} AND {run} < {bind(self._high)} AND {conditions(walk.rest, run, bind)}"
        most = bind(limit)
        parts = [outer.format(f"{walk.sql(each, bind, tail, order)} LIMIT {most}") for each in ranges]
        return await self._fetch(" UNION ALL ".join(parts), *bind)

    async def _size(self, walk: Walk) -> float:
        """About how many index entries it has, going by its newest, or by a few of its blocks."""
        known = (walk.table, walk.columns, *map(tuple, walk.ranges))
        if known not in self._sizes:
            by_block, bare = bool(walk.within), walk._replace(rest=Selection())
            sample = walk.ranges[:: len(walk.ranges) // 3 + 1] if by_block else walk.ranges
            limit = BLOCK if by_block else _SAMPLE // (len(sample) or 1) + 10
            low, high, size = self._low, self._high, 0.0
            for ranges in pages(sample, _RANGES_A_QUERY):
                for count, oldest in await self._read(bare, ranges, "SELECT count(*), min(id) FROM ({}) p", limit):
                    size += count if by_block or count < limit else count * (high - low) / (high - oldest)
            self._sizes[known] = size * len(walk.ranges) / (len(sample) or 1)
        return self._sizes[known]

    async def _shortest(self, walks: list[Walk]) -> Walk:
        if len(walks) == 1:
            return walks[0]
        sizes = [await self._size(walk) for walk in walks]
        return walks[sizes.index(min(sizes))]

    async def _page(self, walk: Walk, limit: int, after: int | None = None) -> list[int]:
        found, ranges = set[int](), walk.ranges
        if by_block := bool(walk.within):
            ranges = ranges[::-1] if after is None else [each for each in ranges if each[0] >= after // BLOCK]
        start, width = 0, 1 if by_block else _RANGES_A_QUERY
        while start < len(ranges) and not (by_block and len(found) >= limit):
            some = ranges[start : start + width]
            found.update(row[0] for row in await self._read(walk, some, "SELECT id FROM ({}) p", limit, after))
            start, width = start + width, min(2 * width, _RANGES_A_QUERY)
        return sorted(found, reverse=after is None)[:limit]

    async def newest(self, limit: int) -> list[int]:
        return await self._page(await self._shortest(self._walks(self._where)), limit)

    async def oldest_first(self, size: int) -> AsyncIterator[list[int]]:
        """All of them, in pages, each of which is read when it is asked for."""
        walk, after = await self._shortest(self._walks(self._where)), self._low
        while ids := await self._page(walk, size, after):
            yield ids
            after = ids[-1]

    async def _count(self, where: Selection, cap: int) -> int:
        walk, count = await self._shortest(self._walks(where)), 0
        for ranges in pages(walk.ranges, 4):
            rows = await self._read(walk, ranges, "SELECT count(*) FROM ({}) p", cap - count)
            if (count := count + sum(row[0] for row in rows)) >= cap:
                return cap
        return count

    async def count(self) -> int:
        return await self._count(self._where, NO_ID)

    async def _by_kind(self, walk: Walk, also: str, figures: str) -> list[Sequence[Any]]:
        """For each range, figures for each `kind`, which `also` selects."""
        walk, outer = walk._replace(also=also), f"SELECT kind, {figures} FROM ({{}}) p GROUP BY kind"
        some = pages(walk.ranges, _RANGES_A_QUERY)
        return [row for ranges in some for row in await self._read(walk, ranges, outer, NO_ID)]

    async def count_by_status(self, statuses: Sequence[str], cap: int) -> Counter[str]:
        where, counts = self._where, Counter[str]()
        if where.error_type is not None:
            return Counter(failed=await self._count(where, cap))
        walk = await self._shortest(self._walks(where))
        if "status" not in walk.columns and await self._size(walk) <= 2 * cap:  # One pass is then the least work.
            status = f", (SELECT r.status FROM queuety_runs r WHERE {at('r.id', f'd.{walk.run}')}) AS kind"
            for each, runs in await self._by_kind(walk, status, "count(*)"):
                counts[each] = min(cap, counts[each] + runs)
        else:
            for each in where.statuses or statuses:
                counts[each] = await self._count(dataclasses.replace(where, statuses=(each,)), cap)
        return counts

    async def failures(self) -> list[Failures]:
        where = self._where
        if where.statuses is not None and "failed" not in where.statuses:
            return []
        every = Walk("queuety_failures", "run", (), [()], where)
        walks = self._walks(dataclasses.replace(where, statuses=("failed",)))
        walk = await self._shortest([every if each.columns == ("status",) else each for each in walks])
        kind, time = "name || '\x1f' || step || '\x1f' || error_type", "failed_at"
        if walk.table != "queuety_failures":
            kind, time = (
                f"(SELECT {each} FROM queuety_failures f WHERE {at('f.run', 'd.' + walk.run)})" for each in (kind, time)
            )
        # Only a failed run has a row there.
        walk = walk._replace(rest=dataclasses.replace(walk.rest, statuses=None))
        rows = await self._by_kind(walk, f", {kind} AS kind, {time} AS time", "count(*), min(time), max(time), max(id)")
        groups: dict[str, Failures] = {}
        for key, runs, first, last, newest in rows:
            if old := groups.get(key):
                runs, first = runs + old.runs, min(first, old.first)
                last, newest = max(last, old.last), max(newest, old.newest)
            if key:
                name, step, error_type = key.split("\x1f", 2)
                groups[key] = Failures(name, step, error_type, runs, first, last, newest)
        return [*groups.values()]
