"""Several handlers at once, each committing on its own."""

from __future__ import annotations

from typing import Final

from queuety_async.core.lifecycle import tasks, transitions
from queuety_async.core.model import state
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import OUTPUTS
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import budgets
from queuety_async.definition.steps import Call, Parallel
from queuety_async.values import Encoded, decode, join, split

DEFAULTS: Final = "_queuety_defaults"
"""In a branch's output, the keys that only hold a model's defaults. They replace no other branch's values."""


class ParallelKind(Kind[Parallel], kind="parallel"):
    def begin(self, tx: Tx, run: Run, step: Parallel) -> None:
        done = run.data.raw(OUTPUTS)
        pending = [(index, call) for index, call in enumerate(step.calls) if str(index) not in done]
        budgets.check_transition(run)
        budgets.check_cost(tx, run, sum(call.cost_units for _, call in pending))
        for index, _ in pending:
            tasks.add(tx, run, "branch", index)
        tasks.offer(tx, run)
        _join(tx, run, step)

    def call(self, step: Parallel, task: Task) -> Call:
        return step.calls[task.index]

    def result(self, tx: Tx, run: Run, step: Parallel, task: Task, output: Encoded) -> None:
        run.data.put(OUTPUTS, str(task.index), join(output))
        tx.then(_join, run, step)


def _join(tx: Tx, run: Run, step: Parallel) -> None:
    outputs = run.data.raw(OUTPUTS)
    if len(outputs) == len(step.calls):
        merged: Encoded = {}
        for index in range(len(outputs)):
            output = decode(outputs[str(index)])
            for key in merged.keys() & output.pop(DEFAULTS, ()):
                del output[key]
            merged |= split(output)
        merged.pop(state.NEXT_STEP, None)
        transitions.complete(tx, run, transitions.check(tx, run, merged))
