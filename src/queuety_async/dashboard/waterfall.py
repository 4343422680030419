"""Lays out attempts and waits as bars on one time axis."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import Any

from queuety_async import Pending, TimelineEvent, WorkflowDigest, WorkflowOutline

_MOST_PENDING = 20
_OUTCOMES = {"ok": "completed", "failed": "failed", "crashed": "failed", "parked": "waiting"}
_WAITS = ("signal", "gate", "workflow", "timer")


@dataclass(slots=True)
class Bar:
    key: str
    step: str | None
    tone: str
    start: datetime
    end: datetime
    note: str = ""
    branch: int | None = None
    is_wait: bool = False
    is_open: bool = False
    cost: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    transition: TimelineEvent | None = None
    left: float = 0
    width: float = 0
    """Percentages of the axis."""


@dataclass(slots=True)
class Waterfall:
    bars: list[Bar]
    ticks: list[float]
    """Seconds from the first bar, at each quarter of the axis."""
    squeezed: bool
    hidden: int
    """Unfinished attempts and waits that have no bar."""


def _ended(events: Sequence[TimelineEvent], charged: Mapping[str, int], is_function: bool) -> list[Bar]:
    bars: list[Bar] = []
    for event in events:
        details = event.details
        if event.kind == "attempt":
            outcome = details["outcome"]
            bar = Bar(event.cursor, event.step, _OUTCOMES.get(outcome, "cancelled"), event.at, event.at)
            bar.start = min(details["started_at"] or event.at, event.at)
            notes = [
                "" if details["role"] in ("step", "branch", "call") else details["role"],
                "" if details["attempt"] == 1 else f"attempt {details['attempt']}",
                "" if outcome == "ok" else outcome,
            ]
            bar.note, bar.branch, bar.details = ", ".join(filter(None, notes)), details["branch"], details
            bar.cost = details["cost_units"] + charged.get(event.cursor, 0)
            if details["role"] == "call":
                bar.step = details["handler"]
            bars.append(bar)
        elif event.kind == "woke":
            note = "waited" if details["outcome"] == "done" else details["outcome"]
            start, tone = min(details["since"], event.at), "failed" if note == "failed" else "waiting"
            bars.append(Bar(event.cursor, event.step, tone, start, event.at, note, is_wait=True, details=details))
        elif event.kind == "step" and not is_function:  # There it only counts a call, which has its own bar.
            if not bars or bars[-1].details["visit"] != details["visit"] or bars[-1].branch is not None:
                bars.append(Bar(event.cursor, event.step, "completed", event.at, event.at, details=details))
            bars[-1].transition = event
    return bars


def _open(number: int, pending: Pending, step: str | None, began: datetime, now: datetime) -> Bar:
    bar = Bar(f"open-{number}", step, "running", min(pending.since or began, now), now, is_open=True)
    bar.branch, bar.is_wait = pending.branch, pending.kind != "running"
    if pending.kind in _WAITS:
        awaited = f"for {', '.join(pending.names[:3])}" if pending.kind == "signal" and pending.names else "waiting"
        bar.tone, bar.note = "waiting", f"{pending.ended} of {pending.total} ended" if pending.total else awaited
    else:
        bar.tone = "running" if pending.kind == "running" else "paused"
        bar.note = pending.kind if pending.attempt == 1 else f"attempt {pending.attempt}, {pending.kind}"
    bar.details = {"names": pending.names, "until": pending.until}
    return bar


def _axis(bars: Sequence[Bar]) -> tuple[list[datetime], list[float], bool]:
    """The moments at which bars begin or end, and where each lies from 0 to 100.

    A gate left open overnight would flatten every attempt, so a stretch in which nothing ran is drawn no
    longer than all the time in which something did.
    """
    moments = sorted({moment for bar in bars for moment in (bar.start, bar.end)})
    change: Counter[datetime] = Counter()
    for bar in bars:
        change[bar.start] += not bar.is_wait
        change[bar.end] -= not bar.is_wait
    stretches, running = [], 0
    for start, end in pairwise(moments):
        running += change[start]
        stretches.append(((end - start).total_seconds(), running > 0))
    longest = sum(seconds for seconds, busy in stretches if busy) or float("inf")
    places = [0.0]
    for seconds, busy in stretches:
        places.append(places[-1] + (seconds if busy else min(seconds, longest)))
    squeezed = any(not busy and seconds > longest for seconds, busy in stretches)
    return moments, [100 * place / (places[-1] or 1) for place in places], squeezed


def draw(
    events: Sequence[TimelineEvent],
    pending: Sequence[Pending],
    outline: WorkflowOutline,
    digest: WorkflowDigest | None,
    now: datetime,
) -> Waterfall:
    """Costs come from the digest, since an attempt's charges may lie before these events."""
    run, is_function = outline.info, outline.steps[0].kind == "function"
    bars = _ended(events, digest.charged if digest else {}, is_function)
    # When an unfinished attempt was claimed is not stored; its bar begins where the step last moved.
    moved = [
        event.at for event in events if event.kind in ("dispatched", "step", "attempt", "woke", "retried", "rewound")
    ]
    began = moved[-1] if moved else run.updated_at
    for number, each in enumerate(pending[:_MOST_PENDING]):
        step = each.names[0] if is_function and each.branch is not None else run.current_step_name
        bars.append(_open(number, each, step, began, now))
        bars[-1].cost = digest.charging.get(each.branch, 0) if digest and each.kind == "running" else 0
    if not bars:
        return Waterfall([], [], False, 0)
    moments, places, squeezed = _axis(bars)
    place = dict(zip(moments, places, strict=True))
    for bar in bars:
        bar.width = round(max(place[bar.end] - place[bar.start], 0.8), 2)
        bar.left = round(min(place[bar.start], 100 - bar.width), 2)

    def seconds_at(percent: float) -> float:
        before = bisect_right(places, percent) - 1
        moment = moments[before]
        if before + 1 < len(places):
            moment += (
                (moments[before + 1] - moment) * (percent - places[before]) / (places[before + 1] - places[before])
            )
        return (moment - moments[0]).total_seconds()

    return Waterfall(bars, [*map(seconds_at, (0, 25, 50, 75, 100))], squeezed, len(pending[_MOST_PENDING:]))
