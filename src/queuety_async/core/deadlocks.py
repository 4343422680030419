"""Finding a handler that waits for a run which needs the very place it holds in a concurrency limit."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from queuety_async.core import attempts, budgets, cycles, dependencies, lanes, limits
from queuety_async.core.attempts import Claim
from queuety_async.core.data import SCRATCH
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx


def _space(task: Task) -> str:
    return f"{SCRATCH}awaited:{task.id}:{task.starts}"


def note_awaited(tx: Tx, claim: Claim, awaited: Sequence[int]) -> str | None:
    """Command: the handler now waits for these runs. If that can never end, it is told which limit is in the way."""
    found = attempts.find(tx, claim)
    if not found:
        return None
    run, task = found
    if task.id in run.claimed:
        budgets.pin_for_awaited(tx, run, task, awaited)
    stuck_at = None
    if awaited:
        run.data.put(_space(task), "", to_json(awaited))
        limits.note_waiting(tx, run, task)
        if task.limits:
            full = _limits_in_the_way(tx, awaited)
            stuck_at = next((name for name, _ in task.limits if name in full), None)
    if stuck_at or not awaited:
        run.data.drop(_space(task))  # In this commit, so that the other holders go on waiting.
    return stuck_at


def _limits_in_the_way(tx: Tx, awaited: Sequence[int]) -> set[str]:
    """The full limits that these runs wait for, however indirectly. None if any run on the way can still move."""
    reached, seen = [*awaited], {*awaited}
    full: set[str] = set()
    loaded = 0
    for index, run_id in enumerate(reached):
        if index == loaded:  # In doubling pages, because the first run that can move ends the search.
            loaded = min(2 * index + 1, len(reached))
            tx.need(reached[index:loaded])
        run = tx.find(run_id)
        blockers = run and _blockers(tx, run, full)
        if not blockers:
            return set()
        reached += blockers - seen
        seen |= blockers
    return full


def _blockers(tx: Tx, run: Run, full: set[str]) -> set[int] | None:
    """The runs of which one must move before this one can, if there is no other way. Adds to the limits in `full`."""
    if run.paused or run.idle or run.revoked or run.wake_at is not None:
        return None
    blockers: set[int] = set()
    if run.waits:
        if not cycles.blocking_wait(run):
            return None
        blockers.update(dependencies.open_targets(run))
    for task in run.claimed.values():
        if not (awaited := run.data.get(_space(task), "")):
            return None
        blockers.update(from_json(awaited))
    for task in () if 0 < run.width <= len(run.claimed) else run.ready:
        name = task.lane and lanes.route(task.lane).limit
        if not name or not (holders := limits.waiting_holders(tx.record(name))):
            return None
        full.add(name)
        blockers.update(holders)
    return blockers
