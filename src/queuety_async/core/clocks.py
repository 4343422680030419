"""Bringing back the records that a clock which ran fast left in the future."""

from __future__ import annotations

from queuety_async.core import limits, schedules
from queuety_async.core.tx import Tx


def follow(tx: Tx, name: str) -> float:
    """Command. Returns how many seconds ahead the record's `closed_until` may rightly lie."""
    record = tx.record(name)
    if record.value is None:
        return 0
    if name.startswith(schedules.PREFIX):
        schedules.follow_clock(tx, record)
        return 0
    if period := record.value.get("period"):
        limits.follow_clock(tx, record, period)
    else:
        limits.reopen(tx, record)  # Format 1 stored no period. The next call to ask for a place knows it.
    return period or 0
