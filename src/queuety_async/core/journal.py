"""Between runs in memory and rows in a store: what a transaction writes, and how a run is read back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import astuple

from queuety_async.core import damage
from queuety_async.core.damage import DamagedRecord, DamagedRun
from queuety_async.core.model import codec, hidden
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.errors import RunError
from queuety_async.core.model.events import DataChanged, Ended, Event, Op, decode_entry
from queuety_async.core.model.kinds import queue_of_failure
from queuety_async.core.model.records import POLICY, UNREADABLE, Record
from queuety_async.core.model.run import Origin, Run, decode_header, decode_origin
from queuety_async.core.model.selection import indexed_type
from queuety_async.core.model.spaces import DAMAGED
from queuety_async.core.model.tx import ArtifactRow, Tx
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.definition.models import Definition

_SNAPSHOT_RATIO = 3
"""A snapshot is written once the journal since the last one is this many times the data's size. So loading
reads about the current size, and snapshots add at most a third to the journal."""
_SNAPSHOT_FLOOR = 32_768


class StoredDefinition(NamedTuple):
    stored: str
    definition: Definition


@dataclass(slots=True)
class Changes:
    """One atomic write. It must be refused whole if any run or record is not at the version expected."""

    inserts: list[tuple[Any, ...]] = field(default_factory=list)
    """New runs, as all the columns of `RunRow`."""
    moves: list[tuple[Any, ...]] = field(default_factory=list)
    """The first nine columns, for runs expected at `version - 1`."""
    updates: list[tuple[Any, ...]] = field(default_factory=list)
    """The first five columns, for runs expected at `version - 1` whose indexed columns stay as they are."""
    deletes: dict[int, int] = field(default_factory=dict)
    """Runs to remove with their journals, keys and artifacts, and their expected versions."""
    checks: dict[int, int] = field(default_factory=dict)
    """Runs that were only read, and their expected versions."""
    journal: list[tuple[int, int, str]] = field(default_factory=list)
    lanes_added: list[tuple[str, int, int]] = field(default_factory=list)
    lanes_removed: list[tuple[str, int, int]] = field(default_factory=list)
    record_checks: dict[str, int] = field(default_factory=dict)
    """The expected version of each record read or written; 0 if it must not exist."""
    record_puts: list[tuple[str, int, str, float | None, float | None]] = field(default_factory=list)
    """Name, new version, value, due, closed until."""
    record_deletes: list[str] = field(default_factory=list)
    keys: list[tuple[str, int]] = field(default_factory=list)
    """Idempotency keys, which must not exist yet."""
    tags: list[tuple[int, str, str]] = field(default_factory=list)
    """Run, name and value, to insert or replace."""
    failures: list[tuple[int, str, str, str, float, str]] = field(default_factory=list)
    """Run, error type, workflow, step, time and queue, to insert or replace."""
    failures_over: list[int] = field(default_factory=list)
    """The runs that are no longer failed."""
    artifacts: list[ArtifactRow] = field(default_factory=list)
    """To insert or replace."""
    usage: list[tuple[Any, ...]] = field(default_factory=list)
    """Keys of the ledger with the figures to add, in order."""
    definitions: dict[str, StoredDefinition] = field(default_factory=dict)
    """To insert unless they exist."""
    definitions_unused_since: float | None = None
    """Drop the definitions that no run has and that were last stored before this time."""
    began_waiting: int = 0
    """By how many the runs with a waiting status grow."""
    written: list[tuple[Run, tuple[Any, ...], dict[str, int], int]] = field(default_factory=list)

    @property
    def read_only(self) -> bool:
        runs = self.journal or self.deletes or self.lanes_removed or self.keys
        return not (runs or self.record_puts or self.record_deletes or self.definitions_unused_since)


def _entry(tx: Tx, run: Run) -> tuple[str, int, int]:
    """The run's next journal entry, the base to load from after it, and the bytes since that base."""
    entry = codec.encode(run.events)
    written = run.journal_bytes + len(entry)
    if written > run.snapshot_at and written > _SNAPSHOT_FLOOR:
        run.snapshot_at = _SNAPSHOT_RATIO * run.data.size()
        if written > run.snapshot_at:
            return codec.encode([*run.events, run.data.snapshot(tx.now)]).decode(), run.version + 1, 0
    return entry.decode(), run.base, written


