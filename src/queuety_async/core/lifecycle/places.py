"""A run's place in line.

Calls are ranked by priority and then by the age of their run, so a run that has begun goes before those that came
later, and a fan-out gets the share that as many jobs would. A place lasts for only so many steps and calls, so a loop
without end or a huge fan-out starves nobody. Fairness keys take their turns in `runtime.scheduling.lane_order`.
"""

from __future__ import annotations

from typing import Final

from queuety_async.core.model import lanes
from queuety_async.core.model.records import CLOCK_SLACK
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Slots, Tx

STEPS: Final = 10
CALLS: Final = 128
_SHORTEST_STAY = 0.25
"""Seconds. Going to the back costs a commit, which is not worth it for calls that take no time."""
_INSTANT = 2e-6
"""Behind all that waits, also on a test's clock that stands still."""
_LOWER = {"urgent": "high", "high": "normal", "normal": "low", "low": "low"}


def take(tx: Tx, run: Run) -> float:
    """Count one more call, and return the time by which it is ranked. A step is a call with no other beside it."""
    run.calls_in_place += 1
    if not (run.claimed or run.ready):
        run.steps_in_place += 1
    if (place := run.place or run.created_at) > tx.now + CLOCK_SLACK:
        place = run.place = tx.now
    used_up = run.steps_in_place > STEPS or run.calls_in_place > CALLS
    if used_up and not 0 < tx.now - (run.streak or run.created_at) < _SHORTEST_STAY:
        place = run.place = max(tx.now, place) + _INSTANT
        run.streak = tx.now
        run.steps_in_place = run.calls_in_place = 1
    return place


def hand_down(tx: Tx, parent: Run, child: Run) -> None:
    """A new run that does a part of its parent's work stands in the parent's place."""
    child.place = take(tx, parent)
    child.steps_in_place, child.calls_in_place = parent.steps_in_place - 1, parent.calls_in_place - 1


def give_way(tx: Tx, run: Run) -> None:
    """Rank its calls one priority lower until one succeeds, or the old runs of a bulk change would take every slot."""
    run.gives_way_at, run.place = run.transitions, tx.now


def follow_parent(tx: Tx, run: Run) -> None:
    """A run that is retried or cancelled along with its parent gives way if that does."""
    run.gives_way_at = None
    if (parent := tx.runs.get(run.parent or 0)) and parent.gives_way_at == parent.transitions:
        give_way(tx, run)


def rank(run: Run, since: float) -> int:
    priority = _LOWER[run.origin.priority] if run.gives_way_at == run.transitions else run.origin.priority
    return lanes.task_rank(priority, since)


def is_next(slots: Slots, run: Run, task: Task, granted: bool) -> bool:
    """Whether a task may take a free slot while others wait for one. A turn that the scheduler has `granted` may."""
    ours, theirs = task.rank // lanes.PRIORITY_SPAN, slots.backlog // lanes.PRIORITY_SPAN
    if ours != theirs or granted:
        return ours <= theirs
    if slots.backlog_key != lanes.lane_key(run.origin.fairness_key):
        return False
    # Of runs that are equally old, those that have begun go first.
    return task.rank < slots.backlog or (task.rank == slots.backlog and run.calls_in_place > 1)
