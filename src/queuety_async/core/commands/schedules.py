"""Schedules: records that dispatch a run each time they fall due.

A tick's run and the record's next due time commit together, so each tick fires once however many workers look.
"""

from __future__ import annotations

import bisect
import copy
import functools
from typing import Final, Literal, TypeAlias

from msgspec import Struct, field

from queuety_async.core import traces
from queuety_async.core.calendar import zones
from queuety_async.core.calendar.ticks import Cron, Interval
from queuety_async.core.commands import debouncing, dispatch, workers
from queuety_async.core.lifecycle import starts
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model import lanes
from queuety_async.core.model.kinds import queue_of
from queuety_async.core.model.records import CLOCK_SLACK, Record, RecordKind, lack_among
from queuety_async.core.model.run import Origin, Run
from queuety_async.core.model.tx import Failure, Missing, Tx, refusing
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.enums import Priority
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Call
from queuety_async.errors import ScheduleNotFound
from queuety_async.values import storable

Overlap: TypeAlias = Literal["allow", "skip", "buffer"]
CatchUp: TypeAlias = Literal["latest", "all", "none"]

MOST_CAUGHT_UP: Final = 100
MISSED_AFTER: Final = 60.0
"""With `catch_up="none"`, a tick that is more than this many seconds late is dropped."""

_UNREADABLE_RETRY = 60.0
_FAILED_WATCHED = 100
_SPANS_KEPT = 8

_definition = functools.lru_cache(maxsize=256)(Definition.model_validate_json)


class Plan(Struct):
    """What `add` was given."""

    target: str
    definition: str
    """In full, because a stored definition that no run has may be purged."""
    payload: dict[str, str]
    queue: str | None
    priority: Priority
    max_attempts: int | None
    limits: dict[str, int | None]
    cron: str | None
    every: float | None
    timezone: str
    overlap: Overlap
    catch_up: CatchUp
    budgets: list[str] | None = None
    counts_money: bool = False
    tags: dict[str, str] | None = None
    fairness_key: str | None = None
    debounce: Debounce | None = None

    def ticks(self, start: float) -> Cron | Interval:
        return Interval(self.every, start) if self.every else Cron(self.cron or "", zones.load(self.timezone))

    def new(self, tick: float) -> NewRun:
        origin = Origin(self.priority, queue=self.queue, max_attempts=self.max_attempts, scheduled_at=tick)
        origin.budgets, origin.counts_money = self.budgets, self.counts_money
        origin.tags = self.tags
        origin.fairness_key = self.fairness_key
        payload = {key: value.encode() for key, value in self.payload.items()}
        return NewRun(_definition(self.definition), payload, origin, self.limits, debounce=self.debounce)


class Place(Struct):
    """How far a schedule has come."""

    start: float
    next_at: float
    last_at: float | None = None
    last_run: int | None = None
    unfinished: list[int] = field(default_factory=list)
    """The runs that a new tick could overlap, as of the last tick. Failed ones stay, since they may be retried."""
    error: str | None = None
    fired: list[list[float]] = field(default_factory=list)
    """The first and last of each stretch of ticks that have had their turn, which none gets twice."""
    paused: bool = False

    def has_fired(self, tick: float) -> bool:
        return any(first <= tick <= last for first, last in self.fired)

    def next_unfired(self, ticks: Cron | Interval, time: float) -> float:
        tick = ticks.after(time)
        for first, last in self.fired:
            if first <= tick <= last:
                tick = ticks.after(last)
        return tick

    def note_fired(self, ticks: Cron | Interval, tick: float) -> None:
        index = bisect.bisect(self.fired, [tick, tick])
        before = self.fired[index - 1] if index else None
        if before and (tick <= before[1] + CLOCK_SLACK or tick <= ticks.after(before[1])):
            before[1] = max(before[1], tick)
        else:
            self.fired.insert(index, [tick, tick])
        if len(self.fired) > _SPANS_KEPT and self.fired[1][1] < tick:
            self.fired[:2] = [[self.fired[0][0], max(self.fired[0][1], self.fired[1][1])]]


class Schedule(Struct):
    plan: Plan
    place: Place


SCHEDULE: Final = RecordKind("schedule:", Schedule)


def _write(tx: Tx, record: Record[Schedule], plan: Plan, place: Place) -> None:
    record.value = Schedule(plan, place)
    record.due, record.closed_until = None if place.paused else place.next_at, tx.now


def _is_ahead(tx: Tx, record: Record[Schedule]) -> bool:
    return (record.closed_until or 0) > tx.now + CLOCK_SLACK


def follow_clock(tx: Tx, record: Record[Schedule]) -> None:
    """If a clock that ran fast moved the schedule, go back for the ticks that it jumped over."""
    if record.value and _is_ahead(tx, record):
        plan, place = record.value.plan, record.value.place
        place.next_at = min(place.next_at, place.next_unfired(plan.ticks(place.start), tx.now))
        _write(tx, record, plan, place)


def add(tx: Tx, name: str, plan: Plan) -> None:
    """Create or replace a schedule. It keeps its next tick unless its timing changes."""
    record = tx.record(SCHEDULE, name)
    with refusing():
        starts.prepare(tx, plan.new(tx.now))
    old, place = (record.value.plan, record.value.place) if record.value else (None, Place(0, 0))
    if old is None or (old.cron, old.every, old.timezone) != (plan.cron, plan.every, plan.timezone):
        place.start = tx.now
        place.next_at = place.next_unfired(plan.ticks(place.start), tx.now)
    else:
        follow_clock(tx, record)
    if old and old.definition != plan.definition:
        place.error = None
    _write(tx, record, plan, place)


