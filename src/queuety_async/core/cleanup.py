"""What runs after a run has failed or been cancelled: compensations in reverse, then hooks, one at a time."""

from __future__ import annotations

from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.core import flow, tasks
from queuety_async.core.data import SCRATCH
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx
from queuety_async.definition.models import Call

UNDO: Final = "undo"
"""A stack of finished steps to compensate: step, visit, and where the journal has the state it left."""
HOOKS: Final = "hooks"
"""The hooks still to run, by their index in `_hooks`."""
FAILURES: Final = "cleanup_failures"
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
    run.data.put(UNDO, str(len(run.data.space(UNDO))), to_json([run.step, run.visit, *where]))


def remember(run: Run) -> None:
    """The step that is completing has a compensation."""
    _push(run, run.base, run.version + 1, run.transitions)


def note_begun(run: Run) -> None:
    if run.definition.steps[run.step].undo_if_started:
        run.data.put(_BEGUN, "", b"1")


def state_position(run: Run, task: Task) -> list[int]:
    """The first and last journal entries, and the transition, that give a compensation its state.

    Empty if the present state is the right one.
    """
    position: list[int] = from_json(run.data.space(UNDO)[str(task.index)])[2:]
    return position if position and position[2] != run.transitions else []


def call(run: Run, task: Task) -> Call:
    undo = run.definition.steps[task.step].undo if task.role == "undo" else None
    return undo or _hooks(run)[task.index][1]


def arguments(run: Run) -> tuple[bytes, ...]:
    return (to_json(run.error and dict(zip(("type", "message", "step"), run.error, strict=True))),)


def pending(run: Run) -> int:
    """How many compensations and hooks have yet to run."""
    return len(run.data.space(HOOKS)) + run.compensated * len(run.data.space(UNDO))


def start(tx: Tx, run: Run) -> None:
    if run.outcome == "cancelled" or run.definition.compensate_on_failure:
        if _BEGUN in run.data.spaces:
            run.data.drop(_BEGUN)
            _push(run)
        run.compensated = True
    occasions = {run.outcome}
    if run.outcome == "failed" and run.error and run.error[0] == "DeadlineExceeded":
        occasions.add("deadline")  # type: ignore[arg-type]
    for index, (occasion, _) in enumerate(_hooks(run)):
        if occasion in occasions:
            run.data.put(HOOKS, str(index), b"1")
    tx.then(advance, run)


def advance(tx: Tx, run: Run) -> None:
    """Start the next compensation or hook, or finish the run."""
    if not run.outcome or run.finished or run.claimed or run.ready or run.idle:
        return
    if not pending(run):
        flow.finish(tx, run)
        return
    # What is being undone must have stopped first: cancelled handlers, and a nested run's own cleanup.
    nested = run.nested and tx.find(run.nested)
    if run.revoked or (nested and not nested.finished):
        return
    undo = run.data.space(UNDO)
    run.task_count += 1
    if run.compensated and undo:
        step, visit = from_json(undo[str(len(undo) - 1)])[:2]
        task = Task(run.task_count, "undo", step, visit, len(undo) - 1)
    else:
        task = Task(run.task_count, "hook", run.step, run.turn, min(map(int, run.data.space(HOOKS))))
    tasks.make_ready(tx, run, task)
    tasks.offer(tx, run)


def done(tx: Tx, run: Run, task: Task, error: tuple[str, str, str] | None) -> None:
    """A failure is recorded and the rest still run."""
    if error:
        failure = {"type": error[0], "message": error[1], "step": call(run, task).handler}
        run.data.put(FAILURES, str(task.id), to_json(failure))
    run.data.pop(UNDO if task.role == "undo" else HOOKS, str(task.index))
    tx.then(advance, run)
