"""Finding the runs of a `Selection`.

Each filter has an index that gives its runs in order of id. A search samples those that apply, walks the one with the
fewest runs, and checks the other filters by primary key. It chooses for itself because SQLite keeps no statistics
here, and PostgreSQL keeps one plan for a statement whatever its parameters.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from queuety_async.core.model.selection import Selection
from queuety_async.store.interface import Fetch
from queuety_async.store.queries.loader import pages
from queuety_async.store.schema import BLOCK

_KEYS = "queuety_workflow_dispatch_keys"
_SAMPLE = 2000
"""Index entries read to judge how many runs a filter has."""
_RANGES_A_QUERY = 32
_GROUPED_BY = ("name", "status", "queue")
_MOST_GROUPS = 5000
_NO_ID = 2**63 - 1


def at(column: str, run: str) -> str:
    """A range and an order, where an equality would do, keep PostgreSQL on this column's index."""
    return f"{column} BETWEEN {run} AND {run} ORDER BY {column}"


_GROUPS = f"""
    WITH RECURSIVE found(id) AS (
        SELECT (SELECT id FROM queuety_runs WHERE name >= $1 ORDER BY name, status, queue LIMIT 1)
        UNION ALL
        SELECT (
            SELECT (
                SELECT n.id FROM queuety_runs n
                WHERE (n.name, n.status, n.queue) >= (r.name, r.status || '', r.queue || ' ')
                ORDER BY n.name, n.status, n.queue LIMIT 1
            ) FROM queuety_runs r WHERE ($1 = '' OR r.name = $1) AND {at("r.id", "found.id")}
        ) FROM found WHERE found.id IS NOT NULL
    )
    SELECT {", ".join(f"(SELECT {each} FROM queuety_runs r WHERE {at('r.id', 'f.id')})" for each in _GROUPED_BY)}
    FROM found f WHERE f.id IS NOT NULL LIMIT $2"""
"""Each combination of name, status and queue, in one seek each. Of all names if `$1` is empty.

With `>`, SQLite would step over every equal entry. No name has a character below the space.
"""


def _blocks(table: str, run: str, column: str) -> str:
    """The blocks of ids that have a row with `$1 <= column < $2`."""
    return f"""
        WITH RECURSIVE blocks(n) AS (
            SELECT (SELECT min({run}) FROM {table}) / {BLOCK}
            UNION ALL
            SELECT (SELECT min({run}) FROM {table} WHERE {run} >= (n + 1) * {BLOCK}) / {BLOCK}
            FROM blocks WHERE n IS NOT NULL
        )
        SELECT n FROM blocks WHERE n IS NOT NULL AND (
            SELECT 1 FROM {table} WHERE {run} / {BLOCK} IN (n, n) AND {run} > 0 AND {column} >= $1 AND {column} < $2
            ORDER BY {run} / {BLOCK}, {column} LIMIT 1
        ) IS NOT NULL"""


_TIME_BLOCKS = _blocks("queuety_runs", "id", "created_at")
_KEY_BLOCKS = _blocks(_KEYS, "run", "dispatch_key")
_LAST_ID = "SELECT max(id) FROM queuety_runs"


class Parameters(list[Any]):
    def __call__(self, value: object) -> str:
        self.append(value)
        return f"${len(self)}"


