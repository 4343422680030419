"""How an attempt ends: success, retry, parking, handing back, or the death of its worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, NamedTuple

from msgspec import structs

from queuety_async.core.lifecycle import cleanup, endings, parking, shelf, tasks
from queuety_async.core.model import memos
from queuety_async.core.model.errors import AttemptError, Cause
from queuety_async.core.model.events import Attempted, AttemptOutcome
from queuety_async.core.model.kinds import call_of, current
from queuety_async.core.model.run import CLEANUP_ROLES, Run, Task
from queuety_async.core.model.spaces import ENDING
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.spending import budgets, forecasts, limits, usage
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
    """For `parked`, a list of `parking.Request`. For a function's call that `failed`, its stored exception."""
    error: AttemptError | None = None
    retry: bool = True
    delay: float | None = None
    totals: tuple[int, int] | None = None
    """Filled in on success: the run's transitions and cost, this attempt included."""
    cause: Cause | None = None
    """Set if the error is the engine's own."""
    changes: Sequence[memos.Change] = ()
    hung: bool = False
    """A thread of the attempt is still running. A second report comes when it has returned."""
    sure: bool = False
    """It is known whether any attempt has committed the task's transaction. If one has, the outcome is `ok`."""
    accepted: bool = False
    """Filled in: its result is the task's, so the task will not run again."""
    run_is_gone: bool = False
    """Filled in: the run was deleted, so nobody will ask for the result."""


def find(tx: Tx, claim: Claim) -> tuple[Run, Task] | None:
    """The claimed task, revoked or not, if the claim still stands."""
    run = tx.find(claim.run)
    task = run and (run.claimed.get(claim.task) or run.revoked.get(claim.task))
    if not run or not task or task.starts != claim.starts:
        return None
    if task.limits:
        limits.need_held(tx, [task])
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
        shelf.back_off(run, task)
    else:
        tasks.make_ready(tx, run, task)


def _let_go(tx: Tx, run: Run, task: Task) -> None:
    """The handler of a revoked task has stopped, so what waited for that can go on."""
    del run.revoked[task.id]
    for waiting in [each for each in run.idle if each.behind]:
        run.idle.remove(waiting)
        tasks.make_ready(tx, run, waiting)
        tx.then(tasks.offer, run)
    if task.role == "call" and run.body and not run.body.over:
        current(run)[0].stopped(tx, run, task)
    if run.outcome:
        tx.then(endings.clean_up, run)


def _crashed_too_often(task: Task, call: Call) -> str:
    return f"The process died {task.crashes} times while running {call.handler!r}, lately soon after it."


def _judged(task: Task, call: Call, report: Report) -> Report:
    """What the attempt comes to, given what the store knows and its worker may not."""
    if report.sure:
        task.unsure = 0
    if task.breach and not task.unsure:
        cause, message = Cause.BUDGET_EXCEEDED, task.breach
    elif task.stopping == "crash" and not task.unsure and report.outcome != "ok":
        cause, message = Cause.WORKER_CRASHED, _crashed_too_often(task, call)
    elif report.outcome != "crashed":
        return report
    elif task.crashes >= CRASHES_BEFORE_SUSPICION and not task.tried:
        return replace(report, outcome="released")  # It was still waiting for its trial.
    else:
        task.crashes += 1
        task.blames += task.on_trial
        if task.blames < BLAMES_BEFORE_FAILURE or task.crashes < CRASHES_BEFORE_FAILURE:
            return report
        if task.unsure:
            task.stopping = task.stopping or "crash"
            return report
        cause, message = Cause.WORKER_CRASHED, _crashed_too_often(task, call)
    error = AttemptError(cause.value, message, report.error.traceback if report.error else "")
    return replace(report, outcome="failed", output=None, retry=False, error=error, cause=cause)


