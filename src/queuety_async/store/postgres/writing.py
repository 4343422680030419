"""One batch as one statement: a call of a function in the database that locks, checks and writes.

A function, because each check must see what was committed while it waited for the locks, which the parts of
a single query do not. Its plans and settings also last behind a pooler.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, Final, NamedTuple

from queuety_async.core.journal import Changes
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.records import POLICY
from queuety_async.store import queries, schema
from queuety_async.store.interface import PATIENCE
from queuety_async.store.postgres import dialect
from queuety_async.store.postgres.connection import PLANNER

_LOCK_TIMEOUT = "lock_timeout = 500"
"""Milliseconds. Waiting longer is a conflict, and the writer decides again."""
_LARGEST_MESSAGE = 1_000_000_000
_SECONDS_PER_ROW = 200e-6
_SECONDS_PER_BYTE = 1e-7
_ARRAYS = {"i": "int8[]", "f": "float8[]", "t": "text[]"}
_RUN_TYPES = "iiifttttftitf"


class _Part(NamedTuple):
    """One kind of row in a batch. It is passed as one array for each column: `<name>_1`, `<name>_2` and so on."""

    name: str
    types: str
    sql: str
    """`{rows}` is a table `v` with the columns `c1`, `c2` and so on."""

    def declaration(self) -> str:
        return ", ".join(f"{self.name}_{n} {_ARRAYS[kind]} = NULL" for n, kind in enumerate(self.types, 1))

    def code(self) -> str:
        columns = range(1, len(self.types) + 1)
        arrays, names = (", ".join(f"{prefix}{n}" for n in columns) for prefix in (f"{self.name}_", "c"))
        return f"IF {self.name}_1 IS NOT NULL THEN {self.sql.format(rows=f'unnest({arrays}) v({names})')}; END IF;"


def _insert(name: str, types: str, table: str, otherwise: str = "") -> _Part:
    return _Part(name, types, f"INSERT INTO {table} SELECT * FROM {{rows}} ORDER BY c1 {otherwise}")


def _replacing(key: str, *columns: str) -> str:
    return f"ON CONFLICT ({key}) DO UPDATE SET " + ", ".join(f"{column} = excluded.{column}" for column in columns)


def _update(name: str, width: int) -> _Part:
    """Written as an insert that always conflicts: planned on a small table, a join would read all of it."""
    unused = ", ".join("''" if kind == "t" else "0" for kind in _RUN_TYPES[width:])
    replacing = _replacing("id", *RunRow._fields[1:width])
    return _Part(name, _RUN_TYPES[:width], f"INSERT INTO queuety_runs SELECT *, {unused} FROM {{rows}} {replacing}")


# A record that does not exist is locked by inserting it and deleting it again: whoever would create it waits.
# The policy, which every batch reads, is locked only by those who write it. That is safe for one record, if it
# is checked last: a batch that still sees the old policy holds all its other locks, and so comes first.
_LOCK_RECORDS = """
    INSERT INTO queuety_records SELECT c1, 0, '' FROM unnest({0}) c1 ORDER BY c1 COLLATE "C"
        ON CONFLICT (name) DO UPDATE SET stamp = 0 WHERE false;
    IF FOUND THEN DELETE FROM queuety_records WHERE name = ANY({0}) AND stamp = 0; END IF"""

_CHECKS = (
    _Part("lock_records", "t", _LOCK_RECORDS.format("lock_records_1")),
    _Part(
        "check_runs",
        "ii",
        """IF cardinality(check_runs_1) <> (
            SELECT count(*) FROM {rows}, LATERAL (SELECT version FROM queuety_runs WHERE id = c1 FOR UPDATE) r
            WHERE r.version = c2
        ) THEN RETURN false; END IF""",
    ),
    # A crash of the server takes back the ids that it gave out and that no commit had used.
    _Part("last_id", "i", "IF last_id_1[1] > (SELECT last_value FROM queuety_ids) THEN RETURN false; END IF"),
    _Part(
        "check_records",
        "ti",
        """PERFORM FROM {rows} WHERE c2 <> coalesce((SELECT stamp FROM queuety_records WHERE name = c1), 0);
        IF FOUND THEN RETURN false; END IF""",
    ),
)
_WRITES = (
    _insert("keys", "ti", "queuety_workflow_dispatch_keys"),
    _insert("definitions", "tft", "queuety_definitions", _replacing("hash", "used_at", "body")),
    _update("updates", 5),
    _update("moves", 9),
    _insert("inserts", _RUN_TYPES, "queuety_runs"),
    _Part("journal", "iit", "INSERT INTO queuety_journal SELECT * FROM {rows}"),
    _Part(
        "lanes_removed",
        "tii",
        """DELETE FROM queuety_lanes WHERE ctid = ANY(ARRAY(
            SELECT (SELECT ctid FROM queuety_lanes WHERE (lane, rank, run) = (c1, c2, c3)) FROM {rows}))""",
    ),
    _Part("lanes_added", "tii", "INSERT INTO queuety_lanes SELECT * FROM {rows}"),
    _insert("record_puts", "titff", "queuety_records", _replacing("name", "stamp", "value", "due", "closed_until")),
    _insert("tags", "itt", "queuety_tags", _replacing("run, name", "value")),
    _insert("failures", "itttft", "queuety_failures", _replacing("run", "error_type", "step", "failed_at", "queue")),
    _Part("failures_over", "i", "DELETE FROM queuety_failures WHERE run = ANY(failures_over_1)"),
    _Part("record_deletes", "t", "DELETE FROM queuety_records WHERE name = ANY(record_deletes_1)"),
    _Part(
        "artifacts",
        "ittttfii",
        "INSERT INTO queuety_artifacts SELECT c1, c2, c3, c4, c5, c6, substr(contents, c7::int, c8::int) FROM {rows} "
        + _replacing("run, key", "kind", "format", "metadata", "created_at", "content"),
    ),
    _Part(
        "deletes",
        "i",
        "DELETE FROM queuety_runs WHERE id = ANY(deletes_1)"
        + "".join(f"; DELETE FROM {table} WHERE run = ANY(deletes_1)" for table in schema.OWNED_BY_RUN),
    ),
    _Part(
        "usage",
        "tittiiiiiii",
        f"INSERT INTO queuety_usage AS u ({schema.USAGE_COLUMNS}, shard) "
        f"SELECT *, hashtext(coalesce(writer, '')) & 15 FROM {{rows}} {schema.ADDING_USAGE}",
    ),
    _Part("unused_since", "f", queries.DROP_DEFINITIONS.replace("$1", "unused_since_1[1]")),
)
_PARTS: Final = {part.name: part for part in (*_CHECKS, *_WRITES)}

# Reading the table also makes a migration, which locks it, wait for this transaction.
_CHECK_FORMAT = f"IF EXISTS ({schema.OUTDATED}) THEN RETURN false; END IF;"
_ADVANCE_WRITER = """
    IF writer IS NOT NULL THEN
        INSERT INTO queuety_writers AS w VALUES (writer, batch, 0, now())
            ON CONFLICT (id) DO UPDATE SET committed = batch, used_at = now() WHERE w.fenced < batch;
        IF NOT FOUND THEN RETURN false; END IF;
        IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on; END IF;
    END IF;"""


class Function(NamedTuple):
    """Its name ends in a hash of its code, so that two releases can work side by side during a deploy."""

    name: str
    signature: str
    body: str

    def creation(self, schema_name: str) -> str:
        settings = " ".join(f"SET {setting}" for setting in (*PLANNER, _LOCK_TIMEOUT))
        body = dialect.literal(dialect.translate(self.body, schema_name)[0])
        return f"CREATE FUNCTION {self.name}{self.signature} LANGUAGE plpgsql {settings} AS {body}"


def _function(name: str, signature: str, code: str) -> Function:
    digest = hashlib.sha256(repr((signature, code, PLANNER, _LOCK_TIMEOUT)).encode()).hexdigest()
    return Function(f"queuety_{name}_{digest[:8]}", signature, f"BEGIN {code} END")


_COMMIT = _function(
    "commit",
    f"(writer text, batch int8, contents bytea, {', '.join(map(_Part.declaration, _PARTS.values()))}) RETURNS bool",
    "\n".join([_CHECK_FORMAT, *map(_Part.code, _CHECKS), _ADVANCE_WRITER, *map(_Part.code, _WRITES), "RETURN true;"]),
)
_LOCK = _function(
    "lock",
    "(records text[], runs int8[]) RETURNS void",
    f"""IF cardinality(records) > 0 THEN {_LOCK_RECORDS.format("records")}; END IF;
    PERFORM FROM unnest(runs) c1, LATERAL (SELECT FROM queuety_runs WHERE id = c1 FOR UPDATE) r;""",
)
_FENCE = _function(
    "fence",
    "(writer text, batch int8, OUT landed bool)",
    """INSERT INTO queuety_writers VALUES (writer, 0, batch, now())
    ON CONFLICT (id) DO UPDATE SET fenced = batch, used_at = now() RETURNING committed = batch INTO landed;""",
)
# An uncommitted row shows itself only by making an insert of the same key wait. Each trial is rolled back.
_TRY_EACH = """
    FOREACH wanted IN ARRAY {0} LOOP BEGIN
        INSERT INTO {1} ON CONFLICT DO NOTHING; RAISE no_data_found;
    EXCEPTION WHEN no_data_found THEN NULL; WHEN lock_not_available THEN RETURN NEXT wanted;
    END; END LOOP;"""
_PENDING = _function(
    "pending",
    "(keys text[], records text[]) RETURNS SETOF text",
    "DECLARE wanted text; BEGIN SET LOCAL lock_timeout = 1;"
    + _TRY_EACH.format("keys", "queuety_workflow_dispatch_keys VALUES (wanted, 0)")
    + _TRY_EACH.format("records", "queuety_records VALUES (wanted, 0, '')")
    + "END;",
)
FUNCTIONS: Final = (_COMMIT, _LOCK, _FENCE, _PENDING)

PENDING: Final = f"SELECT {_PENDING.name}($1, $2)"
FENCE: Final = f"SELECT {_FENCE.name}($1, $2)"
"""Whether a writer's batch has committed. Waits for it if it is under way, and shuts it out if it is not."""
UNMOVED: Final = f"""
    SELECT NOT EXISTS ({schema.OUTDATED}) AND NOT EXISTS ({queries.MOVED_RUNS}) AND NOT EXISTS (
        SELECT FROM unnest($2::text[], $3::text::int8[]) v(c1, c2)
        WHERE c2 <> coalesce((SELECT stamp FROM queuety_records WHERE name = c1), 0))"""


