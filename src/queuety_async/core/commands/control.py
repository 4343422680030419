"""Commands that steer a run from outside: cancel, pause, resume, retry and new limits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from queuety_async.core.lifecycle import attempts, doubts, endings, retries, tasks
from queuety_async.core.model import memos
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Paused, Resumed, Retried
from queuety_async.core.model.functions import ACCEPTED
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import HandlerWait
from queuety_async.core.spending import budgets
from queuety_async.core.steps.function import resuming, turns
from queuety_async.core.waiting import waits
from queuety_async.errors import InvalidTransition, WorkflowFinished


def observe(tx: Tx, run_id: int) -> Run | None:
    """Change nothing, but bring this process's view of a run up to date."""
    return tx.find(run_id)


def break_down(tx: Tx, run_id: int, message: str) -> None:
    """Fail a run that the engine could not advance, so that it does not hang."""
    if run := tx.find(run_id):
        endings.fail(tx, run, Cause.INTERNAL_ERROR, message)


def _live(tx: Tx, run_id: int, action: str) -> Run:
    run = tx.run(run_id)
    if run.outcome:
        raise WorkflowFinished(f"Workflow {run_id} is {run.outcome}, so it cannot be {action}.")
    return run


def cancel(tx: Tx, run_id: int, cascade: bool, force: bool = False) -> None:
    """With `cascade`, a completed run is left as it is and its descendants are cancelled."""
    if tx.run(run_id).outcome == "completed" and not cascade:
        raise WorkflowFinished(f"Workflow {run_id} is completed, so it cannot be cancelled.")
    if force:
        doubts.give_up(tx.run(run_id))
        endings.stop_body(tx, tx.run(run_id))
    endings.cancel(tx, run_id, cascade, True)


def pause(tx: Tx, run_id: int) -> None:
    run = _live(tx, run_id, "paused")
    if not run.paused:
        run.paused = True
        tx.log(run, Paused)
        _steer_parts(tx, run, paused=True)


def resume(tx: Tx, run_id: int) -> None:
    run = _live(tx, run_id, "resumed")
    if not run.paused:
        return
    run.paused = False
    tx.log(run, Resumed)
    _steer_parts(tx, run, paused=False)
    if run.held_back:
        run.wake_at = None
        endings.proceed_or_complete(tx, run)
        return
    for wait in run.waits:
        if not isinstance(wait, HandlerWait):
            tx.then(waits.poke, run, wait)
    tx.then(tasks.offer, run)


def _steer_parts(tx: Tx, run: Run, *, paused: bool) -> None:
    for part in [run.nested] if run.nested else endings.open_children(run):
        tx.then(_steer_nested, part, paused)


def _steer_nested(tx: Tx, run_id: int, paused: bool) -> None:
    if (nested := tx.find(run_id)) and not nested.outcome:
        (pause if paused else resume)(tx, run_id)


def set_limits(tx: Tx, run_id: int, limits: Mapping[str, int | None]) -> None:
    """A run that has ended may still own the cap over its live descendants."""
    run = tx.run(run_id)
    if run.outcome in ("completed", "cancelled") and not run.tree:
        raise WorkflowFinished(f"Workflow {run_id} is {run.outcome}, so its limits cannot be changed.")
    retries.change_limits(tx, run, limits)
    tx.then(tasks.offer, run)


def retry(
    tx: Tx, run_id: int, limits: Mapping[str, int | None], accepted: Sequence[str] = (), after_cleanup: bool = False
) -> None:
    """Take up the failed visit again, with what it had committed. A function that is stalled is tried again too.

    Changes can be accepted before that, because a parked run stalls only when it wakes, which may be months on.
    """
    run = tx.run(run_id)
    if (body := run.body) and (body.stalled or (accepted and not run.outcome)):
        retries.change_limits(tx, run, limits)
        _accept(run, accepted)
        body.refused_by, body.epoch = "", body.epoch + 1
        for task in run.ready:
            task.lane = ""
        for task in [task for task in run.claimed.values() if task.role == "turn"]:
            run.revoked[task.id] = run.claimed.pop(task.id)  # Its replay began without the acceptance, and would stall.
            turns.wake(tx, run)
        tx.log(run, Retried, run.step)
        tx.then(tasks.offer, run)
        return
    check_retry(tx, run, after_cleanup)
    retries.retry(tx, run, limits)
    _accept(run, accepted)


def check_retry(tx: Tx, run: Run, after_cleanup: bool) -> None:
    if run.outcome == "failed" and run.compensated:
        raise WorkflowFinished(f"Workflow {run.id} was compensated, so it cannot be retried. Dispatch a new run.")
    if run.outcome != "failed":
        error = WorkflowFinished if run.outcome else InvalidTransition
        raise error(f"Workflow {run.id} is {run.status}; only a failed run can be retried.")
    if not after_cleanup and (names := resuming.begun_since_failure(tx, run)):
        raise InvalidTransition(
            f"Workflow {run.id} began these after it had failed, and they may have undone its work: "
            f"{', '.join(dict.fromkeys(names))}. If it is safe to go on all the same, pass after_cleanup=True."
        )
    budgets.require_caps(tx, run.origin, "retried")


def _accept(run: Run, names: Sequence[str]) -> None:
    for name in names if run.body else ():
        run.data.put(ACCEPTED, name, run.body.operations if run.body else 0)


def retry_for_handler(tx: Tx, claim: attempts.Claim, child_id: int, since: float, by_hand: bool) -> None:
    """A handler that is being retried awaits a run. Take that up again if it is a child that had failed.

    A child with an idempotency key is retried only `by_hand`. If its work was undone, the next attempt starts anew.
    """
    run, task = attempts.require(tx, claim)
    child = tx.find(child_id)
    if not (child and child.parent == run.id and child.outcome == "failed" and task.id in run.claimed):
        return
    due = (child.ended_at or 0) <= since and (by_hand or child.origin.key is None)
    if due and not retries.take_up_again(tx, child, even_cancelled=False):
        stored = run.data.raw(memos.space(task)).items()
        started = [key for key, value in stored if key.startswith(memos.OWN) and value == b"[%d]" % child_id]
        memos.apply(run, task, map(memos.Change, started))