def settle(tx: Tx, run: Run, task: Task, report: Report) -> None:
    if ENDING.name in run.data.spaces:  # Before a next step can begin.
        tx.then(endings.end_once_sure, run)
    if report.changes and may_store(run, task):
        memos.apply(run, task, report.changes)
    if task.limits and not report.hung:
        forecasts.note_end(tx, run, task, finished=report.outcome == "ok")
        limits.release(tx, run, task)
    if task.hung:  # Its attempt is in the journal already.
        _let_go(tx, run, task)
        return
    call, revoked = call_of(run, task), task.id in run.revoked
    report = report if revoked else _judged(task, call, report)
    outcome: AttemptOutcome = "revoked" if revoked else report.outcome
    place = (task.step, task.visit, task.role, task.branch)
    event = tx.log(run, Attempted, *place, call.handler, task.attempt, report.started_at, outcome, report.error, 0)
    cost = task.declared
    budgets.release(tx, run, task)
    if revoked:
        task.hung = report.hung
        task.superseded |= report.hung
        if not report.hung:
            _let_go(tx, run, task)
        return
    del run.claimed[task.id]
    if report.hung:
        run.revoked[task.id] = structs.replace(task, hung=True, superseded=True)
        task.limits = None
    if outcome != "ok":
        tx.then(tasks.offer, run)
    elif run.fan or run.ready:
        tasks.offer_soon(tx, run)
    if run.waits and (report.error or outcome == "ok"):
        parking.close_waits(tx, run, task)
    if outcome != "ok":
        _go_on_without_result(tx, run, task, call, report)
    elif task.role in CLEANUP_ROLES:
        run.data.drop(memos.space(task))
        cleanup.done(run, task, None)
        report.accepted = True
        tx.then(endings.clean_up, run)
    else:
        kind, step = current(run)
        cleanup.note_begun(run)
        kind.result(tx, run, step, task, report.output)
        # After the result: an output that is refused is not paid for, and a retry gets its `once` values.
        if len(run.data.spaces) > 1:
            run.data.drop(memos.space(task))
        if cost:
            budgets.charge(tx, run, cost, usage.OF_A_CALL, task.holds[0] if task.holds else None)
        event.cost_units = cost
        report.totals, report.accepted = (run.transitions, run.cost.spent), True
        if task.role == "branch":
            event.ops, run.data.ops = [*event.ops, *run.data.ops], []  # So that the timeline finds its output.


def _go_on_without_result(tx: Tx, run: Run, task: Task, call: Call, report: Report) -> None:
    task.tried = task.on_trial = False
    if report.outcome not in ("crashed", "released"):
        task.crashes = task.blames = 0
    if task.stopping == "cancel" and not task.unsure:
        if task.role == "call":
            parking.close_waits(tx, run, task)
            current(run)[0].stopped(tx, run, task)
        else:
            tasks.make_ready(tx, run, task)  # The run's ending drops it, and sees that its step had begun.
        return
    if report.outcome == "parked":
        parking.park(tx, run, task, report.output)
        return
    memos.forget_chunks(run, task)
    error, failures = report.error, task.attempt - task.forgiven
    if error is None:
        place = task.rank, task.since
        _try_again(tx, run, task, report.delay or 0)
        task.rank, task.since = place  # It keeps its place in line.
    elif report.retry and failures < (run.origin.max_attempts or call.max_attempts or run.definition.max_attempts):
        task.attempt += 1
        _try_again(tx, run, task, _backoff(tx, call, failures) if report.delay is None else report.delay)
    elif task.role in CLEANUP_ROLES:
        cleanup.done(run, task, error)
        tx.then(endings.clean_up, run)
    else:
        cleanup.note_begun(run)
        failure = Failure(run, report.cause or error.type, error.message, report.output)
        if report.cause is Cause.BUDGET_EXCEEDED and task.role != "call" and (task.breach or task.role != "guard"):
            raise failure  # For the whole run, whatever failures the step tolerates.
        kind, step = current(run)
        kind.failure(tx, run, step, task, failure)