class Statement(NamedTuple):
    """Its one value says whether the batch was accepted."""

    sql: str
    parameters: Sequence[Any]
    timeout: float


def locking(schema_name: str, runs: Collection[int], records: Collection[str]) -> str:
    """With its values written out, so that it can share a round trip with `BEGIN`."""
    names = ", ".join(dialect.literal(name) for name in records if name != POLICY.name)
    function = f"{dialect.identifier(schema_name)}.{_LOCK.name}"
    return f"SELECT {function}(ARRAY[{names}]::text[], '{dialect.numbers(sorted(runs))}')"


def _rows(changes: Changes, now: float) -> dict[str, Sequence[Sequence[Any]]]:
    expected = [(row[0], row[1] - 1) for rows in (changes.updates, changes.moves) for row in rows]
    writes_policy = POLICY.name in changes.record_deletes or any(row[0] == POLICY.name for row in changes.record_puts)
    offsets = accumulate((len(row[6]) for row in changes.artifacts), initial=1)
    return {
        "lock_records": [(name,) for name in changes.record_checks if name != POLICY.name or writes_policy],
        "check_runs": sorted([*expected, *changes.checks.items(), *changes.deletes.items()]),
        "last_id": [(max(row[0] for row in changes.inserts),)] if changes.inserts else [],
        "check_records": [*changes.record_checks.items()],
        "keys": changes.keys,
        "definitions": [(key, now, each.stored) for key, each in changes.definitions.items()],
        "updates": changes.updates,
        "moves": changes.moves,
        "inserts": changes.inserts,
        "journal": changes.journal,
        "lanes_removed": changes.lanes_removed,
        "lanes_added": changes.lanes_added,
        "record_puts": changes.record_puts,
        "tags": changes.tags,
        "failures": changes.failures,
        "failures_over": [(run_id,) for run_id in changes.failures_over],
        "record_deletes": [(name,) for name in changes.record_deletes],
        "artifacts": [(*row[:6], at, len(row[6])) for row, at in zip(changes.artifacts, offsets, strict=False)],
        "deletes": [(run_id,) for run_id in changes.deletes],
        "usage": changes.usage,
        "unused_since": [] if changes.definitions_unused_since is None else [(changes.definitions_unused_since,)],
    }