def _collect_damaged(changes: Changes, run: DamagedRun, now: float) -> None:
    changes.lanes_removed += [(lane, rank, run.id) for lane, rank in run.stored_lanes.items() - run.kept_lanes.items()]
    if not run.events:
        changes.checks[run.id] = run.version
        return
    # A cancel replaces only the header, and keeps a copy of that.
    old, version = run.row, run.version + 1
    entry = codec.encode(
        [*run.events, DataChanged(now, [Op(DAMAGED.name, "head", codec.encode(ascii(old.head)).decode())])]
    )
    changes.journal.append((run.id, version, entry.decode()))
    changes.moves.append((run.id, version, old.base, now, run.head(), run.status, old.definition, old.queue, now))
    changes.began_waiting -= old.status.startswith("waiting")
    changes.failures_over.append(run.id)


def _collect_failure(changes: Changes, run: Run, error: RunError) -> None:
    if failed := [event for event in run.events if type(event) is Ended]:
        kind, queue = indexed_type(error.type), queue_of_failure(run, error)
        changes.failures.append((run.id, kind, run.definition.name, error.step or "", failed[-1].at, queue))


def collect(tx: Tx) -> Changes:
    """What the transaction must write."""
    changes = Changes(keys=tx.new_keys, artifacts=[*tx.artifacts.values()])
    changes.definitions_unused_since = tx.definitions_unused_since
    if tx.tags:
        changes.tags = [(*key, value) for key, value in tx.tags.items() if key[0] not in tx.deleted]
    if tx.usage:
        changes.usage = [(*key, *figures) for key, figures in sorted(tx.usage.items())]
    now, encryption = tx.now, tx.policy.encryption
    for run_id, run in tx.runs.items():
        if run_id in tx.deleted:
            changes.deletes[run_id] = run.version
            changes.lanes_removed += [(lane, rank, run_id) for lane, rank in run.stored_lanes.items()]
            continue
        if type(run) is DamagedRun:
            _collect_damaged(changes, run, now)
            continue
        if run.data.ops:
            tx.log(run, DataChanged)
        head = run.head()
        if not run.events and head == run.stored_head:
            changes.checks[run_id] = run.version
            continue
        version = run.version + 1
        entry, base, written = _entry(tx, run)
        changes.journal.append((run_id, version, entry))
        status, definition = run.status, run.definition
        if run.error and status == "failed":
            _collect_failure(changes, run, run.error)
        row: tuple[Any, ...] = (run_id, version, base, now, head)
        if (status, definition, run.ended_at) == run.stored_row:
            changes.updates.append(row)
        else:
            stored_as = hidden.digest(encryption.secret, definition.hash) if encryption else definition.hash
            row += (status, stored_as, run.queue, run.ended_at)
            was = run.stored_row[0] if run.stored_row else ""
            changes.began_waiting += status.startswith("waiting") - was.startswith("waiting")
            if was == "failed" != status:
                changes.failures_over.append(run_id)
            if version == 1:
                origin = codec.encode(run.origin).decode()
                changes.inserts.append((*row, definition.name, run.parent, origin, run.created_at))
            else:
                changes.moves.append(row)
            if stored_as not in changes.definitions and (
                version == 1 or encryption or definition is not run.stored_row[1]
            ):
                changes.definitions[stored_as] = StoredDefinition(definition.stored, definition)
        old, new = run.stored_lanes, run.lanes()
        if new != old:
            changes.lanes_removed += [(lane, rank, run_id) for lane, rank in old.items() if new.get(lane) != rank]
            changes.lanes_added += [(lane, rank, run_id) for lane, rank in new.items() if old.get(lane) != rank]
        changes.written.append((run, row, new, written))
    for name, record in tx.records.items():
        changes.record_checks[name] = record.version
        if type(record) is DamagedRecord:
            kept = codec.encode(record.held).decode()
            changes.record_puts.append((UNREADABLE.name + name, tx.random.getrandbits(62) + 1, kept, None, None))
        _collect_record(tx, changes, record)
    if encryption and not changes.read_only and (policy := tx.record(POLICY)).value is not tx.policy:
        policy.value = tx.policy  # It lists a key for the first time.
        changes.record_deletes = [name for name in changes.record_deletes if name != POLICY.name]
        _collect_record(tx, changes, policy)
    return changes


