"""Lays out the charts of handler activity and of spend, in percent of the plot."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial

from queuety_async import Activity, HandlerActivity, Usage
from queuety_async.dashboard import text


@dataclass(slots=True)
class Column:
    caption: str
    heights: list[float]
    """One for each series. Each is drawn over the one before."""


@dataclass(slots=True)
class Chart:
    title: str
    unit: str
    legend: list[tuple[str, str]]
    """The name and style of each series."""
    columns: list[Column]
    scale: list[str]
    times: list[str]


def _ceiling(value: float) -> float:
    """A round number at or above the value, whose half is round too."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= value)


def _chart(
    moments: Sequence[str],
    times: list[str],
    title: str,
    unit: str,
    legend: list[tuple[str, str]],
    values: Sequence[Sequence[float]],
    shown: Callable[[float], str],
    least: float,
) -> Chart:
    top = _ceiling(max(least, *map(max, values)))
    columns = [
        Column(
            f"{moment} UTC: "
            + ", ".join(f"{name} {shown(value)}" for (name, _), value in zip(legend, column, strict=True)),
            [round(100 * value / top, 1) for value in column],
        )
        for moment, column in zip(moments, values, strict=True)
    ]
    return Chart(title, unit, legend, columns, [shown(top), shown(top / 2), "0"], times)


def of(activity: Activity, handler: HandlerActivity, in_usd: bool) -> list[Chart]:
    period, buckets = activity.until - activity.since, handler.buckets
    width, seconds = period / len(buckets), period.total_seconds()
    form = "%b %d %H:%M" if seconds > 43200 else "%H:%M" if seconds > 900 else "%H:%M:%S"
    moments = [f"{activity.since + width * index:{form}}" for index in range(len(buckets))]
    chart = partial(_chart, moments, [f"{activity.since + period * half / 2:{form}}" for half in range(3)])
    each = f"per {text.span(width)}"
    attempts = [(bucket.succeeded + bucket.failed, bucket.failed) for bucket in buckets]
    latency = [(bucket.p95 or 0, bucket.median or 0) for bucket in buckets]
    cost = [(bucket.cost_units,) for bucket in buckets]
    return [
        chart("Throughput", each, [("attempts", "completed"), ("failed", "failed")], attempts, text.number, 2),
        chart("Latency", "of an attempt", [("p95", "faint"), ("median", "running")], latency, text.span, 0.001),
        chart("Cost", each, [("cost", "accent")], cost, partial(text.cost, in_usd=in_usd), 2),
    ]


def of_days(days: Sequence[date], usage: Sequence[Usage], in_usd: bool) -> Chart:
    spent = {row.day: (row.cost_units, row.estimated) for row in usage}
    names = [f"{day:%b %d}" for day in days]
    times, legend = [names[0], names[len(days) // 2], names[-1]], [("spent", "accent"), ("estimated", "waiting")]
    values = [spent.get(day, (0, 0)) for day in days]
    return _chart(names, times, "By day", "UTC", legend, values, partial(text.cost, in_usd=in_usd), 2)


def sparkline(handler: HandlerActivity) -> str:
    """A path of upright strokes, one unit apart and up to 20 high, for the attempts in each bucket."""
    top = max(handler.attempts)
    return "".join(f"M{x}.5 20v-{20 * count // top or 1}" for x, count in enumerate(handler.attempts) if count)
