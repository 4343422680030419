"""Turning run events into webhook deliveries, in the commit that causes them."""

from __future__ import annotations

from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Tx


def notify(tx: Tx, run: Run, event: str, wait: Wait | None = None) -> None:
    """`event` is completed, failed, cancelled or gate_opened."""
