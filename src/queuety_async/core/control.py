"""Commands that steer a run from outside: cancel, pause, resume, retry and new limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Final

from queuety_async.core import attempts, budgets, cleanup, dependencies, dispatch, flow, memos, tasks, waits
from queuety_async.core.data import SCRATCH
from queuety_async.core.run import Ledger, Run
from queuety_async.core.tx import Tx
from queuety_async.definition.handlers import present_definition
from queuety_async.definition.steps import WaitForRuns
from queuety_async.errors import ClaimLost, InvalidTransition, WorkflowFinished

CALLED_OFF: Final = SCRATCH + "called_off"
"""Present if the run's nested run was cancelled only because this one was."""
_CASCADED: Final = "cascaded"


def observe(tx: Tx, run_id: int) -> Run | None:
    """Command: change nothing, but bring this process's view of a run up to date."""
    return tx.find(run_id)


def put_record(tx: Tx, name: str, value: object) -> None:
    """Command: replace a record, or delete it with `None`."""
    tx.record(name).value = value


def break_down(tx: Tx, run_id: int, message: str) -> None:
    """Command: fail a run that the engine could not advance, so that it does not hang."""
    if run := tx.find(run_id):
        flow.fail(tx, run, "InternalError", message)


def _live(tx: Tx, run_id: int, action: str) -> Run:
    run = tx.run(run_id)
    if run.outcome:
        raise WorkflowFinished(f"Workflow {run_id} is {run.outcome}, so it cannot be {action}.")
    return run


def cancel(tx: Tx, run_id: int, cascade: bool) -> None:
    """Command. With `cascade`, a completed run is left as it is and its descendants are cancelled."""
    if tx.run(run_id).outcome == "completed" and not cascade:
        raise WorkflowFinished(f"Workflow {run_id} is completed, so it cannot be cancelled.")
    cancel_quietly(tx, run_id, cascade, True)


def cancel_quietly(tx: Tx, run_id: int, cascade: bool, even_failed: bool) -> None:
    run = tx.find(run_id)
    if run is None:
        return
    if not run.outcome or (run.outcome == "failed" and even_failed):
        flow.end(tx, run, "cancelled")
    if cascade:
        if run.revoked:
            run.data.put(_CASCADED, "", b"1")
        for child in dispatch.offspring(run):
            tx.then(cancel_quietly, child, True, True)


def unless_cascaded(
    command: Callable[[Tx, Sequence[dispatch.Order], int | None], list[int]],
    task_id: int,
    tx: Tx,
    orders: Sequence[dispatch.Order],
    parent_id: int | None,
) -> list[int]:
    """Command: dispatch for a handler, unless a cascade has cancelled it and would miss these children."""
    parent = tx.find(parent_id) if parent_id else None
    if parent and _CASCADED in parent.data.spaces and task_id not in parent.claimed:
        raise ClaimLost(f"Workflow {parent.id} was cancelled with its descendants, so it can start no more.")
    return command(tx, orders, parent_id)


def pause(tx: Tx, run_id: int) -> None:
    """Command."""
    run = _live(tx, run_id, "paused")
    if not run.paused:
        run.paused = True
        tx.log(run, "paused")
        if run.nested:
            tx.then(_steer_nested, run.nested, True)


def resume(tx: Tx, run_id: int) -> None:
    """Command."""
    run = _live(tx, run_id, "resumed")
    if not run.paused:
        return
    run.paused = False
    tx.log(run, "resumed")
    if run.nested:
        tx.then(_steer_nested, run.nested, False)
    if run.held_back:
        run.wake_at = None
        flow.proceed(tx, run)
        return
    for wait in run.waits:
        if wait.task is None and not wait.before_start:
            tx.then(waits.poke, run, wait)
    tx.then(tasks.offer, run)


def _steer_nested(tx: Tx, run_id: int, paused: bool) -> None:
    if (nested := tx.find(run_id)) and not nested.outcome:
        (pause if paused else resume)(tx, run_id)


