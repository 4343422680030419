"""Finding functions that wait for each other's results, and for nothing else."""

from __future__ import annotations

from queuety_async.core.model.errors import Cause
from queuety_async.core.model.functions import AWAITING, CANCELLED, INPUTS, OPERATIONS
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import WATCHERS
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.waiting import dependencies

_SEARCHED = 1000
"""Past this many runs, the search gives up and takes one of them to be able to end."""


def _awaits_only_runs(run: Run) -> bool:
    if not run.body or run.outcome or run.claimed or run.ready or run.idle or run.revoked:
        return False
    caught_up = run.body.seen == run.data.count(INPUTS)
    return caught_up and dependencies.body_is_blocked(run) and run.data.count(AWAITING) <= _SEARCHED


def _has_unsettled(run: Run) -> bool:
    """Whether it has begun an operation that this transaction has yet to carry out."""
    settled = {given.operation for given in run.data.all(INPUTS).values() if given.kind != "signal"}
    settled.update(run.data.ids(CANCELLED), *run.data.all(AWAITING).values())
    operations = run.data.all(OPERATIONS).items()
    return any(each.kind in ("await", "child", "command") and int(key) not in settled for key, each in operations)


def check_soon(tx: Tx, run: Run) -> None:
    if run.data.has(WATCHERS) and _awaits_only_runs(run):
        tx.then(_check, run)


def _check(tx: Tx, run: Run) -> None:
    blocked: dict[int, Run] = {}
    left, returns = [run.id], False
    while left:
        other = tx.find(left.pop())
        if other is None or len(blocked) > _SEARCHED:
            return
        if other.id in blocked:
            returns = returns or other is run
            continue
        blocked[other.id] = other
        wait = dependencies.blocking_wait(other)
        if not (_awaits_only_runs(other) or (wait and dependencies.verdict(wait) is None)):
            return
        left += dependencies.awaited(other)
    if returns and not any(map(_has_unsettled, blocked.values())):
        listed = ", ".join(map(str, sorted(blocked)[:20]))
        raise Failure(run, Cause.DEPENDENCY_FAILED, f"Workflows {listed} wait for each other in a cycle.")
