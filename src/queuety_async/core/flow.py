"""The life of a run: beginning a step, completing it, and the one way to end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, Literal

from queuety_async.core import budgets, cleanup, dependencies, state, tasks, waits, webhooks
from queuety_async.core.kinds import KINDS
from queuety_async.core.run import Run
from queuety_async.core.steps import repeat, start
from queuety_async.core.tx import Failure, Tx
from queuety_async.values import Encoded, decode

NEXT_STEP: Final = "_next_step"
AFTER: Final = "after"
"""The space that lists the runs which must complete before the first step."""

_MOVES_PER_TX = 200
"""Steps without handlers complete at once; a loop of them gives way after this many."""


def execute(tx: Tx, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run one command or follow-up."""
    try:
        return function(tx, *args)
    except Failure as failure:
        fail(tx, failure.run, failure.kind, failure.message)
        return None


def enter(tx: Tx, run: Run, index: int) -> None:
    """Move to a new visit of a step, or complete the run if that is past the last."""
    if len(run.data.spaces) > 1:
        run.data.drop_scratch()
    run.step = index
    run.items = run.nested = None
    if index == len(run.definition.steps):
        end(tx, run, "completed")
    else:
        run.visit += 1
        proceed(tx, run)


def proceed(tx: Tx, run: Run) -> None:
    """Have the current step begin."""
    run.turn += 1
    run.held_back = False
    tx.then(_begin, run, run.turn)


def _begin(tx: Tx, run: Run, turn: int) -> None:
    if run.turn != turn:
        return
    moves = tx.moves[run.id] = tx.moves.get(run.id, 0) + 1
    if run.paused or moves > _MOVES_PER_TX:
        run.held_back = True
        run.wake_at = tx.now
    elif run.step == len(run.definition.steps):  # A completed run that was replayed, and is now resumed.
        end(tx, run, "completed")
    elif AFTER in run.data.spaces:
        dependencies.wait_before_start(tx, run)
    elif (not_before := run.origin.not_before) and not_before > tx.now:
        waits.open_wait(tx, run, "timer", timeout=not_before - tx.now, before_start=True)
    else:
        definition = run.definition
        if definition.deadline and run.deadline is None:
            run.deadline = tx.now + definition.deadline
        step = definition.steps[run.step]
        KINDS[step.kind].begin(tx, run, step)


def successor(run: Run, jump: str | None = None) -> int:
    definition = run.definition
    jump = jump or definition.steps[run.step].next
    return definition.positions[jump] if jump else run.step + 1


def steer(run: Run, output: Encoded) -> tuple[Encoded, str | None]:
    """Take `_next_step` out of a step's or reducer's output."""
    if NEXT_STEP not in output:
        return output, None
    jump = decode(output[NEXT_STEP])
    if jump is not None and (not isinstance(jump, str) or jump not in run.definition.positions):
        known = ", ".join(repr(step.name) for step in run.definition.steps)
        raise Failure(run, "InvalidState", f"_next_step names unknown step {jump!r:.80}; steps are {known} and END.")
    return {key: value for key, value in output.items() if key != NEXT_STEP}, jump


def weigh(tx: Tx, run: Run, output: Encoded, *, counted: bool = True) -> state.Merge:
    """Check that completing the current step with this output passes no budget."""
    budgets.check_transition(run)
    return state.weigh(tx, run, output, counted)


def complete(tx: Tx, run: Run, merge: state.Merge, jump: str | None = None, *, undoable: bool = True) -> None:
    """Make one transition: everything about it commits together, before the next step begins."""
    if run.waits or run.fan or run.claimed or run.ready:
        halt(tx, run, "done")
    if start.COLLECTED in run.data.spaces:
        start.note_output(run, merge[0])
    state.apply(run, merge)
    run.transitions += 1
    if run.definition.steps[run.step].undo and undoable:
        cleanup.remember(run)
    following = successor(run, jump)
    if repeat.LAPS in run.data.spaces:
        repeat.note_move(run, following)
    tx.log(run, "step", run.step, run.visit, run.transitions, following)
    enter(tx, run, following)


def halt(tx: Tx, run: Run, outcome: str) -> None:
    """Stop whatever the current step is doing."""
    run.turn += 1
    for wait in [*run.waits]:
        waits.close(tx, run, wait, outcome)
    tasks.revoke_all(tx, run)
    run.held_back = False
    run.wake_at = run.fan = None
    run.width = 0


def fail(tx: Tx, run: Run, kind: str, message: str, *, overdue: bool = False) -> None:
    if not run.outcome:
        end(tx, run, "failed", [kind, message, run.definition.step_name(run.step)], overdue)


def end(
    tx: Tx,
    run: Run,
    outcome: Literal["completed", "failed", "cancelled"],
    error: list[Any] | None = None,
    overdue: bool = False,
) -> None:
    """Every run ends here. It is finished once its compensations and hooks have run."""
    if not run.outcome and outcome != "completed":
        if tasks.has_begun(run):
            cleanup.note_begun(run)
        halt(tx, run, outcome)
    revive(tx, run)
    run.turn += 1
    run.outcome = outcome
    run.error = error or run.error
    run.paused = False
    run.deadline = None
    tx.log(run, "ended", outcome, error)
    if outcome == "completed":
        finish(tx, run)
    else:
        dependencies.abandon(tx, run)
        cleanup.start(tx, run, overdue)


def finish(tx: Tx, run: Run) -> None:
    run.finished = True
    run.ended_at = tx.now
    tx.log(run, "finished", run.outcome)
    count_in_trees(tx, run, -1)
    if run.origin.unique:
        tx.then(_free_unique, run)
    dependencies.announce(tx, run)
    if tx.policy:
        tx.then(webhooks.notify, run, str(run.outcome))  # Once the last step has been paid for.


def revive(tx: Tx, run: Run) -> None:
    """Give a finished run something to do again."""
    if run.finished:
        run.finished = False
        run.ended_at = None
        count_in_trees(tx, run, 1)
        dependencies.announce(tx, run)
        if run.origin.unique:
            tx.then(_take_unique, run)


def count_in_trees(tx: Tx, run: Run, change: int) -> None:
    for cap in run.origin.caps or ():
        if owner := tx.find(cap):
            owner.tree_live += change


def _take_unique(tx: Tx, run: Run) -> None:
    record = tx.record(f"unique:{run.origin.unique}")
    if record.value is None and not run.finished:
        record.value = run.id


def _free_unique(tx: Tx, run: Run) -> None:
    record = tx.record(f"unique:{run.origin.unique}")
    if record.value == run.id and run.finished:
        record.value = None
