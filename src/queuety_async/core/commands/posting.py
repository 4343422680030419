"""What a caller's own transaction leaves for a worker to do, once it has committed.

That transaction may stay open for long, and holds every row that it has written. So it writes only new rows. Whatever
would change a stored run or a shared record is posted instead, as a record that is due at once.
"""

from __future__ import annotations

from typing import Any

from queuety_async.core import journal
from queuety_async.core.commands import execute, signals, timers
from queuety_async.core.damage import DamagedRecord
from queuety_async.core.journal import Changes
from queuety_async.core.lifecycle import endings, starts
from queuety_async.core.model import codec
from queuety_async.core.model.records import (
    DEBOUNCE_MARK,
    POLICY,
    POSTED,
    UNIQUE,
    PostedSignal,
    PostedStart,
    Record,
    decode_record,
)
from queuety_async.core.model.spaces import CASCADED, ENDING
from queuety_async.core.model.tx import Tx
from queuety_async.core.waiting import waits
from queuety_async.errors import DamagedData, QueuetyError

_WHILE_DAMAGED = 60.0


def changes_what_is_shared(changes: Changes) -> bool:
    """If so, the command must be decided again, `apart`."""
    own, debounce = (UNIQUE.name, POSTED.name), UNIQUE.name + DEBOUNCE_MARK
    records = [name for name, *_ in changes.record_puts if not name.startswith(own) or name.startswith(debounce)]
    return bool(records or changes.record_deletes or changes.updates or changes.moves or changes.usage)


def _is_unchanged(record: Record[Any] | None, row: list[Any]) -> bool:
    """A record that was only read may still be written back, with 0.0 where it had 0."""
    if record is None or record.stored[0] is None or type(record) is DamagedRecord:
        return False
    return row == [codec.encode(decode_record(record.name, record.stored[0])).decode(), *record.stored[1:]]


def only_writes(tx: Tx) -> Changes:
    """Checking a row locks it. Without the check, the command counts as made when it read the row."""
    changes = journal.collect(tx)
    changes.record_puts = [put for put in changes.record_puts if not _is_unchanged(tx.records.get(put[0]), [*put[2:]])]
    kept = {POLICY.name, *changes.record_deletes, *(name for name, *_ in changes.record_puts)}
    changes.checks = {}
    changes.record_checks = {name: version for name, version in changes.record_checks.items() if name in kept}
    return changes


def signal(tx: Tx, run_id: int, name: str, data: bytes, key: str | None, require_waiting: bool) -> None:
    starts.post(tx, PostedSignal(run_id, name, data.decode(), key, require_waiting, tx.now))


def carry_out(tx: Tx, name: str) -> None:
    """Do what was posted under this name."""
    record = tx.record_named(name)
    if isinstance(posted := record.value, PostedStart):
        _start(tx, posted)
        record.value = None
    elif posted:
        if (run := tx.find(posted.run)) and waits.is_overdue(run, posted.at):
            tx.then(timers.tick, run.id, True)
        tx.then(_send, name)


def _start(tx: Tx, posted: PostedStart) -> None:
    tx.need([*posted.runs, *filter(None, [posted.parent])])
    runs = [run for run in map(tx.find, posted.runs) if run]
    parent = tx.find(posted.parent) if posted.parent else None
    cascaded = parent and parent.data.has(CASCADED) and (parent.outcome or parent.data.has(ENDING))
    for run in runs if cascaded else ():
        tx.then(endings.cancel, run.id, True, True)
    starts.set_off(tx, runs, posted.runs, parent)


def _send(tx: Tx, name: str) -> None:
    record = tx.record_named(name)
    if (posted := record.value) is None:
        return
    sent = (posted.run, posted.name, posted.data.encode(), posted.key, posted.require_waiting)
    try:
        execute(tx, timers.in_time, (signals.send, *sent))
    except DamagedData:
        record.due = tx.now + _WHILE_DAMAGED
        return
    except QueuetyError as error:
        tx.refused_signals.append((posted.run, posted.name, type(error).__name__))
    record.value = None
