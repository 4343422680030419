"""A jump back, taken while or until a condition holds."""

from __future__ import annotations

from queuety_async.core.lifecycle import tasks, transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import LAPS
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.definition.steps import Call, Repeat
from queuety_async.values import decode


def _decide(tx: Tx, run: Run, step: Repeat, holds: bool) -> None:
    laps = run.data.get(LAPS, step.name) or 0
    again = holds != step.until
    jump: str | None = step.target if again else None
    if again and step.max_iterations is not None and laps >= step.max_iterations:
        if step.on_exhausted is None:
            message = f"max_iterations is {step.max_iterations}, and step {step.name!r} would jump back again."
            raise Failure(run, Cause.MAX_ITERATIONS_EXCEEDED, message)
        again, jump = False, step.on_exhausted
    merge = transitions.check(tx, run, {}, counted=False)
    if again and step.max_iterations is not None:
        run.data.put(LAPS, step.name, laps + 1)
    else:
        run.data.pop(LAPS, step.name)
    transitions.complete(tx, run, merge, jump)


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
