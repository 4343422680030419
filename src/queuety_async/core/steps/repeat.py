"""A jump back, taken while or until a condition holds."""

from __future__ import annotations

from typing import Final

from queuety_async.core import flow, state, tasks
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Call, Repeat
from queuety_async.values import decode

LAPS: Final = "laps"
"""The jumps each repeat step has made since the run came into its loop."""


def _outside(definition: Definition, repeat: int, target: int) -> set[int]:
    """The steps before and after a loop. One that only the loop leads to, such as a reminder, is part of it."""
    reached = {repeat} if target == 0 else {0, repeat}
    jumps = [(source, following) for source, following, _ in definition.edges() if following != target]
    while more := {following for source, following in jumps if source in reached} - reached:
        reached |= more
    return reached - {repeat}


def note_move(run: Run, following: int) -> None:
    """A run that jumped out of a loop has all its iterations again when it comes back in."""
    definition = run.definition
    for index in [definition.positions[name] for name in run.data.space(LAPS)]:
        step = definition.steps[index]
        enters = isinstance(step, Repeat) and definition.positions[step.target] == following and index != run.step
        if enters and run.step in _outside(definition, index, following):
            run.data.pop(LAPS, step.name)


def _decide(tx: Tx, run: Run, step: Repeat, holds: bool) -> None:
    laps = int(run.data.get(LAPS, step.name) or 0)
    again = holds != step.until
    jump: str | None = step.target if again else None
    if again and step.max_iterations is not None and laps >= step.max_iterations:
        if step.on_exhausted is None:
            message = f"max_iterations is {step.max_iterations}, and step {step.name!r} would jump back again."
            raise Failure(run, "MaxIterationsExceeded", message)
        again, jump = False, step.on_exhausted
    merge = flow.weigh(tx, run, {}, counted=False)
    if again and step.max_iterations is not None:
        run.data.put(LAPS, step.name, b"%d" % (laps + 1))
    else:
        run.data.pop(LAPS, step.name)
    flow.complete(tx, run, merge, jump)


class RepeatKind(Kind[Repeat], kind="repeat"):
    def begin(self, tx: Tx, run: Run, step: Repeat) -> None:
        if step.condition:
            tasks.start(tx, run, "condition", step.condition)
        else:
            _decide(tx, run, step, state.same(state.read_flag(run, step.state_key or ""), decode(step.expected)))

    def call(self, step: Repeat, task: Task) -> Call:
        assert step.condition
        return step.condition

    def result(self, tx: Tx, run: Run, step: Repeat, task: Task, output: bytes) -> None:
        _decide(tx, run, step, bool(decode(output)))
