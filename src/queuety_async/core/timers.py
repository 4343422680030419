"""What happens when a time comes: deadlines, timeouts, retries and records that are due."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.core import flow, limits, schedules, signals, tasks, waits
from queuety_async.core.kinds import current
from queuety_async.core.records import Record
from queuety_async.core.run import Run
from queuety_async.core.tx import Tx

R = TypeVar("R")


def overdue(tx: Tx, run: Run) -> bool:
    """Whether a deadline or a signal's timeout has passed that no worker has acted on yet."""
    times = [run.deadline, *(wait.until for wait in run.waits if wait.type == "signal")]
    return not tx.in_time and any(time is not None and time <= tx.now for time in times)


def in_time(tx: Tx, command: Callable[..., R], *args: Any) -> R:
    """Run a command that has already waited for one tick: whatever is overdue now fell due after it was sent."""
    tx.in_time = True
    try:
        return command(tx, *args)
    finally:
        tx.in_time = False


def tick(tx: Tx, run_id: int, even_paused: bool = False) -> None:
    """Command: do whatever is due in this run."""
    run = tx.find(run_id)
    if run is None:
        return
    now = tx.now
    if run.deadline is not None and run.deadline <= now:
        message = f"The run did not complete within {run.definition.deadline:g} s."
        flow.fail(tx, run, "DeadlineExceeded", message, overdue=True)
        return
    if run.paused and not even_paused:
        return
    for wait in [wait for wait in run.waits if wait.until is not None and wait.until <= now]:
        if wait.task is not None:
            signals.time_out_task(tx, run, wait)
        elif wait.before_start:
            waits.close(tx, run, wait, "done")
            flow.proceed(tx, run)
        else:
            kind, step = current(run)
            if run.paused and wait.type == "signal":
                kind.poke(tx, run, step, wait)  # A signal that was kept in time still wins.
            if wait in run.waits:
                kind.expire(tx, run, step, wait)
            return
    woken = [task for task in run.idle if task.due is not None and task.due <= now]
    if woken:
        run.idle = [task for task in run.idle if task.due is None or task.due > now]
    for task in woken:
        tasks.make_ready(tx, run, task)
    if run.held_back:
        run.wake_at = None
        flow.proceed(tx, run)
    else:
        tasks.offer(tx, run)


def tick_record(tx: Tx, name: str) -> None:
    """Command: do whatever is due for this record."""
    record = tx.record(name)
    if record.value is not None and record.due is not None and record.due <= tx.now:
        act: Callable[[Tx, Record], None] = limits.expire if name.startswith(limits.PREFIX) else schedules.fire
        act(tx, record)
