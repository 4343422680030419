"""What happens when a time comes: deadlines, timeouts, retries and records that are due."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.core.commands import debouncing, funding, schedules
from queuety_async.core.lifecycle import endings, parking, shelf, starts, tasks
from queuety_async.core.model.kinds import current
from queuety_async.core.model.records import BUDGET_LINE, LIMIT
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import HandlerWait
from queuety_async.core.spending import funds, limits
from queuety_async.core.waiting import waits

R = TypeVar("R")


def in_time(tx: Tx, command: Callable[..., R], *args: Any) -> R:
    """Run a command that has already waited for one tick: whatever is overdue now fell due after it was sent."""
    tx.in_time = True
    try:
        return command(tx, *args)
    finally:
        tx.in_time = False


def tick(tx: Tx, run_id: int, even_paused: bool = False) -> None:
    """Do whatever is due in this run."""
    run = tx.find(run_id)
    if run is None:
        return
    now = tx.now
    if run.deadline is not None and run.deadline <= now:
        endings.miss_deadline(tx, run)
        return
    if run.paused and not even_paused:
        return
    for wait in [wait for wait in run.waits if wait.until is not None and wait.until <= now]:
        if isinstance(wait, HandlerWait):
            parking.time_out(tx, run, wait)
        elif wait.before_start:
            waits.close(tx, run, wait, "done")
            tx.then(debouncing.time_up, run, run.turn)
        else:
            kind, step = current(run)
            if run.paused and wait.type == "signal":
                kind.poke(tx, run, step, wait)  # A signal that was kept in time still wins.
            if wait in run.waits:
                kind.expire(tx, run, step, wait)
            return
    shelf.take_due(run, now)
    woken = [task for task in run.idle if task.due is not None and task.due <= now]
    if woken:
        run.idle = [task for task in run.idle if task.due is None or task.due > now]
    for task in woken:
        tasks.make_ready(tx, run, task)
    for task in run.ready:
        if task.due is not None and task.due <= now:
            funds.look_again(tx, task)
    if run.held_back:
        run.wake_at = None
        starts.proceed(tx, run)
    else:
        tasks.offer(tx, run)


def tick_record(tx: Tx, name: str) -> None:
    """Do whatever is due for this record."""
    record = tx.record_named(name)
    if record.value is not None and record.due is not None and record.due <= tx.now:
        (limits.expire if name.startswith(LIMIT.name) else schedules.fire)(tx, record)


def follow_clock(tx: Tx, name: str) -> float:
    """Bring back a record that a fast clock left in the future. Returns how far ahead it may rightly be closed."""
    record = tx.record_named(name)
    if name.startswith(BUDGET_LINE.name):
        return funding.follow_clock(tx, name)
    if not name.startswith(LIMIT.name):
        schedules.follow_clock(tx, record)
        return 0
    if period := limits.view(record).period:
        limits.follow_clock(tx, record, period)
    else:
        limits.reopen(tx, record)  # The next call to ask for a place closes it again if it must.
    return period or 0
