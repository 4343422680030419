"""Giving a run that has failed another go, with the runs that work for it."""

from __future__ import annotations

from collections.abc import Mapping

from queuety_async.core.lifecycle import endings, places
from queuety_async.core.model.events import LimitsChanged, Retried
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import CALLED_OFF, CANCELLED_REMAINING, CHILDREN, DELETING, HOOKS, UNDO, UNDONE
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import budgets, funds
from queuety_async.core.waiting import dependencies
from queuety_async.definition.handlers import present_definition
from queuety_async.errors import InvalidTransition


def change_limits(tx: Tx, run: Run, limits: Mapping[str, int | None]) -> None:
    if limits.get(budgets.TREE_LIMIT) and not run.tree and run.data.has(CHILDREN):
        raise InvalidTransition(
            f"Workflow {run.id} started children without a tree cap, so a cap could not cover them. "
            "Dispatch it with max_tree_cost_units, which can then be changed."
        )
    if limits:
        budgets.set_limits(run, {name: value for name, value in {**run.limits, **limits}.items() if value is not None})
        tx.log(run, LimitsChanged, run.limits)
        funds.note_change(tx, [run])


def retry(tx: Tx, run: Run, limits: Mapping[str, int | None]) -> None:
    budgets.require_caps(tx, run.origin, "retried")
    change_limits(tx, run, limits)
    reopen(tx, run)
    places.follow_parent(tx, run)
    run.retried, run.definition = True, present_definition(run.definition)
    tx.log(run, Retried, run.step)
    tx.then(_retry_awaited, run, run.turn)


def _retry_awaited(tx: Tx, run: Run, turn: int) -> None:
    """Go on, after taking up the failed runs that this one started and that its step waits for."""
    if run.turn != turn:
        return
    awaited = dependencies.targets(run) if endings.awaiting_step(run) else []
    tx.need(awaited)
    called_off = run.data.raw(CANCELLED_REMAINING)
    for child in filter(None, map(tx.find, awaited)):
        if child.parent == run.id:
            take_up_again(tx, child, even_cancelled=str(child.id) in called_off)
    run.data.drop(CANCELLED_REMAINING)
    endings.proceed_or_complete(tx, run)


def take_up_again(tx: Tx, run: Run, *, even_cancelled: bool) -> bool:
    """Retry a run along with the one it works for, unless its work was undone. Returns whether it did."""
    called_off = run.outcome == "cancelled" and even_cancelled
    if not (run.outcome == "failed" or called_off) or run.data.has(UNDONE):
        return False
    if run.compensated:
        run.data.drop(UNDO)  # At most it lists the nested run in hand, which goes on too or starts anew.
    if called_off and run.nested:
        run.data.flag(CALLED_OFF)
    run.outcome, run.compensated = "failed", False
    retry(tx, run, {})
    return True


def reopen(tx: Tx, run: Run) -> None:
    """Stop whatever the run is doing and clear its ending. The caller says where it goes on."""
    endings.halt(tx, run, "interrupted")
    if run.body:
        run.body.over = True  # Until its step begins again.
    for task in run.revoked.values():
        task.superseded = True
    endings.revive(tx, run)
    run.data.drop(HOOKS)
    run.data.drop(DELETING)
    run.outcome = run.error = None