def remove(tx: Tx, name: str) -> bool:
    """Returns whether there was such a schedule."""
    record = tx.record(SCHEDULE, name)
    existed, record.value = record.value is not None, None
    return existed


def _existing(tx: Tx, name: str) -> tuple[Record[Schedule], Plan, Place]:
    record = tx.record(SCHEDULE, name)
    if record.value is None:
        raise ScheduleNotFound(f"There is no schedule {name!r}.")
    return record, record.value.plan, copy.copy(record.value.place)


def set_paused(tx: Tx, name: str, paused: bool) -> None:
    """The ticks of a pause are dropped, whatever `catch_up` says of downtime."""
    record, plan, place = _existing(tx, name)
    if place.paused != paused:
        place.paused = paused
        if not paused:
            place.next_at = place.next_unfired(plan.ticks(place.start), tx.now)
        _write(tx, record, plan, place)


def trigger(tx: Tx, name: str) -> int:
    """Start a run outside the ticks. It is never dropped: where it may not overlap the earlier ones, it waits."""
    record, plan, place = _existing(tx, name)
    unfinished, failed = _earlier_runs(tx, plan, place)
    new = plan.new(tx.now)
    new.origin.trace = traces.fresh(tx.random)
    new.after = unfinished if plan.overlap != "allow" and not plan.debounce else ()
    place.last_at, (place.last_run,) = tx.now, dispatch.dispatch(tx, [new])
    place.unfinished = sorted({*failed, *unfinished, place.last_run})
    record.value = Schedule(plan, place)
    return place.last_run


def _earlier_runs(tx: Tx, plan: Plan, place: Place) -> tuple[list[int], list[int]]:
    """Those that are unfinished, and the latest of those that have failed and may be retried."""
    watched = place.unfinished if plan.overlap != "allow" or place.error else []
    tx.need(watched)
    runs = [*filter(None, map(tx.find, watched))]
    failed = [run.id for run in runs if run.finished and run.outcome == "failed" and not run.compensated]
    return [run.id for run in runs if not run.finished], failed[-_FAILED_WATCHED:]


def _most_unfinished(plan: Plan) -> float:
    waiting = MOST_CAUGHT_UP if plan.catch_up == "all" else 1
    return {"allow": float("inf"), "skip": 1, "buffer": 1 + waiting}[plan.overlap]


def _lack(tx: Tx, run: Run) -> str | None:
    """What the run could stall for."""
    parts = [*run.definition.parts]
    # The workflows that it starts have queues of their own.
    nests = any(isinstance(part, Definition) for part in parts[1:])
    for call in (part for part in parts if isinstance(part, Call)):
        queue = lanes.ANY_QUEUE if nests else queue_of(run, call)
        if not tx.slots.serves(queue, call.handler) and (
            lack := lack_among(workers.live(tx).values(), queue, call.handler)
        ):
            return f"{lack} Start one that does, or remove the schedule."
    return None


def fire(tx: Tx, record: Record[Schedule]) -> None:
    """Dispatch the ticks that are due, and move the record past the present."""
    assert record.value
    plan, place = record.value.plan, copy.copy(record.value.place)
    try:
        ticks = plan.ticks(place.start)
        due = ticks.latest(place.next_at, tx.now, MOST_CAUGHT_UP if plan.catch_up == "all" else 1)
        due = [tick for tick in due if plan.catch_up != "none" or tx.now - tick <= MISSED_AFTER]
        new_runs = {tick: plan.new(tick) for tick in due if not place.has_fired(tick)}
        following = place.next_unfired(ticks, tx.now)
        sample = starts.prepare(tx, plan.new(tx.now))
    except (Failure, KeyError, ValueError) as error:
        # This worker lacks the time zone, is older than the definition or has a smaller capacity, or a budget has
        # been removed. The tick is kept until it can be taken.
        place.error = storable(error.message if isinstance(error, Failure) else str(error))
        _write(tx, record, plan, place)
        record.due = tx.now + _UNREADABLE_RETRY
        return
    place.error = _lack(tx, sample)
    unfinished, failed = _earlier_runs(tx, plan, place)
    debouncing.prepare(tx, [plan.new(tx.now)], [sample])
    if len(tx.ids) < len(new_runs):
        raise Missing(ids=len(new_runs))
    place.next_at = following
    for tick, new in new_runs.items():
        if place.error and unfinished:
            # One stalled run shows the fault. For the other ticks this is downtime, which `catch_up` rules on.
            place.next_at = tick
            break
        place.note_fired(ticks, tick)
        if len(unfinished) < _most_unfinished(plan):
            new.origin.trace = traces.fresh(tx.random)
            new.after = [*unfinished] if plan.overlap == "buffer" and not plan.debounce else ()
            place.last_at, (place.last_run,) = tick, dispatch.dispatch(tx, [new])
            unfinished = sorted({*unfinished, place.last_run})
    place.unfinished = sorted([*failed, *unfinished])
    _write(tx, record, plan, place)
    record.due = following
