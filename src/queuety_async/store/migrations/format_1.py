"""From format 1, which release 0.1 wrote, to format 2.

Journals and origins are the same in both. The functions take stored JSON text and return it as format 2 has it. They
import nothing from `core`, which knows only the present format. One that raises leaves its text as it is, and the
engine treats that as damage.
"""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Final

from pydantic_core import from_json, to_json

from queuety_async.store import schema
from queuety_async.store.migrations.model import Migration, Rewrite

_SCALARS: tuple[Any, ...] = (
    *(None, False, False, False),  # Outcome, finished, paused, held back.
    *[0] * 8,  # From the step to the count of tasks.
    *({}, None, None, None, 0, None, 0, None),  # Limits, deadline, wake at, error, width, fan, signals, inbox.
    *(False, None, 0, 0),  # Compensated, nested, live descendants, a fan-out's bytes.
)
_WAIT: tuple[Any, ...] = (*[None] * 9, False, 0, 0, 0, 0, False)
_TASK_LIMITS = 16
_ERROR = 15
_HEADER = "(SELECT head FROM queuety_runs WHERE id = run)"
_HANDLER_OPTIONS = (
    *("cost_units", "max_attempts", "backoff", "timeout"),
    *("queue", "concurrency_group", "concurrency_limit", "rate_limit"),
)


def _account(ledger: list[int], limit: int | None) -> list[int | None]:
    spent, declared, reserved, pinned = ledger
    return [limit, spent, declared + reserved, declared, pinned]


def _wait(row: list[Any]) -> list[Any]:
    kind, token, since, until, mode, names, gate, task, key, before_start, *counts = [*row, *_WAIT[len(row) :]]
    if kind == "timer":
        own: list[Any] = ["start at" if before_start else "timer"]
    elif kind == "workflow":
        own = ["start after" if before_start else "runs", mode, *counts]
    elif task is not None:
        own = ["handler", task, key, None if gate else names[0]]
    elif gate:
        own = ["event", names] if gate == "event" else ["gate", gate]
    else:
        own = ["signals", names, mode, counts[0]]
    return [*own, token, since, until]


def _task(row: list[Any]) -> list[Any]:
    return [dict(value) if value is not None and n == _TASK_LIMITS else value for n, value in enumerate(row)]


def _header(text: str, run_id: int) -> str:
    stored, cost, tree, waits, ready, idle, claimed, revoked = from_json(text)
    scalars = [*stored, *_SCALARS[len(stored) :]]
    limits = scalars[12]
    header = [
        *(*scalars[:19], *(scalars[19] or (0, 0)), *scalars[20:], False),
        _account(cost, limits.get("max_cost_units")),
        tree and _account(tree, limits.get("max_tree_cost_units")),
        [*map(_wait, waits)],
        *([*map(_task, tasks)] for tasks in (ready, idle)),
        *({row[0]: _task(row) for row in tasks} for tasks in (claimed, revoked)),
    ]
    return to_json(header).decode()


def _record(text: str, name: str) -> str:
    value = from_json(text)
    if name.startswith("limit:"):
        value["held"] = value.pop("used")
    elif name.startswith("schedule:") and (last := (place := value["place"])["last_at"]):
        place["fired"] = [[min(place["start"], last), last]]
    else:
        return text
    return to_json(value).decode()


def _definition(text: str, stored_hash: str) -> str:
    """A job's options are all its handler's. Of a step's, format 1 does not say which are."""
    definition = from_json(text)
    if definition.get("form") != "job" or definition["name"] == "queuety.webhook":
        return text
    definition["steps"][0]["call"]["inherited"] = _HANDLER_OPTIONS
    return to_json(definition).decode()


def _of_error(field: int, otherwise: str, header: str, run_id: int) -> str:
    """From a header that has been rewritten. One that is damaged was counted then."""
    with contextlib.suppress(Exception):
        if isinstance(text := from_json(header)[_ERROR][field], str) and "\0" not in text:
            return text if field else text[:256]
    return otherwise


# Deleting a run finds the webhook messages about it by these keys. The message is JSON inside the first entry's JSON.
_KEYS_OF_DELIVERIES = """
    INSERT INTO queuety_workflow_dispatch_keys
    SELECT '\x1fwebhook:' || substr(rest, 1, {find}(rest || ',', ',') - 1) || ':' || id, id FROM (
        SELECT r.id, substr(j.events, {find}(j.events, 'workflow_id' || {char}(92) || '":') + 14, 20) AS rest
        FROM queuety_runs r JOIN queuety_journal j ON j.run = r.id AND j.seq = 1 WHERE r.name = 'queuety.webhook'
    ) deliveries"""

# Release 0.1 reads the format only when it opens a database, so these renames are what shuts it out: each of its
# commits checks the policy record's `version`, and a worker that could still send heartbeats would keep its claims.
MIGRATION: Final = Migration(
    source=1,
    release="0.1",
    statements=[
        "ALTER TABLE queuety_records RENAME COLUMN version TO stamp",
        schema.USAGE,
        "DROP INDEX queuety_runs_by_name",
        *schema.FOR_FINDING,
        """INSERT INTO queuety_failures SELECT id, 'DamagedData', name, '', coalesce(ended_at, updated_at), queue
        FROM queuety_runs WHERE status = 'failed'""",
        _KEYS_OF_DELIVERIES,
    ],
    postgres_statements=["ALTER TABLE queuety_heartbeats RENAME COLUMN seen_at TO beat_at"],
    heartbeat_column="seen_at",
    resets_grants=True,
    rewrites=[
        Rewrite("queuety_runs", "id", int, "head", _header),
        Rewrite("queuety_records", "name", str, "value", _record),
        Rewrite("queuety_definitions", "hash", str, "body", _definition),
        Rewrite("queuety_failures", "run", int, "error_type", partial(_of_error, 0, "DamagedData"), _HEADER),
        Rewrite("queuety_failures", "run", int, "step", partial(_of_error, 2, ""), _HEADER),
    ],
)
