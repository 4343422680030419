"""What runs after a run has failed or been cancelled: compensations in reverse, then hooks, one at a time."""

from __future__ import annotations

from queuety_async.core.model import memos
from queuety_async.core.model.errors import AttemptError, RunError
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import BEGUN, CLEANUP_FAILURES, HOOKS, LEFT_BEHIND, UNDO, UNDONE, WENT_BACK, Undo
from queuety_async.core.model.tx import Tx


def _push(run: Run, *where: int) -> None:
    depth, entry = len(run.data.raw(UNDO)), Undo(run.step, run.visit, *where)
    if run.data.get(UNDO, str(depth - 1)) != entry:
        run.data.put(UNDO, str(depth), entry)


def remember(run: Run) -> None:
    """The step that is completing has a compensation."""
    _push(run, run.base, run.version + 1, run.transitions)


def remember_nested(run: Run, nested: Run) -> None:
    """The nested run has completed. Its compensations undo the step, unless the step has its own."""
    if nested.data.has(UNDO) and not run.definition.steps[run.step].undo:
        _push(run, nested.id)


def leave_nested_behind(run: Run) -> None:
    run.data.put(LEFT_BEHIND, str(run.step), run.nested or 0)


def is_undoing(run: Run | None) -> bool:
    return bool(run and run.compensated and not run.finished)


def note_begun(run: Run, *, acted: bool = False) -> None:
    """The current step may have had an effect; or, if it has `acted`, it did and the run rests in it."""
    step = run.definition.steps[run.step]
    if step.undo_if_started or (acted and step.undo):
        run.data.flag(BEGUN)


def note_rewind(run: Run) -> None:
    """What the steps that are rewound over did stays to be compensated."""
    if run.data.has(BEGUN):
        _push(run)
    if run.data.has(UNDO):
        run.data.flag(WENT_BACK)


def past_state(run: Run, task: Task) -> Undo | None:
    """Where the journal has the state for a compensation, unless the present state is the right one."""
    undo = run.data.get(UNDO, str(task.index))
    # Only a machine's action and a rewind change the state without a transition.
    steady = run.definition.form != "machine" and not run.data.has(WENT_BACK)
    unchanged = undo and undo.transition == run.transitions and steady
    return undo if undo and undo.last and not unchanged else None


def pending(run: Run) -> int:
    """How many compensations and hooks have yet to run."""
    return len(run.data.raw(HOOKS)) + run.compensated * len(run.data.raw(UNDO))


def plan(run: Run, overdue: bool) -> None:
    """List what is to run, now that the run has ended."""
    if run.outcome == "cancelled" or run.definition.compensate_on_failure:
        if begun := run.data.has(BEGUN):
            run.data.drop(BEGUN)
            _push(run)
        worked = run.transitions or run.data.of_visit()
        if run.data.has(UNDO) or (worked and run.outcome == "cancelled" and run.definition.on_cancel):
            run.data.flag(UNDONE)
        if run.nested and not run.compensated and not begun:
            _push(run, run.nested)
        run.compensated = True
    for index, (occasion, _) in enumerate(run.definition.hooks):
        if occasion == run.outcome or (overdue and occasion == "deadline"):
            run.data.flag(HOOKS, index)


def must_wait(tx: Tx, run: Run) -> bool:
    """What is being undone must have stopped first: cancelled handlers, and a nested run's own cleanup."""
    nested = run.nested and tx.find(run.nested)
    if run.revoked or (nested and not nested.finished):
        return True
    return any(is_undoing(tx.find(each)) for each in run.data.all(LEFT_BEHIND).values())


def next_up(run: Run) -> Task | int:
    """The task to run next, or the id of a nested run that must undo itself."""
    top = len(run.data.raw(UNDO)) - 1
    undo = run.data.get(UNDO, str(top))
    if undo and run.compensated:
        if undo.source and not undo.last:
            return undo.source
        task = Task(run.task_count + 1, "undo", undo.step, undo.visit, top)
    else:
        task = Task(run.task_count + 1, "hook", run.step, run.turn, min(run.data.ids(HOOKS)))
    run.task_count += 1
    run.data.drop(memos.space(task))  # A hook that runs again, for another failure, starts afresh.
    return task


def nested_done(run: Run, nested: Run | None) -> None:
    if nested:
        for key, failure in nested.data.all(CLEANUP_FAILURES).items():
            run.data.put(CLEANUP_FAILURES, f"{nested.id}:{key}", failure)
    run.data.pop(UNDO, str(len(run.data.raw(UNDO)) - 1))


def done(run: Run, task: Task, error: AttemptError | None) -> None:
    """A failure is recorded and the rest still run."""
    if error:
        failure = RunError(error.type, error.message, call_of(run, task).handler)
        run.data.put(CLEANUP_FAILURES, str(task.id), failure.described())
    run.data.pop(UNDO if task.role == "undo" else HOOKS, str(task.index))