def _collect_record(tx: Tx, changes: Changes, record: Record[Any]) -> None:
    if record.value is None:
        if record.version:
            changes.record_deletes.append(record.name)
    elif record.value is record.unchanged:
        return
    elif (row := (codec.encode(record.value).decode(), record.due, record.closed_until)) != record.stored:
        changes.record_puts.append((record.name, tx.random.getrandbits(62) + 1, *row))


def confirm(tx: Tx, changes: Changes) -> None:
    """Make memory match a commit that went through. The runs keep their events until these are published."""
    for run, row, lanes, written in changes.written:
        _, run.version, run.base, run.updated_at, run.stored_head = row[:5]
        if len(row) > 5:
            run.stored_row = (row[5], run.definition, run.ended_at)
            tx.known_runs[run.id] = run
        run.stored_lanes = lanes
        run.journal_bytes = written
        run.data.committed()
    for name, version, value, due, closed_until in changes.record_puts:
        if record := tx.records.get(name):
            record.version, record.stored = version, (value, due, closed_until)
            record.note_stored()
    for name in changes.record_deletes:
        tx.records[name].version = 0
        tx.records[name].stored = (None, None, None)
        tx.records[name].restore()
    for run_id in changes.deletes:
        tx.known_runs.pop(run_id, None)


def rollback(tx: Tx) -> None:
    """Put every run and record the transaction touched back as it was last committed."""
    for run in tx.runs.values():
        if run.version and type(run) is not DamagedRun:
            run.data.rollback()
            _, run.definition, run.ended_at = run.stored_row
            run.restore(run.stored_head)
    for record in tx.records.values():
        record.restore()


def events(entries: Iterable[str], *, from_snapshot: bool = False) -> Iterator[Event]:
    """Decode entries. With `from_snapshot`, the first is a base, and what precedes its snapshot is skipped."""
    for entry in entries:
        yield from decode_entry(entry)[-1 if from_snapshot else 0 :]
        from_snapshot = False


def load(row: RunRow, definition: Definition, entries: Sequence[str], known: Run | None = None) -> Run:
    """Build a run, or bring a known one up to date, from its row and the entries it has not seen.

    Raises `DamagedData`, after which `known` is of no use.
    """
    part = "origin"
    try:
        origin = known.origin if known else decode_origin(row.origin)
        part = "header"
        if run := known:
            run.definition = definition
            run.restore(row.head)
        else:
            header = astuple(decode_header(row.head))
            run = Run(
                *header, id=row.id, definition=definition, origin=origin, parent=row.parent, created_at=row.created_at
            )
            run.stored_head, run.stored_lanes = row.head, run.lanes()
        if run.status != row.status or not 0 <= run.step <= len(definition.steps):
            raise ValueError("the header does not fit its row")
        part = "journal"
        if row.base > run.version:
            run.journal_bytes = run.snapshot_at = 0
        run.journal_bytes += sum(map(len, entries))
        run.data.replay(events(entries, from_snapshot=row.base > max(run.version, 1)))
        run.version, run.base, run.updated_at, run.ended_at = row.version, row.base, row.updated_at, row.ended_at
        run.stored_row = (row.status, definition, row.ended_at)
    except Exception:
        with damage.reading(row.id, part):  # Entered only now, because every load comes this way.
            raise
    return run


def stand_in(row: RunRow, reason: str) -> DamagedRun:
    """What takes the place of a run that cannot be loaded, made from the columns that can be read."""

    def text(value: object, otherwise: str) -> str:
        return value if isinstance(value, str) else otherwise

    row = row._replace(
        status=row.status if row.status in [*WorkflowStatus] else "running",
        definition=text(row.definition, ""),
        queue=text(row.queue, "default"),
    )
    # Never its own definition, whose hooks and compensations would be run without their state.
    unknown = Definition.model_construct(name=text(row.name, "damaged"), steps=damage.STEPS, queue=row.queue)
    origin = Origin()
    with contextlib.suppress(Exception):
        origin = decode_origin(row.origin)
    run = DamagedRun(
        id=row.id,
        definition=unknown,
        origin=origin,
        parent=row.parent,
        created_at=row.created_at,
        reason=reason,
        row=row,
    )
    run.version, run.updated_at = row.version, row.updated_at
    if row.ended_at is not None:
        origin.caps = None  # It has been counted out of their trees already.
        if row.status == "cancelled":
            run.outcome, run.finished, run.ended_at = "cancelled", True, row.ended_at
    return run
