"""The one way for a run to end, and what that does to its cleanup, its nested runs and those that wait for it."""

from __future__ import annotations

from queuety_async.core.lifecycle import cleanup, deliveries, doubts, places, starts, tasks
from queuety_async.core.model import hidden
from queuety_async.core.model.data import Data
from queuety_async.core.model.errors import Cause, RunError, type_name
from queuety_async.core.model.events import Ended, Finished, Outcome, WaitOutcome
from queuety_async.core.model.functions import AWAITING, OWNED
from queuety_async.core.model.kinds import KINDS, current
from queuety_async.core.model.records import UNIQUE
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import (
    AFTER,
    CANCELLED_REMAINING,
    CASCADED,
    COPIED,
    DEBOUNCED,
    ENDING,
    GROUPS,
    STATE,
    UNDO,
    WATCHERS,
)
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import RunsWait
from queuety_async.core.waiting import dependencies, waits
from queuety_async.definition.steps import WaitForRuns


def halt(tx: Tx, run: Run, outcome: WaitOutcome) -> None:
    """Stop whatever the current step is doing."""
    run.turn += 1
    for wait in [*run.waits]:
        waits.close(tx, run, wait, outcome)
    tasks.revoke_all(tx, run)
    run.held_back = False
    run.wake_at = run.fan = run.shared = None
    run.width = 0
    if run.data.has(ENDING):
        tx.then(end_once_sure, run)


def stop_body(tx: Tx, run: Run) -> None:
    """A function's body has ended, or is to run no more."""
    if run.body and not run.body.over:
        run.body.over, run.body.stalled = True, None
        halt(tx, run, run.outcome or "done")
        for child in open_children(run):
            tx.then(cancel, child, False, False)
        tx.then(clean_up, run)


def _is_own(run: Run, child: int) -> bool:
    """Unless the run is a copy, and the child its original's."""
    return child > run.id or not run.data.has(COPIED)


def open_children(run: Run) -> list[int]:
    """The workflows that a function has called and is waiting for."""
    called = run.data.all(OWNED).values() if run.data.has(AWAITING) else ()
    return [child for child in called if str(child) in run.data.raw(AWAITING) and _is_own(run, child)]


def cancel_own(tx: Tx, run: Run, child: int) -> bool:
    if own := _is_own(run, child):
        tx.then(cancel, child, False, False)
    return own


def fail(tx: Tx, run: Run, kind: Cause | str, message: str) -> None:
    if run.body and kind is Cause.INTERNAL_ERROR:
        stop_body(tx, run)
    if not run.outcome:
        error = RunError(type_name(kind), message, run.definition.step_name(run.step))
        end(tx, run, "failed", error, overdue=kind is Cause.DEADLINE_EXCEEDED)


def cancel(tx: Tx, run_id: int, cascade: bool, even_failed: bool) -> None:
    run = tx.find(run_id)
    if run is None:
        return
    ends = not run.outcome or (run.outcome == "failed" and even_failed)
    if ends and not doubts.put_off(tx, run, "cancelled"):
        places.follow_parent(tx, run)
        end(tx, run, "cancelled")
    if cascade:
        if ends or run.revoked:
            run.data.flag(CASCADED)
        for child in starts.offspring(run):
            tx.then(cancel, child, True, True)


def miss_deadline(tx: Tx, run: Run) -> None:
    if not doubts.put_off(tx, run, "overdue"):
        fail(tx, run, Cause.DEADLINE_EXCEEDED, f"The run did not complete within {run.definition.deadline:g} s.")


def end_once_sure(tx: Tx, run: Run) -> None:
    """Carry out an ending that was put off, or put it off again."""
    if (ending := run.data.get(ENDING)) == "overdue":
        miss_deadline(tx, run)
    elif ending:
        cancel(tx, run.id, False, False)


def end(tx: Tx, run: Run, outcome: Outcome, error: RunError | None = None, *, overdue: bool = False) -> None:
    """Every run ends here. It is finished once its compensations and hooks have run."""
    if run.data.has(ENDING):
        run.data.drop(ENDING)
    if run.body and not run.body.over:
        if not run.body.seen:  # Otherwise it is told, and stops its own calls.
            stop_body(tx, run)
    elif not (run.outcome or outcome == "completed"):
        if tasks.has_begun(run):
            cleanup.note_begun(run)
        halt(tx, run, outcome)
    revive(tx, run)
    run.turn += 1
    run.outcome = outcome
    run.error = error or run.error
    run.paused = False
    run.deadline = None
    tx.log(run, Ended, outcome, error)
    if outcome == "completed":
        _finish(tx, run)
    else:
        abandon(tx, run)
        cleanup.plan(run, overdue)
        tx.then(clean_up, run)


def proceed_or_complete(tx: Tx, run: Run) -> None:
    """The replay of a completed run stands past its last step, where there is nothing to begin."""
    if run.step == len(run.definition.steps):
        run.held_back = False
        end(tx, run, "completed")
    else:
        starts.proceed(tx, run)


