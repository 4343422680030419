"""One handler."""

from __future__ import annotations

from queuety_async.core.lifecycle import tasks, transitions
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.definition.steps import Call, Then
from queuety_async.values import Encoded


class ThenKind(Kind[Then], kind="then"):
    def begin(self, tx: Tx, run: Run, step: Then) -> None:
        tasks.start(tx, run, "step", step.call)

    def call(self, step: Then, task: Task) -> Call:
        return step.call

    def result(self, tx: Tx, run: Run, step: Then, task: Task, output: Encoded) -> None:
        output, jump = transitions.steer(run, output)
        transitions.complete(tx, run, transitions.check(tx, run, output), jump)
