"""A durable timer."""

from __future__ import annotations

from queuety_async.core import flow, waits
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Delay


class DelayKind(Kind[Delay], kind="delay"):
    def begin(self, tx: Tx, run: Run, step: Delay) -> None:
        waits.open_wait(tx, run, "timer", timeout=step.seconds)

    def expire(self, tx: Tx, run: Run, step: Delay, wait: Wait) -> None:
        flow.complete(tx, run, flow.weigh(tx, run, {}, counted=False))
