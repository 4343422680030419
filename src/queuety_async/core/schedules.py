"""Schedules: records that dispatch a run each time they fall due."""

from __future__ import annotations

from queuety_async.core.records import Record
from queuety_async.core.tx import Tx


def fire(tx: Tx, record: Record) -> None:
    raise NotImplementedError
