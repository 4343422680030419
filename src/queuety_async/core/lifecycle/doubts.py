"""Tasks with a transaction of their own, which may have committed although no report says so.

Such a task is not given up until a worker has looked for its receipt. It is marked as `stopping` instead: the attempt
in hand is interrupted, and any later one only looks. If the receipt is there, the task has succeeded.
"""

from __future__ import annotations

from collections.abc import Sequence

from queuety_async.core.lifecycle import tasks
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import ENDING
from queuety_async.core.model.tx import Tx


def unsure(run: Run) -> list[Task]:
    return [task for task in (*run.claimed.values(), *run.ready, *run.idle) if task.unsure]


def stop(tx: Tx, run: Run, doubtful: Sequence[Task]) -> None:
    for task in doubtful:
        task.stopping, task.free = "cancel", True
    tx.then(tasks.offer, run)


def put_off(tx: Tx, run: Run, ending: str) -> bool:
    """Whether the run's ending must wait. A function's body stops its own calls, and waits for each."""
    if run.outcome or run.body or not (doubtful := unsure(run)):
        return False
    if not run.data.has(ENDING):
        run.data.put(ENDING, "", ending)
    run.paused, run.deadline = False, None
    stop(tx, run, doubtful)
    return True


def give_up(run: Run) -> None:
    for task in unsure(run):
        task.unsure = 0
