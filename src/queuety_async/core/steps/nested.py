"""A run inside a step: the two fail, are cancelled and are retried together."""

from __future__ import annotations

from queuety_async.core import budgets, cleanup, control, dependencies, dispatch, waits
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run, Wait
from queuety_async.core.steps import wait_runs
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.enums import Priority
from queuety_async.definition.models import Nested
from queuety_async.values import public


def _order(run: Run, step: Nested) -> dispatch.Order:
    """Its steps are the parent's too, so what the parent's dispatch said about every step holds for them."""
    order = dispatch.child_order(run, step.workflow, public(run.state))
    order.origin.queue, order.origin.max_attempts = run.origin.queue, run.origin.max_attempts
    if step.workflow.priority == Priority.NORMAL:
        order.origin.priority = run.origin.priority
    return order


class NestedKind(Kind[Nested], kind="nested"):
    def begin(self, tx: Tx, run: Run, step: Nested) -> None:
        budgets.check_transition(run)
        child = tx.find(run.nested) if run.nested else None
        earlier = run.data.get(cleanup.LEFT_BEHIND, str(run.step))
        left_behind = tx.find(int(earlier)) if earlier else None
        if child:
            control.take_up_again(tx, child, even_cancelled=control.CALLED_OFF in run.data.spaces)
        if cleanup.is_undoing(child) or cleanup.is_undoing(left_behind):
            # A new one must not do what the old one is still about to undo. Its finishing wakes this run.
            run.held_back, run.wake_at = True, None
            return
        if child is None or child.outcome in ("failed", "cancelled"):
            ids = tx.new_ids(1)
            try:
                child = dispatch.prepare(tx, _order(run, step), run)
            except Failure as failure:
                raise Failure(run, failure.kind, f"The nested workflow: {failure.message}") from None
            dispatch.launch(tx, [child], ids, run)
        run.nested = child.id
        run.data.drop(control.CALLED_OFF)
        run.data.pop(cleanup.LEFT_BEHIND, str(run.step))
        dependencies.watch(tx, run, [child.id], "all", timeout=step.timeout)

    def poke(self, tx: Tx, run: Run, step: Nested, wait: Wait) -> None:
        if wait.succeeded and run.nested and (child := tx.find(run.nested)):
            cleanup.remember_nested(run, child)
        wait_runs.collect(tx, run, step, wait, single=True)

    def expire(self, tx: Tx, run: Run, step: Nested, wait: Wait) -> None:
        dependencies.cancel_remaining(tx, run)
        cleanup.leave_nested_behind(run)
        waits.time_out(tx, run, step, wait)
