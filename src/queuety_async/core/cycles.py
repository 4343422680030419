"""Finding waits between runs that can never resolve."""

from __future__ import annotations

from collections import defaultdict

from queuety_async.core import dependencies
from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Failure, Tx


def blocking_wait(run: Run) -> Wait | None:
    """The run's wait on other runs, if nothing but those runs can end it."""
    wait = run.waits[0] if run.waits else None
    return wait if wait and wait.type == "workflow" and wait.until is None and run.deadline is None else None


def check(tx: Tx, run: Run, wait: Wait) -> None:
    """Fail the run if its wait depends on itself and no ending of any other run could release it."""
    if blocking_wait(run) is not wait:
        return
    lacking: dict[int, int] = {}  # For each blocked run, how many more of its targets must be able to end.
    waiters = defaultdict(list)
    free = []
    seen = {run.id}
    frontier = [run.id]
    while frontier:
        tx.need(frontier)
        reached, frontier = frontier, []
        for run_id in reached:
            other = tx.find(run_id)
            blocked = other and blocking_wait(other)
            if not other or not blocked or dependencies.verdict(blocked) is not None:
                free.append(run_id)
                continue
            open_targets = dependencies.open_targets(other)
            lacking[run_id] = len(open_targets) if blocked.mode == "settled" else blocked.needed - blocked.succeeded
            for target in open_targets:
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
        raise Failure(run, "DependencyFailed", f"Workflows {stuck} wait for each other in a cycle.")
    for run_id in lacking:
        tx.runs[run_id].waits[0].looped = True
