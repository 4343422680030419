"""Which columns are encrypted, and the place that each value is bound to.

A place is the column's name and the row's primary key, as in `events:17:3`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from queuety_async.core import damage
from queuety_async.core.commands.metrics import ACTIVITY
from queuety_async.core.journal import Changes
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.records import BUDGET, BUDGET_LINE, LIMIT, ROSTER, TOP_UP, UNIQUE, WORKER
from queuety_async.errors import DamagedData
from queuety_async.values.keyring import LABEL, OVERHEAD, Keyring, is_encrypted

_FIGURES: Final = tuple(kind.name for kind in (ACTIVITY, BUDGET, BUDGET_LINE, LIMIT, ROSTER, TOP_UP, UNIQUE, WORKER))
"""The records that hold only names and figures. Every other kind is encrypted."""
_HOLDS_VALUES: Final = " AND ".join(f"name NOT LIKE '{name}%'" for name in _FIGURES)


class Table(NamedTuple):
    name: str
    key: dict[str, type[int | str]]
    texts: tuple[str, ...]
    blob: str = ""
    """A column of bytes. It has no label of its own, and is encrypted with the key of the first text."""
    condition: str = "true"
    """Which rows are encrypted."""

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.texts, self.blob) if self.blob else self.texts

    def place(self, column: str, key: Sequence[object]) -> str:
        return ":".join([column, *map(str, key)])


RUNS: Final = Table("queuety_runs", {"id": int}, ("head", "origin"))
JOURNAL: Final = Table("queuety_journal", {"run": int, "seq": int}, ("events",))
ARTIFACTS: Final = Table("queuety_artifacts", {"run": int, "key": str}, ("metadata",), "content")
RECORDS: Final = Table("queuety_records", {"name": str}, ("value",), condition=_HOLDS_VALUES)
DEFINITIONS: Final = Table("queuety_definitions", {"hash": str}, ("body",))

_HEAD, _ORIGIN = map(RunRow._fields.index, RUNS.texts)


def _runs(encrypt: Callable[[str, str], str], rows: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    encrypted = []
    for row in rows:
        columns = [*row]
        columns[_HEAD] = encrypt(row[_HEAD], f"head:{row[0]}")
        if len(row) > _ORIGIN:
            columns[_ORIGIN] = encrypt(row[_ORIGIN], f"origin:{row[0]}")
        encrypted.append(tuple(columns))
    return encrypted


def encrypted(keys: Keyring, changes: Changes) -> Changes:
    """What to commit. `changes` stays plain, for the runs and records in memory."""
    if not keys.label:
        return changes
    encrypt = keys.encrypter()
    return dataclasses.replace(
        changes,
        inserts=_runs(encrypt, changes.inserts),
        moves=_runs(encrypt, changes.moves),
        updates=_runs(encrypt, changes.updates),
        journal=[(run, seq, encrypt(events, f"events:{run}:{seq}")) for run, seq, events in changes.journal],
        record_puts=[
            (name, stamp, value if name.startswith(_FIGURES) else encrypt(value, f"value:{name}"), due, closed_until)
            for name, stamp, value, due, closed_until in changes.record_puts
        ],
        artifacts=[
            (
                *(run, key, kind, form),
                encrypt(metadata, f"metadata:{run}:{key}"),
                at,
                keys.encrypt_bytes(content, f"content:{run}:{key}"),
            )
            for run, key, kind, form, metadata, at, content in changes.artifacts
        ],
        definitions={
            name: each._replace(stored=encrypt(each.stored, f"body:{name}"))
            for name, each in changes.definitions.items()
        },
    )


def run(keys: Keyring, row: RunRow) -> RunRow:
    if not (is_encrypted(row.head) or is_encrypted(row.origin)):
        return row
    return row._replace(head=head(keys, row.id, row.head), origin=keys.decrypt(row.origin, f"origin:{row.id}"))


def head(keys: Keyring, run_id: int, stored: str) -> str:
    return keys.decrypt(stored, f"head:{run_id}") if is_encrypted(stored) else stored


def entry(keys: Keyring, run_id: int, seq: int, stored: str) -> str:
    return keys.decrypt(stored, f"events:{run_id}:{seq}") if is_encrypted(stored) else stored


def record(keys: Keyring, name: str, stored: str) -> str:
    return keys.decrypt(stored, f"value:{name}")


def definition(keys: Keyring, name: str, stored: str) -> str:
    return keys.decrypt(stored, f"body:{name}")


def artifact(keys: Keyring, run_id: int, row: Sequence[Any]) -> Sequence[Any]:
    """A row of `queries.runs.artifacts`, with or without its content."""
    key, kind, form, size, stored, at, *content = row
    if not is_encrypted(stored):
        return row
    metadata = keys.decrypt(stored, f"metadata:{run_id}:{key}")
    content = [keys.decrypt_bytes(stored[:LABEL], each, f"content:{run_id}:{key}") for each in content]
    if is_encrypted(metadata) or None in content:
        raise DamagedData(damage.reason(run_id, f"artifact {key!r}", "it does not decrypt"))
    return key, kind, form, size - OVERHEAD, metadata, at, *content
