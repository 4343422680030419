"""The tables of the present format. Each store fills in its own column types.

A change here needs its counterpart in `migrations`: a test compares a migrated database with a new one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Final

from queuety_async.core.model.codec import FORMAT as FORMAT
from queuety_async.core.spending import usage
from queuety_async.errors import IncompatibleDatabase
from queuety_async.store.interface import Fetch

FORMAT_QUERY: Final = "SELECT value FROM queuety_meta WHERE name = 'format'"
OUTDATED: Final = f"{FORMAT_QUERY} AND value <> {FORMAT}"
"""Has a row once a newer release has begun to migrate. Every commit asks, along with its other checks."""

USAGE_COLUMNS: Final = ", ".join(("budget", "quarter", "workflow", "model", "counted", *usage.FIGURES))
# On PostgreSQL each process adds to rows of its own `shard`, so that none waits for another's commit.
USAGE: Final = """CREATE TABLE queuety_usage (
        budget {text} NOT NULL,
        quarter {int} NOT NULL,
        workflow {text} NOT NULL,
        model {text} NOT NULL,
        counted {int} NOT NULL,
        shard {int} NOT NULL DEFAULT 0,
        metered {int} NOT NULL,
        estimated {int} NOT NULL,
        declared {int} NOT NULL,
        input_tokens {int} NOT NULL,
        output_tokens {int} NOT NULL,
        requests {int} NOT NULL,
        PRIMARY KEY (budget, quarter, workflow, model, counted, shard)
    ){index_only}"""
ADDING_USAGE: Final = "ON CONFLICT (budget, quarter, workflow, model, counted, shard) DO UPDATE SET " + ", ".join(
    f"{figure} = u.{figure} + excluded.{figure}" for figure in usage.FIGURES
)

BLOCK: Final = 4096
"""Times and keys are indexed within blocks of this many ids, so that a range of them is found in order of id."""
FOR_FINDING: Final = (
    "CREATE INDEX queuety_runs_by_name ON queuety_runs (name, status, queue, id)",
    f"CREATE INDEX queuety_runs_by_time ON queuety_runs ((id / {BLOCK}), created_at)",
    # Its condition is always true. It keeps PostgreSQL from looking up a single key here.
    f"""CREATE INDEX queuety_keys_by_block ON queuety_workflow_dispatch_keys ((run / {BLOCK}), dispatch_key, run)
        WHERE run > 0""",
    """CREATE TABLE queuety_tags (
        run {int} NOT NULL,
        name {text} NOT NULL,
        value {text} NOT NULL,
        PRIMARY KEY (run, name)
    ){index_only}""",
    "CREATE INDEX queuety_tags_by_value ON queuety_tags (value, name, run)",
    # A row for each run that is failed. It has no message, which may quote a user's values.
    """CREATE TABLE queuety_failures (
        run {int} PRIMARY KEY,
        error_type {text} NOT NULL,
        name {text} NOT NULL,
        step {text} NOT NULL,
        failed_at {float} NOT NULL,
        queue {text} NOT NULL
    )""",
    "CREATE INDEX queuety_failures_by_type ON queuety_failures (error_type, run)",
)

_TABLES: Final = (
    USAGE,
    "CREATE TABLE queuety_meta (name {text} PRIMARY KEY, value {int} NOT NULL)",
    f"INSERT INTO queuety_meta VALUES ('format', {FORMAT}), ('last_id', 0)",
    """CREATE TABLE queuety_definitions (
        hash {text} PRIMARY KEY,
        used_at {float} NOT NULL,
        body {text} NOT NULL
    )""",
    """CREATE TABLE queuety_runs (
        id {int} PRIMARY KEY,
        version {int} NOT NULL,
        base {int} NOT NULL,
        updated_at {float} NOT NULL,
        head {text} NOT NULL,
        status {text} NOT NULL,
        definition {text} NOT NULL,
        queue {text} NOT NULL,
        ended_at {float},
        name {text} NOT NULL,
        parent {int},
        origin {text} NOT NULL,
        created_at {float} NOT NULL
    )""",
    "CREATE INDEX queuety_runs_by_status ON queuety_runs (status, id)",
    "CREATE INDEX queuety_runs_by_end ON queuety_runs (ended_at, id) WHERE ended_at IS NOT NULL",
    "CREATE INDEX queuety_runs_by_parent ON queuety_runs (parent, id) WHERE parent IS NOT NULL",
    """CREATE TABLE queuety_journal (
        run {int} NOT NULL,
        seq {int} NOT NULL,
        events {text} NOT NULL,
        PRIMARY KEY (run, seq)
    )""",
    """CREATE TABLE queuety_lanes (
        lane {text} NOT NULL,
        rank {int} NOT NULL,
        run {int} NOT NULL,
        PRIMARY KEY (lane, rank, run)
    ){index_only}""",
    """CREATE TABLE queuety_records (
        name {text} PRIMARY KEY,
        stamp {int} NOT NULL,
        value {text} NOT NULL,
        due {float},
        closed_until {float}
    )""",
    "CREATE INDEX queuety_records_due ON queuety_records (due) WHERE due IS NOT NULL",
    "CREATE INDEX queuety_records_closed ON queuety_records (closed_until) WHERE closed_until IS NOT NULL",
    """CREATE TABLE queuety_workflow_dispatch_keys (
        dispatch_key {text} PRIMARY KEY,
        run {int} NOT NULL
    ){index_only}""",
    "CREATE INDEX queuety_keys_by_run ON queuety_workflow_dispatch_keys (run)",
    """CREATE TABLE queuety_artifacts (
        run {int} NOT NULL,
        key {text} NOT NULL,
        kind {text} NOT NULL,
        format {text} NOT NULL,
        metadata {text} NOT NULL,
        created_at {float} NOT NULL,
        content {bytes} NOT NULL,
        PRIMARY KEY (run, key)
    )""",
    *FOR_FINDING,
)

OWNED_BY_RUN: Final = (
    "queuety_journal",
    "queuety_workflow_dispatch_keys",
    "queuety_artifacts",
    "queuety_tags",
    "queuety_failures",
)
"""The tables whose rows go with their `run`."""


def check(where: str, tables: Collection[str], stored: object, *, create: bool) -> int:
    """The database's format, 0 if it has none of our tables, or an error if we must leave it alone.

    `tables` are those named `queuety_*`; `stored` is the answer to `FORMAT_QUERY`, if it has one.
    """
    if not tables and create:
        return 0
    if not tables:
        raise IncompatibleDatabase(f"{where} holds no queuety-async tables. Check the name, or run `queuety migrate`.")
    if not isinstance(stored, int) or stored < 1:
        raise IncompatibleDatabase(
            f"{where} has tables named queuety_* ({min(tables)}) that queuety-async did not make. Use another database."
        )
    if stored > FORMAT:
        raise newer(where, stored)
    return stored


def newer(where: str, stored: int) -> IncompatibleDatabase:
    return IncompatibleDatabase(
        f"{where} has format {stored}, from a newer release; this one reads up to {FORMAT}. Upgrade queuety-async."
    )


async def overtaken(fetch: Fetch) -> IncompatibleDatabase | None:
    """A store refuses every commit once a newer release has begun to migrate. This finds out that that is why."""
    rows = await fetch(OUTDATED)
    return newer("The database", rows[0][0]) if rows else None


def creation(types: Mapping[str, str]) -> list[str]:
    """What to run, in one transaction, in a database that has none of our tables."""
    return [statement.format_map(types) for statement in _TABLES]
