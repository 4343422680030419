"""Schedules: records that dispatch a run each time they fall due.

A tick's run and the record's next due time commit together, so each tick fires once however many workers look.
"""

from __future__ import annotations

import functools
from dataclasses import asdict, dataclass, field
from typing import Final, Literal, TypeAlias
from zoneinfo import ZoneInfo

from queuety_async.core import dispatch, traces
from queuety_async.core.records import Record
from queuety_async.core.run import Origin
from queuety_async.core.ticks import Cron, Interval
from queuety_async.core.tx import Failure, Missing, Tx, refusing
from queuety_async.definition.models import Definition
from queuety_async.values import storable

Overlap: TypeAlias = Literal["allow", "skip", "buffer"]
CatchUp: TypeAlias = Literal["latest", "all", "none"]

PREFIX: Final = "schedule:"
MOST_CAUGHT_UP: Final = 100
MISSED_AFTER: Final = 60.0
"""With `catch_up="none"`, a tick that is more than this many seconds late is dropped."""

_UNREADABLE_RETRY = 60.0

_definition = functools.lru_cache(maxsize=256)(Definition.model_validate_json)


@dataclass(slots=True)
class Plan:
    """What `add` was given."""

    target: str
    definition: str
    """In full, because a stored definition that no run has may be purged."""
    payload: dict[str, str]
    queue: str | None
    priority: str
    max_attempts: int | None
    limits: dict[str, int | None]
    cron: str | None
    every: float | None
    timezone: str
    overlap: Overlap
    catch_up: CatchUp

    def ticks(self, start: float) -> Cron | Interval:
        return Interval(self.every, start) if self.every else Cron(self.cron or "", ZoneInfo(self.timezone))

    def order(self, tick: float) -> dispatch.Order:
        origin = Origin(self.priority, queue=self.queue, max_attempts=self.max_attempts, scheduled_at=tick)
        payload = {key: value.encode() for key, value in self.payload.items()}
        return dispatch.Order(_definition(self.definition), payload, origin, self.limits)


@dataclass(slots=True)
class Place:
    """How far a schedule has come."""

    start: float
    next_at: float
    last_at: float | None = None
    last_run: int | None = None
    unfinished: list[int] = field(default_factory=list)
    """The runs that a new tick could overlap, as of the last tick."""
    error: str | None = None


def read(record: Record) -> tuple[Plan, Place]:
    return Plan(**record.value["plan"]), Place(**record.value["place"])


def _write(record: Record, plan: Plan, place: Place) -> None:
    record.value = {"plan": asdict(plan), "place": asdict(place)}
    record.due = place.next_at


def add(tx: Tx, name: str, plan: Plan) -> None:
    """Command: create or replace a schedule. It keeps its next tick unless its timing changes."""
    record = tx.record(PREFIX + name)
    with refusing():
        dispatch.prepare(tx, plan.order(tx.now))
    old, place = read(record) if record.value else (None, Place(0, 0))
    if old is None or (old.cron, old.every, old.timezone) != (plan.cron, plan.every, plan.timezone):
        place.start = max(tx.now, place.last_at or 0)
        place.next_at = plan.ticks(place.start).after(place.start)
    _write(record, plan, place)


def remove(tx: Tx, name: str) -> bool:
    """Command: returns whether there was such a schedule."""
    record = tx.record(PREFIX + name)
    existed, record.value = record.value is not None, None
    return existed


def _most_unfinished(plan: Plan) -> float:
    waiting = MOST_CAUGHT_UP if plan.catch_up == "all" else 1
    return {"allow": float("inf"), "skip": 1, "buffer": 1 + waiting}[plan.overlap]


def fire(tx: Tx, record: Record) -> None:
    """Dispatch the ticks that are due, and move the record past the present."""
    plan, place = read(record)
    try:
        ticks = plan.ticks(place.start)
        due = ticks.latest(place.next_at, tx.now, MOST_CAUGHT_UP if plan.catch_up == "all" else 1)
        orders = [plan.order(tick) for tick in due if plan.catch_up != "none" or tx.now - tick <= MISSED_AFTER]
        following = ticks.after(tx.now)
        for order in orders[:1]:
            dispatch.prepare(tx, order)
    except (Failure, KeyError, ValueError) as error:
        # This worker lacks the time zone, is older than the definition, or has a smaller capacity. The tick is
        # kept for one that can take it.
        place.error = storable(error.message if isinstance(error, Failure) else str(error))
        _write(record, plan, place)
        record.due = tx.now + _UNREADABLE_RETRY
        return
    watched = [] if plan.overlap == "allow" else place.unfinished
    tx.need(watched)
    if len(tx.ids) < len(orders):
        raise Missing(ids=len(orders))
    unfinished = [run_id for run_id in watched if (run := tx.find(run_id)) and not run.finished]
    for order in orders:
        if len(unfinished) < _most_unfinished(plan):
            order.origin.trace = traces.fresh(tx.random)
            order.after = [*unfinished] if plan.overlap == "buffer" else ()
            place.last_at, (place.last_run,) = order.origin.scheduled_at, dispatch.dispatch(tx, [order])
            unfinished.append(place.last_run)
    place.next_at, place.unfinished, place.error = following, unfinished, None
    _write(record, plan, place)
