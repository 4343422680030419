"""Calls that wait until others give back what they hold under a tree cap.

They stand in the lane of a record that is closed until some hold ends, so waiting writes nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits

_AT_A_CAP = lanes.LIMITED + limits.record_name("funds", "")
_FIRST_LOOK = 0.1
_FIRST_LOOK_UNPINNED = 30.0


def _name(owner_id: int) -> str:
    return limits.record_name("funds", str(owner_id))


def line_up(tx: Tx, run: Run, task: Task, owner: Run, queue: str, handler: str) -> None:
    assert owner.tree
    record = limits.record_of(tx, _name(owner.id))
    limits.opened(record)
    record.closed_until, owner.tree.awaited = NEVER, True
    task.lane = lanes.task_lane(lanes.LIMITED, record.name, queue, handler, run.origin.fairness_key)
    task.since = task.since or tx.now
    if task.due is None:
        look_again(tx, task)


def look_again(tx: Tx, task: Task) -> None:
    """Have it ask out of turn too, at longer and longer intervals.

    Only by asking does it pin what its ancestors hold, which those before it in line may be waiting for.
    """
    task.due = tx.now + max(tx.now - task.since, _FIRST_LOOK if task.pinning else _FIRST_LOOK_UNPINNED)


def leave(task: Task) -> None:
    task.due = None
    if task.lane.startswith(_AT_A_CAP):
        task.lane = ""


def note_change(tx: Tx, owners: Iterable[Run]) -> None:
    """What is held, spent or allowed under these caps has changed, so the calls that wait ask again."""
    for owner in owners:
        if owner.tree and owner.tree.awaited:
            owner.tree.awaited = False
            tx.follow_ups.append((_reopen, (owner.id,)))  # Not `then`: the command may yet ask for a load.


def _reopen(tx: Tx, owner_id: int) -> None:
    limits.reopen(tx, limits.record_of(tx, _name(owner_id)))
