"""Completing a step and entering the next."""

from __future__ import annotations

from queuety_async.core.lifecycle import cleanup, endings, starts
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Stepped
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import COLLECTED, LAPS
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import Wait
from queuety_async.core.spending import budgets
from queuety_async.core.waiting import waits
from queuety_async.definition.models import Definition, Nested
from queuety_async.definition.steps import Repeat, WaitForRuns, Waiting
from queuety_async.values import Encoded, decode


def enter(tx: Tx, run: Run, index: int) -> None:
    """Move to a new visit of a step, or complete the run if that is past the last."""
    if len(run.data.spaces) > 1:
        run.data.end_visit()
    run.step = index
    run.items = run.nested = None
    if index == len(run.definition.steps):
        endings.end(tx, run, "completed")
    else:
        run.visit += 1
        starts.proceed(tx, run)


def successor(run: Run, jump: str | None = None) -> int:
    definition = run.definition
    jump = jump or definition.steps[run.step].next
    return definition.positions[jump] if jump else run.step + 1


def steer(run: Run, output: Encoded) -> tuple[Encoded, str | None]:
    """Take `_next_step` out of a step's or reducer's output."""
    if state.NEXT_STEP not in output:
        return output, None
    jump = decode(output[state.NEXT_STEP])
    if jump is not None and (not isinstance(jump, str) or jump not in run.definition.positions):
        known = ", ".join(repr(step.name) for step in run.definition.steps)
        raise Failure(
            run, Cause.INVALID_STATE, f"_next_step names unknown step {jump!r:.80}; steps are {known} and END."
        )
    return {key: value for key, value in output.items() if key != state.NEXT_STEP}, jump


def check(tx: Tx, run: Run, output: Encoded, *, counted: bool = True) -> state.Merge:
    """Check that completing the current step with this output passes no budget."""
    if run.limits:
        budgets.check_transition(run)
    return state.check(tx, run, output, counted)


def complete(tx: Tx, run: Run, merge: state.Merge, jump: str | None = None, *, undoable: bool = True) -> None:
    """Make one transition: everything about it commits together, before the next step begins."""
    if run.waits or run.fan or run.claimed or run.ready:
        endings.halt(tx, run, "done")
    spaces = run.data.spaces
    if COLLECTED.name in spaces:
        _note_output(run, merge.output)
    state.apply(run, merge)
    run.transitions += 1
    if run.definition.steps[run.step].undo and undoable:
        cleanup.remember(run)
    following = successor(run, jump)
    if LAPS.name in spaces:
        _note_move(run, following)
    tx.log(run, Stepped, run.step, run.visit, run.transitions, following)
    enter(tx, run, following)


def time_out(tx: Tx, run: Run, step: Waiting, wait: Wait) -> None:
    if step.on_timeout is None:
        waits.close(tx, run, wait, "timeout")
        raise Failure(run, Cause.WAIT_TIMEOUT, f"Step {step.name!r} waited {step.timeout:g} s in vain.")
    merge = check(tx, run, {})
    waits.close(tx, run, wait, "timeout")
    # What the step waited for never came, so there is nothing to undo, unless a nested run had begun.
    complete(tx, run, merge, step.on_timeout, undoable=step.undo_if_started and run.nested is not None)


def _note_output(run: Run, output: Encoded) -> None:
    """A value that the run's own step has replaced is no longer a collected one."""
    if not isinstance(run.definition.steps[run.step], WaitForRuns | Nested):
        for key, value in output.items():
            if run.data.get(COLLECTED, key) and run.state.get(key) != value:
                run.data.pop(COLLECTED, key)


def _outside(definition: Definition, repeat: int, target: int) -> set[int]:
    """The steps before and after a loop. One that only the loop leads to, such as a reminder, is part of it."""
    reached = {repeat} if target == 0 else {0, repeat}
    jumps = [(source, following) for source, following, _ in definition.edges() if following != target]
    while more := {following for source, following in jumps if source in reached} - reached:
        reached |= more
    return reached - {repeat}


def _note_move(run: Run, following: int) -> None:
    """A run that jumped out of a loop has all its iterations again when it comes back in."""
    definition = run.definition
    for index in [definition.positions[name] for name in run.data.raw(LAPS)]:
        step = definition.steps[index]
        enters = isinstance(step, Repeat) and definition.positions[step.target] == following and index != run.step
        if enters and run.step in _outside(definition, index, following):
            run.data.pop(LAPS, step.name)