def clean_up(tx: Tx, run: Run) -> None:
    """Start the next compensation or hook, or finish the run."""
    if not run.outcome or run.finished or run.claimed or run.ready or run.idle or (run.body and not run.body.over):
        return
    if not cleanup.pending(run):
        run.history = None
        _finish(tx, run)
    elif not cleanup.must_wait(tx, run):
        if isinstance(following := cleanup.next_up(run), Task):
            tasks.make_ready(tx, run, following)
            tasks.offer(tx, run)
        else:
            _undo_nested(tx, run, tx.find(following))


def _undo_nested(tx: Tx, run: Run, nested: Run | None) -> None:
    """Cancel the nested run, which compensates it. Its finishing calls `clean_up` again."""
    undoable = nested and not nested.compensated and (nested.outcome != "completed" or nested.data.has(UNDO))
    if nested and undoable and not doubts.put_off(tx, nested, "cancelled"):
        end(tx, nested, "cancelled")
    if nested and not nested.finished:
        run.nested = nested.id
    else:
        cleanup.nested_done(run, nested)
        tx.then(clean_up, run)


def _finish(tx: Tx, run: Run) -> None:
    run.finished = True
    run.ended_at = tx.now
    tx.log(run, Finished, run.outcome)
    _spread(tx, run)
    if tx.policy.webhooks:
        tx.then(deliveries.notify, run, str(run.outcome))  # Once the last step has been paid for.


def revive(tx: Tx, run: Run) -> None:
    """Give a finished run something to do again."""
    if run.finished:
        run.finished = False
        run.ended_at = None
        _spread(tx, run)


def _spread(tx: Tx, run: Run) -> None:
    starts.count_in_trees(tx, run, -1 if run.finished else 1)
    if run.origin.unique:
        tx.then(_pass_unique, run, run.origin.unique)
    announce(tx, run)


def _pass_unique(tx: Tx, run: Run, name: str) -> None:
    record = tx.record_named(*hidden.need(tx, [UNIQUE.name + name]))
    if record.value in (None, run.id):
        # A debounced run that never began gives the name back to the one that it waited for.
        earlier = map(tx.find, run.data.ids(AFTER)) if run.finished and run.data.has(DEBOUNCED) else ()
        record.value = next((each.id for each in (run, *earlier) if each and not each.finished), None)


def announce(tx: Tx, run: Run) -> None:
    """Tell every waiter that the run has finished, or is no longer finished."""
    if run.data.has(WATCHERS):
        for waiter_id, token in run.data.all(WATCHERS).items():
            tx.then(_hear, int(waiter_id), token, run)


def _hear(tx: Tx, waiter_id: int, token: str, target: Run) -> None:
    waiter = tx.find(waiter_id)
    if waiter is None:
        return
    if waiter.body and not waiter.body.over and target.finished:
        current(waiter)[0].heard(tx, waiter, target)
    elif waiter.outcome and target.finished:
        tx.then(clean_up, waiter)
    elif waiter.held_back and waiter.wake_at is None:  # It may be waiting for this run to be undone.
        starts.proceed(tx, waiter)
    for wait in waiter.waits:
        if wait.token == token and isinstance(wait, RunsWait):
            dependencies.note(waiter, wait, target.id, target)
            if dependencies.verdict(wait) is not None:
                tx.then(starts.start_if_free if wait.before_start else waits.poke, waiter, wait)
            elif wait.looped:
                tx.then(dependencies.check_cycle, waiter, wait)


def cancel_remaining(tx: Tx, run: Run) -> None:
    for target in dependencies.open_targets(run):
        if cancel_own(tx, run, target):
            run.data.flag(CANCELLED_REMAINING, target)


def _fail_nested(tx: Tx, nested_id: int, message: str) -> None:
    if nested := tx.find(nested_id):
        fail(tx, nested, Cause.DEPENDENCY_FAILED, message)


def awaiting_step(run: Run) -> WaitForRuns | None:
    """The current step, if the run's targets are its own, and not the runs that it was to start after."""
    step = next(iter(run.definition.steps[run.step :]), None)
    return step if isinstance(step, WaitForRuns) and not run.data.has(AFTER) else None


def _needed_in(past: Data | None, run: Run, step: WaitForRuns) -> bool:
    """Whether the run, once rewound to `past`, still knows the runs that this step waits for."""
    if past is None or isinstance(step.workflows, tuple):
        return past is not None
    if step.workflows:
        return run.data.get(STATE, step.workflows) == past.get(STATE, step.workflows)
    return run.data.get(GROUPS, step.group_key or "") == past.get(GROUPS, step.group_key or "")


def abandon(tx: Tx, run: Run, past: Data | None = None) -> None:
    """The run is ending without completing, or going back to `past`: stop the runs that only its step needs."""
    undoing = run.outcome == "cancelled" or run.definition.compensate_on_failure
    if run.nested and not undoing and past is None and run.error:
        # Failed, not cancelled, so that it keeps its work for a retry as its parent does.
        tx.then(_fail_nested, run.nested, f"Workflow {run.id}, in which it is nested, failed with {run.error.type}.")
    elif run.nested:
        tx.then(cancel, run.nested, False, undoing or past is not None)
        if past:
            cleanup.leave_nested_behind(run)
    if (step := awaiting_step(run)) and step.cancel_remaining and not _needed_in(past, run, step):
        cancel_remaining(tx, run)
    KINDS[run.definition.steps[0].kind].abandon(tx, run)
