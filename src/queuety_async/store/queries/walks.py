"""The SQL of a search: walking one index, and checking the other filters. `selecting` chooses which."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from queuety_async.core.model.selection import Selection
from queuety_async.store.schema import BLOCK

KEYS = "queuety_workflow_dispatch_keys"
GROUPED_BY = ("name", "status", "queue")
NO_ID = 2**63 - 1


def at(column: str, run: str) -> str:
    """A range and an order, where an equality would do, keep PostgreSQL on this column's index."""
    return f"{column} BETWEEN {run} AND {run} ORDER BY {column}"


GROUPS = f"""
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
    SELECT {", ".join(f"(SELECT {each} FROM queuety_runs r WHERE {at('r.id', 'f.id')})" for each in GROUPED_BY)}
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


TIME_BLOCKS = _blocks("queuety_runs", "id", "created_at")
KEY_BLOCKS = _blocks(KEYS, "run", "dispatch_key")


class Parameters(list[Any]):
    def __call__(self, value: object) -> str:
        self.append(value)
        return f"${len(self)}"


def key_range(prefix: str) -> tuple[str, str]:
    """Texts with a prefix are a range, in which no character means anything special."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return prefix, chr(sys.maxunicode) * 4096
    following = ord(stem[-1]) + 1
    return prefix, stem[:-1] + chr(0xE000 if following == 0xD800 else following)


def time_range(where: Selection) -> tuple[float, float]:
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
        own.append("r.created_at >= {} AND r.created_at < {}".format(*map(bind, time_range(where))))
    checks = [f"SELECT {' AND '.join(own)} FROM queuety_runs r WHERE {at('r.id', run)}"] if own else []
    if where.error_type is not None:
        same = f"f.error_type = {bind(where.error_type)}"
        checks.append(f"SELECT {same} FROM queuety_failures f WHERE {at('f.run', run)}")
    for name, value in where.tags.items():
        same, named = f"t.value = {bind(value)}", f"t.name = {bind(name)}"
        checks.append(f"SELECT {same} FROM queuety_tags t WHERE {named} AND {at('t.run', run)}")
    if where.key_prefix is not None:
        within = "k.dispatch_key || '' >= {} AND k.dispatch_key || '' < {}".format(
            *map(bind, key_range(where.key_prefix))
        )
        checks.append(f"SELECT true FROM {KEYS} k WHERE {within} AND {at('k.run', run)} LIMIT 1")
    return " AND ".join(f"({check})" for check in checks) or "true"


class Walk(NamedTuple):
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
            # The limits keep the planner from merging these, so it sorts the ids before it checks the other filters.
            return f"""SELECT {self.run} AS id{self.also} FROM (
                SELECT DISTINCT {self.run} FROM (
                    SELECT {self.run} FROM {self.table}
                    WHERE {block} IN ({number}, {number}) AND {self.run} > 0 AND {column} >= {low} AND {column} < {high}
                    ORDER BY {block}, {column} LIMIT {NO_ID}
                ) b ORDER BY {self.run} {order} LIMIT {NO_ID}
            ) d WHERE {tail} ORDER BY {self.run} {order}"""
        # `IN` with its column in the order, where an equality would do, keeps PostgreSQL off the primary key.
        equal = [
            (f"{column} = {{0}}" if n else f"{column} IN ({{0}}, {{0}})").format(bind(value))
            for n, (column, value) in enumerate(zip(self.columns, values, strict=True))
        ]
        ordered = ", ".join(f"{column} {order}" for column in (*self.columns[:1], self.run))
        chosen = " AND ".join([*equal, tail])
        return f"SELECT {self.run} AS id{self.also} FROM {self.table} d WHERE {chosen} ORDER BY {ordered}"
