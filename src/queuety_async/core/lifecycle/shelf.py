"""Tasks that back off, when a run has many: they move to its data, because every commit rewrites the header.

The one that is due first always stays in `run.idle`, so the header still tells whether and when the run must wake.
"""

from __future__ import annotations

import bisect
from typing import Final

from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import declare
from queuety_async.core.model.waits import HandlerWait

SHELF: Final = declare("shelf", Task, "visit")
"""With keys that sort by when they are due."""

_IN_THE_HEADER = 16


def _key(due: float, task_id: int | str) -> str:
    return f"{due:018.6f}:{task_id}"


def back_off(run: Run, task: Task) -> None:
    run.idle.append(task)
    if len(run.idle) > _IN_THE_HEADER:
        waiting = {wait.task for wait in run.waits if isinstance(wait, HandlerWait)}
        plain = [each for each in run.idle if not each.unsure and each.id not in waiting]
        timed = sorted((each.due, each.id, each) for each in plain if each.due)
        for due, task_id, later in timed[_IN_THE_HEADER:]:
            run.idle.remove(later)
            run.data.put(SHELF, _key(due, task_id), later)


def _take(run: Run, keys: list[str]) -> None:
    for key in keys:
        if task := run.data.get(SHELF, key):
            run.idle.append(task)
        run.data.pop(SHELF, key)


def take_due(run: Run, now: float) -> None:
    """Bring back those that are due, and the next."""
    if run.data.has(SHELF):
        keys = sorted(run.data.raw(SHELF))
        _take(run, keys[: bisect.bisect(keys, _key(now, "~")) + 1])


def take_all(run: Run) -> None:
    _take(run, [*run.data.raw(SHELF)])


def idle(run: Run) -> list[Task]:
    """All of a run's idle tasks."""
    return [*run.idle, *run.data.all(SHELF).values()]


def count_idle(run: Run) -> int:
    return len(run.idle) + run.data.count(SHELF)