def _key_range(prefix: str) -> tuple[str, str]:
    """Texts with a prefix are a range, in which no character means anything special."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return prefix, chr(sys.maxunicode) * 4096
    following = ord(stem[-1]) + 1
    return prefix, stem[:-1] + chr(0xE000 if following == 0xD800 else following)


def _time_range(where: Selection) -> tuple[float, float]:
    return -1e18 if where.since is None else where.since, 1e18 if where.until is None else where.until


def conditions(where: Selection, run: str, bind: Parameters) -> str:
    """SQL for whether the run with this id is selected. It is written so that only the id can choose an index."""
    own = [
        f"r.{column} = {bind(value)}"
        for column, value in (("name", where.name), ("queue", where.queue), ("parent", where.parent))
        if value is not None
    ]
    if where.statuses is not None:
        own.append(f"r.status IN ({', '.join(map(bind, where.statuses))})" if where.statuses else "false")
    if where.since is not None or where.until is not None:
        own.append("r.created_at >= {} AND r.created_at < {}".format(*map(bind, _time_range(where))))
    checks = [f"SELECT {' AND '.join(own)} FROM queuety_runs r WHERE {at('r.id', run)}"] if own else []
    if where.error_type is not None:
        same = f"f.error_type = {bind(where.error_type)}"
        checks.append(f"SELECT {same} FROM queuety_failures f WHERE {at('f.run', run)}")
    for name, value in where.tags.items():
        same, named = f"t.value = {bind(value)}", f"t.name = {bind(name)}"
        checks.append(f"SELECT {same} FROM queuety_tags t WHERE {named} AND {at('t.run', run)}")
    if where.key_prefix is not None:
        within = "k.dispatch_key || '' >= {} AND k.dispatch_key || '' < {}".format(
            *map(bind, _key_range(where.key_prefix))
        )
        checks.append(f"SELECT true FROM {_KEYS} k WHERE {within} AND {at('k.run', run)} LIMIT 1")
    return " AND ".join(f"({check})" for check in checks) or "true"


class _Walk(NamedTuple):
    """The ranges of one index that hold the runs of some of the filters."""

    table: str
    run: str
    columns: tuple[str, ...]
    ranges: Sequence[Sequence[Any]]
    """For each range, the values of the columns."""
    rest: Selection
    """What remains to be checked."""
    also: str = ""
    """More to select after the id."""
    within: str = ""
    """If it is set, a range is a block and two bounds on this column, and is not in order of id."""

    def sql(self, values: Sequence[Any], bind: Parameters, tail: str, order: str) -> str:
        if column := self.within:
            number, low, high = map(bind, values)
            block = f"{self.run} / {BLOCK}"
            return f"""SELECT DISTINCT {self.run} AS id{self.also} FROM (
                SELECT {self.run} FROM {self.table}
                WHERE {block} IN ({number}, {number}) AND {self.run} > 0 AND {column} >= {low} AND {column} < {high}
                ORDER BY {block}, {column} LIMIT {_NO_ID}
            ) d WHERE {tail}"""
        # `IN` with its column in the order, where an equality would do, keeps PostgreSQL off the primary key.
        equal = [
            (f"{column} = {{0}}" if n else f"{column} IN ({{0}}, {{0}})").format(bind(value))
            for n, (column, value) in enumerate(zip(self.columns, values, strict=True))
        ]
        ordered = ", ".join(f"{column} {order}" for column in (*self.columns[:1], self.run))
        chosen = " AND ".join([*equal, tail])
        return f"SELECT {self.run} AS id{self.also} FROM {self.table} d WHERE {chosen} ORDER BY {ordered}"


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
        self._low, self._high = 0, _NO_ID
        self._key_blocks: list[int] = []
        self._time_blocks: list[int] = []
        self._groups: Sequence[Sequence[str]] | None = None
        self._sizes: dict[object, float] = {}

    @classmethod
    async def begin(cls, fetch: Fetch, where: Selection, below: int = _NO_ID) -> Search:
        search = cls(fetch, where)
        search._high = min(below, ((await fetch(_LAST_ID))[0][0] or 0) + 1)
        if where.since is not None or where.until is not None:
            search._time_blocks = search._narrow(await fetch(_TIME_BLOCKS, *_time_range(where)))
        if where.key_prefix is not None:
            search._key_blocks = search._narrow(await fetch(_KEY_BLOCKS, *_key_range(where.key_prefix)))
        if where.name is not None or where.queue is not None:
            groups = await fetch(_GROUPS, where.name or "", _MOST_GROUPS)
            search._groups = groups if len(groups) < _MOST_GROUPS else None
        return search

    def _narrow(self, rows: Sequence[Sequence[int]]) -> list[int]:
        blocks = sorted(n for (n,) in rows if self._low < (n + 1) * BLOCK and n * BLOCK < self._high)
        self._low = max(self._low, blocks[0] * BLOCK - 1) if blocks else 0
        self._high = min(self._high, (blocks[-1] + 1) * BLOCK) if blocks else 0
        return blocks

    def _walks(self, where: Selection) -> list[_Walk]:
        def walk(table: str, columns: tuple[str, ...], ranges: Sequence[Sequence[Any]], **done: Any) -> _Walk:
            run = "id" if table == "queuety_runs" else "run"
            return _Walk(table, run, columns, ranges, dataclasses.replace(where, **done))

        found = []
        if self._groups is not None:
            ranges = [
                (name, status, queue)
                for name, status, queue in self._groups
                if where.name in (None, name) and where.queue in (None, queue)
                if where.statuses is None or status in where.statuses
            ]
            found.append(walk("queuety_runs", _GROUPED_BY, ranges, name=None, statuses=None, queue=None))
        elif where.statuses is not None:
            found.append(walk("queuety_runs", ("status",), [(each,) for each in where.statuses], statuses=None))
        if where.parent is not None:
            found.append(walk("queuety_runs", ("parent",), [(where.parent,)], parent=None))
        if where.error_type is not None:
            found.append(walk("queuety_failures", ("error_type",), [(where.error_type,)], error_type=None))
        for name, value in where.tags.items():
            others = {other: each for other, each in where.tags.items() if other != name}
            found.append(walk("queuety_tags", ("value", "name"), [(value, name)], tags=others))
        if where.key_prefix is not None:
            keys = [(n, *_key_range(where.key_prefix)) for n in self._key_blocks]
            found.append(walk(_KEYS, (), keys, key_prefix=None)._replace(within="dispatch_key"))
        if where.since is not None or where.until is not None:
            times = [
                (n, *_time_range(where)) for n in self._time_blocks if self._low // BLOCK <= n <= self._high // BLOCK
            ]
            found.append(walk("queuety_runs", (), times, since=None, until=None)._replace(within="created_at"))
        return found or [walk("queuety_runs", (), [()])]

    async def _read(
        self,
        walk: _Walk,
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

    async def _size(self, walk: _Walk) -> float:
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

    async def _shortest(self, where: Selection) -> _Walk:
        walks = self._walks(where)
        if len(walks) == 1:
            return walks[0]
        sizes = [await self._size(walk) for walk in walks]
        return walks[sizes.index(min(sizes))]

    async def _page(self, walk: _Walk, limit: int, after: int | None = None) -> list[int]:
        found, ranges = set[int](), walk.ranges
        if by_block := bool(walk.within):
            ranges = ranges[::-1] if after is None else [each for each in ranges if each[0] >= after // BLOCK]
        start, width = 0, 1 if by_block else _RANGES_A_QUERY
        while start < len(ranges) and not (by_block and len(found) >= limit):
            some, most = ranges[start : start + width], _NO_ID if by_block else limit
            found.update(row[0] for row in await self._read(walk, some, "SELECT id FROM ({}) p", most, after))
            start, width = start + width, min(2 * width, _RANGES_A_QUERY)
        return sorted(found, reverse=after is None)[:limit]

    async def newest(self, limit: int) -> list[int]:
        return await self._page(await self._shortest(self._where), limit)

    async def oldest_first(self, size: int) -> AsyncIterator[list[int]]:
        """All of them, in pages, each of which is read when it is asked for."""
        walk, after = await self._shortest(self._where), self._low
        while ids := await self._page(walk, size, after):
            yield ids
            after = ids[-1]

    async def _count(self, where: Selection, cap: int) -> int:
        walk, count = await self._shortest(where), 0
        for ranges in pages(walk.ranges, 4):
            rows = await self._read(walk, ranges, "SELECT count(*) FROM ({}) p", cap - count)
            if (count := count + sum(row[0] for row in rows)) >= cap:
                return cap
        return count

    async def count(self) -> int:
        return await self._count(self._where, _NO_ID)

    async def count_by_status(self, statuses: Sequence[str], cap: int) -> Counter[str]:
        chosen = [each for each in statuses if self._where.statuses is None or each in self._where.statuses]
        if self._where.error_type is not None:
            return Counter(
                failed=await self._count(dataclasses.replace(self._where, statuses=None), cap)
                if "failed" in chosen
                else 0
            )
        walk = await self._shortest(self._where)
        if "status" not in walk.columns and await self._size(walk) <= 2 * cap:  # One pass is then the least work.
            status = f"(SELECT r.status FROM queuety_runs r WHERE {at('r.id', f'd.{walk.run}')})"
            walk, counts = walk._replace(also=f", {status} AS kind"), Counter[str]()
            for ranges in pages(walk.ranges, _RANGES_A_QUERY):
                for each, runs in await self._read(
                    walk, ranges, "SELECT kind, count(*) FROM ({}) p GROUP BY kind", _NO_ID
                ):
                    counts[each] = min(cap, counts[each] + runs)
            return counts
        return Counter(
            {each: await self._count(dataclasses.replace(self._where, statuses=(each,)), cap) for each in chosen}
        )

    async def failures(self) -> list[Failures]:
        where = self._where
        if where.statuses is not None and "failed" not in where.statuses:
            return []
        walk = await self._shortest(dataclasses.replace(where, statuses=("failed",)))
        if walk.columns == ("status",):
            walk = walk._replace(table="queuety_failures", run="run", columns=(), ranges=[()])
        kind, time = "name || '\x1f' || step || '\x1f' || error_type", "failed_at"
        if walk.table != "queuety_failures":
            kind, time = (
                f"(SELECT {each} FROM queuety_failures f WHERE {at('f.run', 'd.' + walk.run)})" for each in (kind, time)
            )
        # Only a failed run has a row there.
        walk = walk._replace(
            rest=dataclasses.replace(walk.rest, statuses=None), also=f", {kind} AS kind, {time} AS time"
        )
        outer = "SELECT kind, count(*), min(time), max(time), max(id) FROM ({}) p GROUP BY kind"
        groups: dict[str, Failures] = {}
        for ranges in pages(walk.ranges, _RANGES_A_QUERY):
            for key, runs, first, last, newest in await self._read(walk, ranges, outer, _NO_ID):
                if old := groups.get(key):
                    runs, first = runs + old.runs, min(first, old.first)
                    last, newest = max(last, old.last), max(newest, old.newest)
                if key:
                    name, step, error_type = key.split("\x1f", 2)
                    groups[key] = Failures(name, step, error_type, runs, first, last, newest)
        return [*groups.values()]
