"""Waits on other runs. A waiter is listed in each run it awaits, and both sides change in one commit,
so an ending cannot slip past a waiter that is just registering."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from queuety_async.core.model.errors import Cause
from queuety_async.core.model.functions import AWAITING
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import OUTCOMES, TARGETS, WATCHERS, Ending
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import BodyRuns, RunsWait
from queuety_async.core.waiting import waits
from queuety_async.definition.enums import WaitMode


def targets(run: Run) -> list[int]:
    return run.data.get(TARGETS) or []


def open_targets(run: Run) -> list[int]:
    """The awaited runs that have yet to finish."""
    done = run.data.raw(OUTCOMES)
    return [target for target in targets(run) if str(target) not in done]


def awaited(run: Run) -> list[int]:
    """As `open_targets`, also for a function."""
    return run.data.ids(AWAITING) if run.body else open_targets(run)


def outcomes(run: Run) -> dict[int, Ending]:
    return {int(key): ending for key, ending in run.data.all(OUTCOMES).items()}


def note(run: Run, wait: RunsWait, target_id: int, target: Run | None) -> None:
    """Count a target's outcome, or take it back if the target has been given something to do again."""
    key = str(target_id)
    if previous := run.data.get(OUTCOMES, key):
        wait.succeeded -= previous.how == "completed"
        wait.failed -= previous.how != "completed"
    if target and not target.finished:
        run.data.pop(OUTCOMES, key)
        return
    ending = Ending(target.ended_at or 0, target.outcome or "unknown") if target else Ending(0, "unknown")
    wait.succeeded += ending.how == "completed"
    wait.failed += ending.how != "completed"
    run.data.put(OUTCOMES, key, ending)


def watch(
    tx: Tx,
    run: Run,
    ids: Sequence[int],
    mode: WaitMode,
    timeout: float | None = None,
    quorum: int | None = None,
    kind: type[RunsWait] = RunsWait,
) -> RunsWait:
    """Open a wait on these runs, which the caller must have asked `tx.need` for."""
    if run.id in ids:
        raise Failure(run, Cause.DEPENDENCY_FAILED, f"Workflow {run.id} cannot wait for itself.")
    needed = {"all": len(ids), "any": 1, "quorum": quorum or 0, "settled": 0}[mode]
    run.data.drop(OUTCOMES)
    run.data.put(TARGETS, "", [*ids])
    wait = waits.open_wait(tx, run, kind(mode, needed, len(ids)), timeout, ids)
    chained = False
    for target_id in ids:
        target = tx.find(target_id)
        if target is None or target.finished:
            note(run, wait, target_id, target)
        if target:
            # Listed even in a run that has finished, so that purging spares it while this one lives.
            target.data.put(WATCHERS, str(run.id), wait.token)
            chained = chained or blocking_wait(target) is not None
    tx.then(waits.poke, run, wait)
    if chained and run.data.has(WATCHERS):
        tx.then(check_cycle, run, wait)
    return wait


def verdict(wait: RunsWait) -> bool | None:
    """Whether the wait is satisfied, has failed, or (`None`) must go on."""
    if wait.mode == "settled":
        return wait.succeeded + wait.failed == wait.total or None
    if wait.succeeded >= wait.needed:
        return True
    return False if wait.total - wait.failed < wait.needed else None


def failure(tx: Tx, run: Run, wait: RunsWait) -> Failure:
    failed = [(target, ending.how) for target, ending in outcomes(run).items() if ending.how != "completed"]
    tx.need(target for target, _ in failed[:20])
    causes = []
    for target_id, how in failed[:20]:
        target = tx.find(target_id)
        error = f" ({target.error.type}: {target.error.message:.300})" if target and target.error else ""
        detail = {"failed": error, "unknown": " (it was deleted, or never existed)"}.get(how, "")
        causes.append(f"workflow {target_id} is {how}{detail}")
    if len(failed) > 20:
        causes.append(f"and {len(failed) - 20} more")
    listing = ": " + ", ".join(causes) if causes else ""
    message = f"{wait.needed} of the {wait.total} awaited workflows must complete, which is out of reach{listing}."
    return Failure(run, Cause.DEPENDENCY_FAILED, message)


def blocking_wait(run: Run) -> RunsWait | None:
    """The run's wait on other runs, if nothing but those runs can end it."""
    wait = run.waits[0] if run.waits else None
    return wait if isinstance(wait, RunsWait) and wait.until is None and run.deadline is None else None


def body_is_blocked(run: Run) -> bool:
    """Whether the run is a function that, apart from its calls, waits for other runs and for nothing else."""
    return len(run.waits) == 1 and isinstance(run.waits[0], BodyRuns) and run.deadline is None


def check_cycle(tx: Tx, run: Run, wait: RunsWait) -> None:
    """Fail the run if its wait depends on itself and no ending of any other run could release it."""
    if blocking_wait(run) is not wait:
        return
    lacking: dict[int, int] = {}  # For each blocked run, how many more of its targets must be able to end.
    waiters = defaultdict(list)
    blocked_at = []
    free = []
    seen = {run.id}
    frontier = [run.id]
    while frontier:
        tx.need(frontier)
        reached, frontier = frontier, []
        for run_id in reached:
            other = tx.find(run_id)
            blocked = other and blocking_wait(other)
            if not other or not blocked or verdict(blocked) is not None:
                free.append(run_id)
                continue
            blocked_at.append(blocked)
            remaining = open_targets(other)
            lacking[run_id] = len(remaining) if blocked.mode == "settled" else blocked.needed - blocked.succeeded
            for target in remaining:
                waiters[target].append(run_id)
                if target not in seen:
                    seen.add(target)
                    frontier.append(target)
    if run.id not in waiters:
        return
    for run_id in free:
        for waiter in waiters[run_id]:
            lacking[waiter] -= 1
            if lacking[waiter] == 0:
                free.append(waiter)
    if lacking[run.id] > 0:
        stuck = ", ".join(str(run_id) for run_id in sorted(i for i, count in lacking.items() if count > 0)[:20])
        raise Failure(run, Cause.DEPENDENCY_FAILED, f"Workflows {stuck} wait for each other in a cycle.")
    for blocked in blocked_at:
        blocked.looped = True
