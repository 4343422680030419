"""A run inside a step: the two fail, are cancelled and are retried together."""

from __future__ import annotations

from queuety_async.core.lifecycle import cleanup, endings, places, retries, starts, transitions
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import CALLED_OFF, LEFT_BEHIND
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import RunsWait
from queuety_async.core.spending import budgets
from queuety_async.core.steps import wait_runs
from queuety_async.core.waiting import dependencies
from queuety_async.definition.enums import Priority, WaitMode
from queuety_async.definition.models import Nested
from queuety_async.values import public


def _new_nested(run: Run, step: Nested) -> NewRun:
    """Its steps are the parent's too, so what the parent's dispatch said about every step holds for them."""
    new = starts.new_child(run, step.workflow, public(run.state))
    new.origin.queue, new.origin.max_attempts = run.origin.queue, run.origin.max_attempts
    if step.workflow.priority == Priority.NORMAL:
        new.origin.priority = run.origin.priority
    return new


class NestedKind(Kind[Nested, RunsWait], kind="nested"):
    def begin(self, tx: Tx, run: Run, step: Nested) -> None:
        budgets.check_transition(run)
        child = tx.find(run.nested) if run.nested else None
        earlier = run.data.get(LEFT_BEHIND, str(run.step))
        left_behind = tx.find(earlier) if earlier else None
        if child:
            retries.take_up_again(tx, child, even_cancelled=run.data.has(CALLED_OFF))
        if cleanup.is_undoing(child) or cleanup.is_undoing(left_behind):
            # A new one must not do what the old one is still about to undo. Its finishing wakes this run.
            run.held_back, run.wake_at = True, None
            return
        if child is None or child.outcome in ("failed", "cancelled"):
            ids = tx.new_ids(1)
            try:
                child = starts.prepare(tx, _new_nested(run, step), run)
            except Failure as failure:
                raise Failure(run, failure.kind, f"The nested workflow: {failure.message}") from None
            places.hand_down(tx, run, child)
            starts.launch(tx, [child], ids, run)
        run.nested = child.id
        run.data.drop(CALLED_OFF)
        run.data.pop(LEFT_BEHIND, str(run.step))
        dependencies.watch(tx, run, [child.id], WaitMode.ALL, step.timeout)

    def poke(self, tx: Tx, run: Run, step: Nested, wait: RunsWait) -> None:
        if wait.succeeded and run.nested and (child := tx.find(run.nested)):
            cleanup.remember_nested(run, child)
        wait_runs.collect(tx, run, step, wait, single=True)

    def expire(self, tx: Tx, run: Run, step: Nested, wait: RunsWait) -> None:
        endings.cancel_remaining(tx, run)
        cleanup.leave_nested_behind(run)
        transitions.time_out(tx, run, step, wait)
