"""A body's calls as tasks.

Of the calls that have the same task and options, only the first that has not begun is a task. The others wait in a
line behind it, so a wide `gather` keeps the header small, and a call that is held back holds back no other kind.
"""

from __future__ import annotations

from typing import Final

from queuety_async.core.lifecycle import doubts, parking, shelf, tasks
from queuety_async.core.model.functions import CANCELLED, OPERATIONS, Operation
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import declare
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import budgets

NEXT: Final = declare("next", int, "visit")
"""For a call in a line, the one behind it."""
TAILS: Final = declare("tails", int, "visit")

_MOST_LINES = 64
"""Any further kinds of call share one line."""


def _add(tx: Tx, run: Run, number: int, operation: Operation, line: str) -> Task:
    task = tasks.add(tx, run, "call", number)
    task.call, task.free, task.line = operation.call, operation.free, line
    return task


def enqueue(tx: Tx, run: Run, calls: list[tuple[int, Operation]]) -> None:
    heads = {task.line: task.index for task in run.ready if task.call and not task.starts} if run.ready else {}
    tails: dict[str, int] = {}
    for number, operation in calls:
        line = operation.call if operation.call in heads or len(heads) < _MOST_LINES else ""
        if line in heads:
            run.data.put(NEXT, str(tails.get(line) or max(run.data.get(TAILS, line) or 0, heads[line])), number)
            tails[line] = number
        elif not _add(tx, run, number, operation, line).behind:
            heads[line] = number
    for line, number in tails.items():
        run.data.put(TAILS, line, number)


def follower(tx: Tx, run: Run, task: Task) -> Task | None:
    """The task has left the head of its line."""
    key = str(task.index)
    while number := run.data.get(NEXT, key):
        run.data.pop(NEXT, key)
        key = str(number)
        operation = None if key in run.data.raw(CANCELLED) else run.data.get(OPERATIONS, key)
        if operation and not (added := _add(tx, run, number, operation, task.line)).behind:
            return added
    return None


def cancel(tx: Tx, run: Run, numbers: set[int]) -> set[int]:
    """Returns those of the calls whose handlers are still running, or may have committed a transaction."""
    if doubtful := [task for task in doubts.unsure(run) if task.call and task.index in numbers]:
        doubts.stop(tx, run, doubtful)
        numbers = numbers - {task.index for task in doubtful}
    shelf.take_all(run)
    running = [task for task in run.claimed.values() if task.call and task.index in numbers]
    waiting = [task for task in (*run.ready, *run.idle) if task.call and task.index in numbers]
    for task in (*running, *waiting):
        budgets.release(tx, run, task, stopped=False)
        parking.close_waits(tx, run, task)
    for task in running:
        run.revoked[task.id] = run.claimed.pop(task.id)
    run.ready, run.idle = ([task for task in held if task not in waiting] for held in (run.ready, run.idle))
    for task in waiting:
        if not task.starts:
            follower(tx, run, task)
    return {task.index for task in (*running, *doubtful)}
