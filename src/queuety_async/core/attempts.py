"""How an attempt ends: success, retry, parking, handing back, or the death of its worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, NamedTuple

from queuety_async.core import budgets, cleanup, limits, memos, signals, tasks
from queuety_async.core.kinds import current
from queuety_async.core.run import CLEANUP_ROLES, Run, Task
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.steps import Call
from queuety_async.errors import ClaimLost

CRASHES_BEFORE_SUSPICION: Final = 2
CRASHES_BEFORE_FAILURE: Final = 10
"""Fewer are put down to hard deploys, or to whatever ran beside the task."""
BLAMES_BEFORE_FAILURE: Final = 3
LONGEST_BACKOFF: Final = 300.0


class Claim(NamedTuple):
    """One start of one task. Whatever an attempt writes carries it, and is refused once it is stale."""

    run: int
    task: int
    starts: int


@dataclass(slots=True)
class Report:
    outcome: Literal["ok", "failed", "parked", "released", "crashed"]
    started_at: float | None = None
    output: Any = None
    """For `parked`, a list of `signals.Request`."""
    error: tuple[str, str, str] | None = None
    """Type, message and traceback."""
    retry: bool = True
    delay: float | None = None
    totals: tuple[int, int] | None = None
    """Filled in on success: the run's transitions and cost, this attempt included."""
    over_budget: bool = False
    """The error is the engine's own `BudgetExceeded`, which fails the whole run."""
    changes: Sequence[memos.Change] = ()
    hung: bool = False
    """A thread of the attempt is still running. A second report comes when it has returned."""


def find(tx: Tx, claim: Claim) -> tuple[Run, Task] | None:
    """The claimed task, revoked or not, if the claim still stands."""
    run = tx.find(claim.run)
    task = run and (run.claimed.get(claim.task) or run.revoked.get(claim.task))
    if not run or not task or task.starts != claim.starts:
        return None
    if task.limits:
        tx.need_records(name for name, _ in task.limits)
    return run, task


def require(tx: Tx, claim: Claim) -> tuple[Run, Task]:
    found = find(tx, claim)
    if found is None:
        raise ClaimLost(f"This attempt at workflow {claim.run} has ended or was taken over.")
    return found


def may_store(run: Run, task: Task) -> bool:
    """A cancelled attempt may still save its work, until a later one could have stored something of its own."""
    gone_on = task.superseded or task.visit != run.visit or run.outcome in (None, "completed")
    return not (gone_on and task.id in run.revoked)


def note_progress(task: Task, reached: int) -> None:
    """An attempt that gets further than any before it starts the counts of failures and crashes again."""
    if reached > task.furthest:
        task.furthest, task.forgiven = reached, task.attempt - 1
        task.crashes = task.blames = 0


def put_on_trial(tx: Tx, claim: Claim, on_trial: bool) -> None:
    """Command: a suspect's handler is about to begin, or has come through its trial."""
    _, task = require(tx, claim)
    task.tried, task.on_trial = True, on_trial
    task.blames *= on_trial


def report(tx: Tx, claim: Claim, result: Report, frees_slot: bool = True) -> None:
    """Command: an attempt of this process has ended."""
    found = find(tx, claim)
    tx.slots.free += frees_slot
    if found:
        _settle(tx, *found, result)


def recover(tx: Tx, run_id: int, worker: str) -> None:
    """Command: take back what a dead worker held in this run."""
    if run := tx.find(run_id):
        held = [task for task in (*run.claimed.values(), *run.revoked.values()) if task.worker == worker]
        tx.need_records(name for task in held for name, _ in task.limits or ())
        for task in held:
            tx.then(report, Claim(run_id, task.id, task.starts), Report("crashed"), False)


def _backoff(tx: Tx, call: Call, failures: int) -> float:
    match call.backoff:
        case "exponential":
            return min(LONGEST_BACKOFF, 2.0 ** min(failures - 1, 16)) * tx.random.uniform(0.8, 1.0)
        case "linear":
            return min(LONGEST_BACKOFF, failures)
        case tuple(delays):
            return delays[min(failures, len(delays)) - 1]
        case seconds:
            return seconds


def _try_again(tx: Tx, run: Run, task: Task, delay: float) -> None:
    if delay > 0:  # It may come to stand behind a thread after that.
        task.due = tx.now + delay
        run.idle.append(task)
    else:
        tasks.make_ready(tx, run, task)


