"""A durable timer."""

from __future__ import annotations

from queuety_async.core.lifecycle import transitions
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import TimerWait, Wait
from queuety_async.core.waiting import waits
from queuety_async.definition.steps import Delay


class DelayKind(Kind[Delay], kind="delay"):
    def begin(self, tx: Tx, run: Run, step: Delay) -> None:
        waits.open_wait(tx, run, TimerWait(), step.seconds)

    def expire(self, tx: Tx, run: Run, step: Delay, wait: Wait) -> None:
        transitions.complete(tx, run, transitions.check(tx, run, {}, counted=False))