def _change_limits(tx: Tx, run: Run, limits: Mapping[str, int | None]) -> None:
    if limits.get(budgets.TREE_LIMIT) and not run.tree:
        if dispatch.CHILDREN in run.data.spaces:
            raise InvalidTransition(
                f"Workflow {run.id} started children without a tree cap, so a cap could not cover them. "
                "Dispatch it with max_tree_cost_units, which can then be changed."
            )
        run.tree = Ledger(run.cost.spent, run.cost.held, run.cost.reserved, run.cost.pinned)
    if limits:
        run.limits = {name: value for name, value in {**run.limits, **limits}.items() if value is not None}
        tx.log(run, "limits", run.limits)


def set_limits(tx: Tx, run_id: int, limits: Mapping[str, int | None]) -> None:
    """Command. A run that has ended may still own the cap over its live descendants."""
    run = tx.run(run_id)
    if run.outcome in ("completed", "cancelled") and not run.tree:
        raise WorkflowFinished(f"Workflow {run_id} is {run.outcome}, so its limits cannot be changed.")
    _change_limits(tx, run, limits)
    tx.then(tasks.offer, run)


def retry(tx: Tx, run_id: int, limits: Mapping[str, int | None]) -> None:
    """Command: take up the failed visit again, with what it had committed."""
    run = tx.run(run_id)
    if run.outcome == "failed" and run.compensated:
        raise WorkflowFinished(f"Workflow {run_id} was compensated, so it cannot be retried. Dispatch a new run.")
    if run.outcome != "failed":
        error = WorkflowFinished if run.outcome else InvalidTransition
        raise error(f"Workflow {run_id} is {run.status}; only a failed run can be retried.")
    budgets.require_caps(tx, run.origin, "retried")
    _change_limits(tx, run, limits)
    reopen(tx, run)
    run.retried, run.definition = True, present_definition(run.definition)
    tx.log(run, "retried", run.step)
    tx.then(_retry_awaited, run, run.turn)


def _retry_awaited(tx: Tx, run: Run, turn: int) -> None:
    """Go on, after taking up the failed runs that this one started and that its step waits for."""
    if run.turn != turn:
        return
    step = next(iter(run.definition.steps[run.step :]), None)
    awaited = dependencies.targets(run) if isinstance(step, WaitForRuns) and flow.AFTER not in run.data.spaces else []
    tx.need(awaited)
    called_off = run.data.space(dependencies.CALLED_OFF)
    for child in filter(None, map(tx.find, awaited)):
        if child.parent == run.id:
            take_up_again(tx, child, even_cancelled=str(child.id) in called_off)
    run.data.drop(dependencies.CALLED_OFF)
    flow.proceed(tx, run)


def retry_for_handler(tx: Tx, claim: attempts.Claim, child_id: int, since: float, by_hand: bool) -> None:
    """Command: a handler that is being retried awaits a run. Take that up again if it is a child that had failed.

    A child with an idempotency key is retried only `by_hand`. If its work was undone, the next attempt starts anew.
    """
    run, task = attempts.require(tx, claim)
    child = tx.find(child_id)
    if not (child and child.parent == run.id and child.outcome == "failed" and task.id in run.claimed):
        return
    due = (child.ended_at or 0) <= since and (by_hand or child.origin.key is None)
    if due and not take_up_again(tx, child, even_cancelled=False):
        stored = run.data.space(memos.space(task)).items()
        started = [key for key, value in stored if key.startswith(memos.OWN) and value == b"[%d]" % child_id]
        memos.apply(run, task, map(memos.Change, started))


def take_up_again(tx: Tx, run: Run, *, even_cancelled: bool) -> bool:
    """Retry a run along with the one it works for, unless its work was undone. Returns whether it did."""
    called_off = run.outcome == "cancelled" and even_cancelled
    if not (run.outcome == "failed" or called_off) or cleanup.UNDONE in run.data.spaces:
        return False
    if run.compensated:
        run.data.drop(cleanup.UNDO)  # At most it lists the nested run in hand, which goes on too or starts anew.
    if called_off and run.nested:
        run.data.put(CALLED_OFF, "", b"1")
    run.outcome, run.compensated = "failed", False
    retry(tx, run.id, {})
    return True


def reopen(tx: Tx, run: Run) -> None:
    """Stop whatever the run is doing and clear its ending. The caller says where it goes on."""
    flow.halt(tx, run, "interrupted")
    for task in run.revoked.values():
        task.superseded = True
    flow.revive(tx, run)
    run.data.drop(cleanup.HOOKS)
    run.outcome = run.error = None