def _let_go(tx: Tx, run: Run, task: Task) -> None:
    """The handler of a revoked task has stopped, so what waited for that can go on."""
    del run.revoked[task.id]
    for waiting in [each for each in run.idle if each.behind] if task.hung else ():
        run.idle.remove(waiting)
        tasks.make_ready(tx, run, waiting)
        tx.then(tasks.offer, run)
    if run.outcome:
        tx.then(cleanup.advance, run)


def _settle(tx: Tx, run: Run, task: Task, result: Report) -> None:
    call = tasks.call_of(run, task)
    outcome: str = result.outcome
    error, retry, over_budget = result.error, result.retry, result.over_budget
    revoked = task.id in run.revoked
    if result.changes and may_store(run, task):
        memos.apply(run, task, result.changes)
    if task.limits and not result.hung:
        limits.release(tx, run, task)
    if revoked:
        outcome = "revoked"
    elif task.breach:
        outcome, retry, error = "failed", False, ("BudgetExceeded", task.breach, error[2] if error else "")
        over_budget = True
    elif outcome == "crashed" and task.crashes >= CRASHES_BEFORE_SUSPICION and not task.tried:
        outcome = "released"  # It was still waiting for its trial.
    elif outcome == "crashed":
        task.crashes += 1
        task.blames += task.on_trial
        if task.blames >= BLAMES_BEFORE_FAILURE and task.crashes >= CRASHES_BEFORE_FAILURE:
            message = f"The process died {task.crashes} times while running {call.handler!r}, lately soon after it."
            outcome, retry, error = "failed", False, ("WorkerCrashed", message, "")
    if task.hung:  # Its attempt is in the journal already.
        _let_go(tx, run, task)
        return
    place = (task.step, task.visit, task.role, task.index if task.role == "branch" else None)
    event = tx.log(run, "attempt", *place, call.handler, task.attempt, result.started_at, outcome, error, 0)
    if revoked:
        tasks.release_funds(tx, run, task)
        task.hung = result.hung
        task.superseded |= result.hung
        if not result.hung:
            _let_go(tx, run, task)
        return

    cost = task.held
    tasks.release_funds(tx, run, task)
    del run.claimed[task.id]
    if result.hung:
        run.revoked[task.id] = replace(task, hung=True, superseded=True)
        task.limits = None
    if run.fan or run.ready or outcome != "ok":
        tx.then(tasks.offer, run)
    if run.waits and (error or outcome == "ok"):
        signals.close_waits(tx, run, task)
    if outcome == "ok":
        if task.role in CLEANUP_ROLES:
            run.data.drop(memos.space(task))
            cleanup.done(tx, run, task, None)
            return
        kind, step = current(run)
        cleanup.note_begun(run)
        kind.result(tx, run, step, task, result.output)
        # After the result: an output that is refused is not paid for, and a retry gets its `once` values.
        if len(run.data.spaces) > 1:
            run.data.drop(memos.space(task))
        budgets.post(tx, run, cost)
        event[-1] = cost
        result.totals = (run.transitions, run.cost.spent)
        if task.role == "branch":
            event[2], run.data.ops = [*event[2], *run.data.ops], []  # So that the timeline finds its output.
        return
    task.tried = task.on_trial = False
    if outcome != "crashed" and outcome != "released":
        task.crashes = task.blames = 0
    if outcome == "parked":
        signals.park(tx, run, task, result.output)
        return
    memos.forget_chunks(run, task)
    failures = task.attempt - task.forgiven
    if error is None:
        rank = task.rank
        _try_again(tx, run, task, result.delay or 0)
        task.rank = rank  # It keeps its place in line.
    elif retry and failures < (run.origin.max_attempts or call.max_attempts or run.definition.max_attempts):
        task.attempt += 1
        _try_again(tx, run, task, _backoff(tx, call, failures) if result.delay is None else result.delay)
    elif task.role in CLEANUP_ROLES:
        cleanup.done(tx, run, task, error)
    else:
        cleanup.note_begun(run)
        if over_budget and (task.breach or task.role != "guard"):
            raise Failure(run, error[0], error[1])
        kind, step = current(run)
        kind.failure(tx, run, step, task, error[0], error[1])
