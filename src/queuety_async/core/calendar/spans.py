"""Hours, days, weeks and months by the calendar. A week begins on Monday."""

from __future__ import annotations

from datetime import datetime, timedelta

from queuety_async.core.calendar import zones


def around(time: float, per: str, timezone: str) -> tuple[float, float]:
    """When the period that holds this time begins and ends."""
    local = datetime.fromtimestamp(time, zones.load(timezone)).replace(minute=0, second=0, microsecond=0)
    if per == "hour":
        return local.timestamp(), local.timestamp() + 3600
    first = local.replace(hour=0, fold=0) - timedelta(
        days={"day": 0, "week": local.weekday(), "month": local.day - 1}[per]
    )
    following = (
        (first + timedelta(days=32)).replace(day=1) if per == "month" else first + timedelta(1 if per == "day" else 7)
    )
    return first.timestamp(), following.timestamp()
