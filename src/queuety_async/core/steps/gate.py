"""A human gate. `signals.answer` completes it."""

from __future__ import annotations

from queuety_async.core import waits
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Gate


class GateKind(Kind[Gate], kind="gate"):
    def begin(self, tx: Tx, run: Run, step: Gate) -> None:
        waits.open_wait(tx, run, "signal", timeout=step.timeout, names=[step.gate], gate=step.gate)

    def expire(self, tx: Tx, run: Run, step: Gate, wait: Wait) -> None:
        waits.time_out(tx, run, step, wait)
