"""From format 1, which release 0.1 wrote, to format 2.

The functions take stored JSON text and return it as format 2 has it. They import nothing from `core`, which knows
only the present format. One that raises leaves its text as it is, and the engine treats that as damage.
"""

from __future__ import annotations

from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.store.migrations.model import Migration, Rewrite


def header(text: str) -> str:
    """`[scalars, cost, tree, waits, ready, idle, claimed, revoked]`, all by position."""
    return text


def origin(text: str) -> str:
    """`[priority, key, trace, caps, queue, max_attempts, not_before, unique, scheduled_at]`."""
    return text


def data(space: str, key: str, value: str) -> str:
    """One value of a run's data, wherever an entry or a snapshot sets it.

    A later entry may grow a long string, list or mapping by replacing its last byte with a tail. Tails are not
    rewritten, so the end of a value that can grow must keep its meaning.
    """
    return value


def journal(text: str) -> str:
    """A list of events `[kind, time, ops, *fields]`. An op that sets a value is `[space, key, value]`."""
    events = from_json(text)
    for event in events:
        event[2] = [[*op[:2], data(*op)] if len(op) == 3 else op for op in event[2]]
        if event[0] == "snapshot":
            event[3] = {
                space: {key: data(space, key, value) for key, value in values.items()}
                for space, values in event[3].items()
            }
    return to_json(events).decode()


def record(kind: str, key: str, value: str) -> str:
    """The record named `kind:key`, or just `kind`."""
    return value


def _named_record(value: str, name: str) -> str:
    kind, _, key = name.partition(":")
    return record(kind, key, value)


# Release 0.1 reads the format only when it opens a database, so these renames are what shuts it out: each of its
# commits checks the policy record's `version`, and a worker that could still send heartbeats would keep its claims.
MIGRATION: Final = Migration(
    source=1,
    release="0.1",
    statements=["ALTER TABLE queuety_records RENAME COLUMN version TO stamp"],
    postgres_statements=["ALTER TABLE queuety_heartbeats RENAME COLUMN seen_at TO beat_at"],
    heartbeat_column="seen_at",
    resets_grants=True,
    rewrites=[
        Rewrite(
            "queuety_runs", {"id": int}, {"head": lambda text, _: header(text), "origin": lambda text, _: origin(text)}
        ),
        Rewrite("queuety_journal", {"run": int, "seq": int}, {"events": lambda text, *_: journal(text)}),
        Rewrite("queuety_records", {"name": str}, {"value": _named_record}),
    ],
)
