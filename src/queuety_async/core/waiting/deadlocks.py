"""Finding a handler that waits for a run which needs what it holds: part of a shared limit, or funds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER
from queuety_async.core.model.records import LIMIT
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import AWAITED, Space
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import budgets, limits, periods
from queuety_async.core.waiting import dependencies

_SEARCHED = 1000
"""Past this many runs, the search for a competitor gives up and assumes one."""


class Answer(NamedTuple):
    stuck_at: str | None = None
    """The limit that keeps the wait from ever ending."""
    ask_again: bool = False


def _space(task: Task) -> Space[list[int]]:
    return AWAITED[f"{task.id}:{task.starts}"]


def note_awaited(tx: Tx, run: Run, task: Task, awaited: Sequence[int]) -> Answer:
    """The handler now waits for these runs."""
    reserving = bool(task.reserved and (run.tree or run.origin.caps or run.origin.budgets))
    if awaited:
        budgets.pin_for_awaited(tx, run, task, reservations=reserving and _reaches_competitor(tx, run, task, awaited))
    else:
        budgets.stop_waiting(tx, run, task)
    stuck_at = None
    if awaited:
        run.data.put(_space(task), "", [*awaited])
        limits.note_waiting(tx, run, task)
        if task.limits:
            full = _limits_in_the_way(tx, awaited)
            stuck_at = next((name for name in task.limits if name in full), None)
    if stuck_at or not awaited:
        run.data.drop(_space(task))  # In this commit, so that the other holders go on waiting.
    return Answer(stuck_at, bool(task.limits or reserving))


def _reaches_competitor(tx: Tx, run: Run, task: Task, awaited: Sequence[int]) -> bool:
    """Whether these runs, or those they wait for, may need the task's reservations."""
    frontier, seen = {*awaited}, {run.id, *awaited}
    while frontier:
        tx.need(frontier)
        others = [*filter(None, map(tx.find, frontier))]
        if any(not other.finished and budgets.competes(tx, run, task, other) for other in others):
            return True
        frontier = {target for other in others for target in _awaited_by(other)} - seen
        seen |= frontier
        if len(seen) > _SEARCHED:
            return True
    return False


def _awaited_by(run: Run) -> list[int]:
    by_handlers = (run.data.get(_space(task)) or () for task in run.claimed.values())
    return [*(dependencies.awaited(run) if run.waits else ()), *chain.from_iterable(by_handlers)]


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
        if not (dependencies.blocking_wait(run) or dependencies.body_is_blocked(run)):
            return None
        blockers.update(dependencies.awaited(run))
    for task in run.claimed.values():
        if awaited := run.data.get(_space(task)):
            blockers.update(awaited)
        elif (budget := periods.held_against(tx, run, task)) and (holders := limits.waiting_holders(budget)):
            full.add(budget.name)
            blockers.update(holders)
        else:
            return None
    for task in () if 0 < run.width <= len(run.claimed) else run.ready:
        name = task.lane and lanes.route(task.lane).limit
        if not name or not name.startswith(LIMIT.name) or tx.record_named(name).closed_until != NEVER:
            return None
        if not (holders := limits.waiting_holders(tx.record_named(name))):
            return None
        full.add(name)
        blockers.update(holders)
    return blockers
