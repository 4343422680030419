"""One batch as one SQLite transaction.

Each table gets one statement with many rows: `executemany` takes the GIL back for every row, and crawls
beside a busy event loop.
"""

from __future__ import annotations

import functools
import sqlite3
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from queuety_async.core.journal import Changes
from queuety_async.core.model.codec import RunRow
from queuety_async.store import queries, schema
from queuety_async.store.interface import Conflict
from queuety_async.store.sqlite.connection import query, transaction

TOUCH = "INSERT OR REPLACE INTO queuety_meta SELECT * FROM queuety_meta WHERE name = 'last_id'"
"""A write that changes nothing, for a checkpoint to follow."""

_ROWS = 128


def _update(width: int) -> str:
    columns = ", ".join(f"{name} = v.column{n}" for n, name in enumerate(RunRow._fields[1:width], 2))
    return f"UPDATE queuety_runs SET {columns} FROM ({{}}) v WHERE id = v.column1 AND version = v.column2 - 1"


UPDATE_HEADERS, UPDATE_RUNS = _update(5), _update(9)
# Without the casts SQLite searches by lane alone, and reads all of it.
REMOVE_LANES = """
    DELETE FROM queuety_lanes WHERE (lane, rank, run) IN (
        SELECT CAST(column1 AS TEXT), CAST(column2 AS INTEGER), CAST(column3 AS INTEGER) FROM ({}))"""
_MOVED_RECORDS = f"""
    SELECT 1 FROM ({{}}) v LEFT JOIN queuety_records r ON r.name = v.column1 WHERE coalesce(r.stamp, 0) <> v.column2
    UNION ALL {schema.OUTDATED}"""
# The body too, which mends a damaged one.
_PUT_DEFINITIONS = "INSERT OR REPLACE INTO queuety_definitions {}"
_ADD_USAGE = f"""
    INSERT INTO queuety_usage AS u ({schema.USAGE_COLUMNS}) {{}}
    {schema.ADDING_USAGE}"""


@functools.lru_cache(maxsize=1024)
def _statement(template: str, width: int, count: int) -> str:
    return template.format("VALUES " + ",".join([f"({','.join('?' * width)})"] * count))


def _execute(cursor: sqlite3.Cursor, template: str, rows: Sequence[Sequence[Any]]) -> int:
    """Returns the number of rows changed, or selected."""
    count = 0
    for start in range(0, len(rows), _ROWS):
        page = rows[start : start + _ROWS]
        cursor.execute(_statement(template, len(page[0]), len(page)), [*chain.from_iterable(page)])
        count += cursor.rowcount if cursor.rowcount >= 0 else len(cursor.fetchall())
    return count


def verify(cursor: sqlite3.Cursor, changes: Changes) -> None:
    """Check the format, what the batch read, and the records and runs it will replace or delete."""
    if _execute(cursor, _MOVED_RECORDS, [*changes.record_checks.items()] or [("", 0)]):
        raise Conflict
    if (changes.checks or changes.deletes) and query(cursor, queries.MOVED_RUNS, changes.checks | changes.deletes):
        raise Conflict


def last_id(cursor: sqlite3.Cursor) -> int:
    return int(cursor.execute("SELECT value FROM queuety_meta WHERE name = 'last_id'").fetchall()[0][0])


def apply(cursor: sqlite3.Cursor, changes: Changes, *, counted: bool) -> None:
    """Inside a transaction. Ids that were `counted` on from the last, and not reserved, may have been taken since."""
    verify(cursor, changes)
    for template, rows in ((UPDATE_HEADERS, changes.updates), (UPDATE_RUNS, changes.moves)):
        if rows and _execute(cursor, template, rows) != len(rows):
            raise Conflict
    if changes.inserts:
        ids = [row[0] for row in changes.inserts]
        below = min(ids) if counted else max(ids)
        cursor.execute("UPDATE queuety_meta SET value = ? WHERE name = 'last_id' AND value < ?", (max(ids), below))
        if counted and not cursor.rowcount:
            raise Conflict
    definitions = [(key, time.time(), each.stored) for key, each in changes.definitions.items()]
    statements: tuple[tuple[str, Sequence[Sequence[Any]]], ...] = (
        ("INSERT INTO queuety_runs {}", changes.inserts),
        ("INSERT INTO queuety_journal {}", changes.journal),
        (REMOVE_LANES, changes.lanes_removed),
        ("INSERT INTO queuety_lanes {}", changes.lanes_added),
        ("INSERT INTO queuety_workflow_dispatch_keys {}", changes.keys),
        ("INSERT OR REPLACE INTO queuety_records {}", changes.record_puts),
        ("INSERT OR REPLACE INTO queuety_artifacts {}", changes.artifacts),
        ("INSERT OR REPLACE INTO queuety_tags {}", changes.tags),
        ("INSERT OR REPLACE INTO queuety_failures {}", changes.failures),
        (_PUT_DEFINITIONS, definitions),
        (_ADD_USAGE, changes.usage),
    )
    for template, values in statements:
        if values:
            _execute(cursor, template, values)
    if changes.failures_over:
        query(cursor, "DELETE FROM queuety_failures WHERE run IN_INTS($1)", changes.failures_over)
    if changes.record_deletes:
        query(cursor, "DELETE FROM queuety_records WHERE name IN_TEXTS($1)", changes.record_deletes)
    if changes.deletes:
        query(cursor, "DELETE FROM queuety_runs WHERE id IN_INTS($1)", [*changes.deletes])
        for table in schema.OWNED_BY_RUN:
            query(cursor, f"DELETE FROM {table} WHERE run IN_INTS($1)", [*changes.deletes])
    if changes.definitions_unused_since is not None:
        query(cursor, queries.DROP_DEFINITIONS, changes.definitions_unused_since)


def commit(
    cursor: sqlite3.Cursor, changes: Changes, *, counted: bool = True, reserving: Callable[[], bool] = bool
) -> None:
    """Once anyone is `reserving` ids, those that were counted are no good."""
    try:
        with transaction(cursor):
            if counted and changes.inserts and reserving():
                raise Conflict
            apply(cursor, changes, counted=counted)
    except sqlite3.IntegrityError:
        raise Conflict from None
