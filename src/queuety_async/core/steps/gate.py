"""A human gate. `signals.answer` completes it."""

from __future__ import annotations

from queuety_async.core.lifecycle import deliveries, transitions
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import GateWait, Wait
from queuety_async.core.waiting import waits
from queuety_async.definition.steps import Gate


class GateKind(Kind[Gate], kind="gate"):
    def begin(self, tx: Tx, run: Run, step: Gate) -> None:
        wait = waits.open_wait(tx, run, GateWait(step.gate), step.timeout)
        deliveries.notify(tx, run, "gate_opened", wait)

    def expire(self, tx: Tx, run: Run, step: Gate, wait: Wait) -> None:
        transitions.time_out(tx, run, step, wait)