@functools.lru_cache(maxsize=256)
def _call(schema_name: str, parts: tuple[str, ...]) -> str:
    arrays = [(f"{name}_{n}", kind) for name in parts for n, kind in enumerate(_PARTS[name].types, 1)]
    arguments = "".join(
        f", {array} => ${number}{'' if kind == 't' else '::text'}::{_ARRAYS[kind]}"
        for number, (array, kind) in enumerate(arrays, 4)
    )
    return dialect.translate(f"SELECT {_COMMIT.name}($1, $2, $3{arguments})", schema_name)[0]


def verifying(schema_name: str, changes: Changes) -> Statement:
    """For a batch that only read: one snapshot, no lock and no sync."""
    records = changes.record_checks
    values = (changes.checks, [*records], dialect.numbers([*records.values()]))
    return Statement(*dialect.translate(UNMOVED, schema_name, values), PATIENCE)


def committing(schema_name: str, changes: Changes, now: float, writer: str | None = None, batch: int = 0) -> Statement:
    contents = b"".join([row[6] for row in changes.artifacts])
    parameters: list[Any] = [writer, batch, contents]
    parts = []
    texts: list[str] = []
    count = 0
    for name, rows in _rows(changes, now).items():
        if rows:
            parts.append(name)
            count += len(rows)
            for kind, column in zip(_PARTS[name].types, zip(*rows, strict=True), strict=True):
                if kind == "t":
                    texts += column
                    parameters.append(column)
                else:
                    texts.append(dialect.numbers(column))
                    parameters.append(texts[-1])
    size = len(contents) + 4 * len(texts) + sum(map(len, texts))
    # The server hangs up on a larger message, which would pass for a fault that is worth waiting out.
    if 4 * size > _LARGEST_MESSAGE < size + sum(len(text.encode()) - len(text) for text in texts):
        raise ValueError("PostgreSQL takes at most 1 GB in one commit. Split the call, or store less in it.")
    timeout = PATIENCE / 2 + count * _SECONDS_PER_ROW + size * _SECONDS_PER_BYTE
    if changes.definitions_unused_since is not None:
        timeout += PATIENCE
    return Statement(_call(schema_name, tuple(parts)), parameters, timeout)
