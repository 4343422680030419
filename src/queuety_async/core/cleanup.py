"""What runs after a run has failed or been cancelled: compensations in reverse, then hooks, one at a time."""

from __future__ import annotations

from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.core import flow, memos, tasks
from queuety_async.core.data import SCRATCH
from queuety_async.core.events import error_fields
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Call

UNDO: Final = "undo"
"""A stack of steps to compensate: step and visit, then where the journal has the state it left, if it finished.

A nested run that undoes itself is listed as step, visit and its id.
"""
HOOKS: Final = "hooks"
"""The hooks still to run, by their index in `_hooks`."""
FAILURES: Final = "cleanup_failures"
UNDONE: Final = "undone"
"""Present once compensations or `on_cancel` have been set to undo steps of the run's own."""
LEFT_BEHIND: Final = "left_behind"
"""For a step that timed out or was rewound, the nested run that was cancelled then."""
_BEGUN: Final = SCRATCH + "begun"


def _hooks(run: Run) -> list[tuple[str, Call]]:
    definition = run.definition
    groups = {
        "deadline": definition.on_deadline,
        "failed": definition.on_failure,
        "cancelled": definition.on_cancel,
    }
    return [(occasion, hook) for occasion, hooks in groups.items() for hook in hooks]


def _push(run: Run, *where: int) -> None:
    stack, entry = run.data.space(UNDO), to_json([run.step, run.visit, *where])
    if stack.get(str(len(stack) - 1)) != entry:
        run.data.put(UNDO, str(len(stack)), entry)


def remember(run: Run) -> None:
    """The step that is completing has a compensation."""
    _push(run, run.base, run.version + 1, run.transitions)


def remember_nested(run: Run, nested: Run) -> None:
    """The nested run has completed. Its compensations undo the step, unless the step has its own."""
    if UNDO in nested.data.spaces and not run.definition.steps[run.step].undo:
        _push(run, nested.id)


def leave_nested_behind(run: Run) -> None:
    run.data.put(LEFT_BEHIND, str(run.step), b"%d" % (run.nested or 0))


def is_undoing(run: Run | None) -> bool:
    return bool(run and run.compensated and not run.finished)


def note_begun(run: Run, *, acted: bool = False) -> None:
    """The current step may have had an effect; or, if it has `acted`, it did and the run rests in it."""
    step = run.definition.steps[run.step]
    if step.undo_if_started or (acted and step.undo):
        run.data.put(_BEGUN, "", b"1")


def state_position(run: Run, task: Task) -> list[int]:
    """The first and last journal entries, and the transition, that give a compensation its state.

    Empty if the present state is the right one.
    """
    position: list[int] = from_json(run.data.space(UNDO)[str(task.index)])[2:]
    # Only a machine's action changes the state without a transition.
    unchanged = position[2:] == [run.transitions] and run.definition.form != "machine"
    return [] if unchanged else position


def call(run: Run, task: Task) -> Call:
    undo = run.definition.steps[task.step].undo if task.role == "undo" else None
    return undo or _hooks(run)[task.index][1]


def arguments(run: Run) -> tuple[bytes, ...]:
    return (to_json(error_fields(run.error)),)


def pending(run: Run) -> int:
    """How many compensations and hooks have yet to run."""
    return len(run.data.space(HOOKS)) + run.compensated * len(run.data.space(UNDO))


def start(tx: Tx, run: Run, overdue: bool) -> None:
    if run.outcome == "cancelled" or run.definition.compensate_on_failure:
        if begun := _BEGUN in run.data.spaces:
            run.data.drop(_BEGUN)
            _push(run)
        worked = run.transitions or any(name.startswith(SCRATCH) for name in run.data.spaces)
        if UNDO in run.data.spaces or (worked and run.outcome == "cancelled" and run.definition.on_cancel):
            run.data.put(UNDONE, "", b"1")
        if run.nested and not run.compensated and not begun:
            _push(run, run.nested)
        run.compensated = True
    occasions = {run.outcome, "deadline"} if overdue else {run.outcome}
    for index, (occasion, _) in enumerate(_hooks(run)):
        if occasion in occasions:
            run.data.put(HOOKS, str(index), b"1")
    tx.then(advance, run)


def advance(tx: Tx, run: Run) -> None:
    """Start the next compensation or hook, or finish the run."""
    if not run.outcome or run.finished or run.claimed or run.ready or run.idle:
        return
    if not pending(run):
        run.trail = None
        flow.finish(tx, run)
        return
    # What is being undone must have stopped first: cancelled handlers, and a nested run's own cleanup.
    nested = run.nested and tx.find(run.nested)
    if run.revoked or (nested and not nested.finished):
        return
    if any(is_undoing(tx.find(int(each))) for each in run.data.space(LEFT_BEHIND).values()):
        return
    undo = run.data.space(UNDO)
    if run.compensated and undo:
        step, visit, *where = from_json(undo[str(len(undo) - 1)])
        if len(where) == 1:
            _undo_nested(tx, run, tx.find(where[0]))
            return
        task = Task(run.task_count + 1, "undo", step, visit, len(undo) - 1)
    else:
        task = Task(run.task_count + 1, "hook", run.step, run.turn, min(map(int, run.data.space(HOOKS))))
    run.task_count += 1
    run.data.drop(memos.space(task))  # A hook that runs again, for another failure, starts afresh.
    tasks.make_ready(tx, run, task)
    tasks.offer(tx, run)


def _undo_nested(tx: Tx, run: Run, nested: Run | None) -> None:
    """Cancel the nested run, which compensates it. Its finishing calls `advance` again."""
    if nested:
        if not nested.compensated and (nested.outcome != "completed" or UNDO in nested.data.spaces):
            flow.end(tx, nested, "cancelled")
        if not nested.finished:
            run.nested = nested.id
            return
        for key, failure in nested.data.space(FAILURES).items():
            run.data.put(FAILURES, f"{nested.id}:{key}", failure)
    run.data.pop(UNDO, str(len(run.data.space(UNDO)) - 1))
    tx.then(advance, run)


def done(tx: Tx, run: Run, task: Task, error: tuple[str, str, str] | None) -> None:
    """A failure is recorded and the rest still run."""
    if error:
        failure = {"type": error[0], "message": error[1], "step": call(run, task).handler}
        run.data.put(FAILURES, str(task.id), to_json(failure))
    run.data.pop(UNDO if task.role == "undo" else HOOKS, str(task.index))
    tx.then(advance, run)
