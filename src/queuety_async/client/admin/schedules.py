"""`q.schedules`: starting runs by a cron expression or at an interval."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import get_args

from queuety_async.client.binding import Area, in_any_handler
from queuety_async.client.model import Model, moment
from queuety_async.client.options import Target, prepare_run
from queuety_async.core.calendar import crontab, zones
from queuety_async.core.calendar.ticks import Cron
from queuety_async.core.commands import schedules
from queuety_async.core.commands.schedules import SCHEDULE, CatchUp, Overlap, Schedule
from queuety_async.core.model.records import Record
from queuety_async.definition.arguments import NAME, PERIOD, Duration, check
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.draft import DispatchOptions, Payload
from queuety_async.definition.enums import Priority, WorkflowStatus
from queuety_async.definition.tags import Key
from queuety_async.runtime.handlers.replay import Replay

_SHORTEST_INTERVAL = 0.01


class ScheduleInfo(Model):
    """A schedule at one commit."""

    name: str
    target: str
    """The name of the workflow or handler."""
    cron: str | None
    every: float | None
    timezone: str
    overlap: Overlap
    catch_up: CatchUp
    paused: bool
    next_at: datetime | None
    """`None` while it is paused."""
    last_at: datetime | None
    """The latest tick or trigger that started a run."""
    last_workflow_id: int | None
    last_status: WorkflowStatus | None
    """That run's present status. `None` if there has been no run, or it has been deleted."""
    error: str | None
    """Why the latest tick could not start, or why its run may stall."""


def _describe(record: Record[Schedule], statuses: Mapping[int, str]) -> ScheduleInfo:
    assert record.value
    plan, place = record.value.plan, record.value.place
    return ScheduleInfo(
        name=record.name.removeprefix(SCHEDULE.name),
        target=plan.target,
        cron=plan.cron,
        every=plan.every,
        timezone=plan.timezone,
        overlap=plan.overlap,
        catch_up=plan.catch_up,
        paused=place.paused,
        next_at=None if place.paused else moment(place.next_at),
        last_at=moment(place.last_at),
        last_workflow_id=place.last_run,
        last_status=WorkflowStatus(status) if (status := statuses.get(place.last_run or 0)) else None,
        error=place.error,
    )


def _checked_timing(cron: str | None, timezone: str | tzinfo | None, now: float) -> tuple[str | None, str]:
    """The expression and the name of the zone."""
    prefix, expression = crontab.split_zone(cron) if isinstance(cron, str) else (None, cron)
    zone = "UTC" if timezone is None else zones.name_of(timezone)
    if prefix is not None:
        given, zone = zone, zones.name_of(prefix, posix=True)
        if timezone is not None and given != zone:
            raise ValueError(f"cron names the zone {zone!r} and timezone names {given!r}. Give only one.")
    if expression is None:
        return None, zone
    expression = check(NAME, expression, "cron")
    try:
        Cron(expression, zones.load(zone)).after(now)
    except ValueError as error:
        raise ValueError(
            f"Invalid cron {expression!r}: {error}. The fields are minute, hour, day, month and weekday, "
            "as in '30 6 * * MON-FRI'."
        ) from None
    return expression, zone


class Schedules(Area):
    """Each change is on disk on return. Any worker on the database fires the ticks, each of them once."""

    @in_any_handler
    async def add(
        self,
        name: str,
        target: Target,
        payload: Payload = None,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo | None = None,
        overlap: Overlap = "allow",
        catch_up: CatchUp = "latest",
        queue: str | None = None,
        priority: Priority | str | None = None,
        max_attempts: int | None = None,
        limits: Mapping[str, int | None] | None = None,
        budgets: Sequence[str] | None = None,
        tags: Mapping[str, Key] | None = None,
        fairness_key: Key | None = None,
        debounce: Debounce | None = None,
    ) -> None:
        """Create or replace a schedule. It keeps its next tick unless `cron`, `every` or `timezone` changes.

        `timezone` is a name, an offset or a tzinfo. The default is the expression's `CRON_TZ=`, or else UTC.
        `overlap` is what a tick does while an earlier run is unfinished: start anyway, be dropped, or wait for
        it. `catch_up` is which ticks fire after downtime: the latest, all (the last 100), or none.
        """
        engine = self._engine
        name = check(NAME, name, "schedule name")
        if (cron is None) == (every is None):
            raise ValueError("Give a schedule either cron= or every=.")
        for label, value, choices in (("overlap", overlap, Overlap), ("catch_up", catch_up, CatchUp)):
            if value not in get_args(choices):
                raise ValueError(f"Invalid {label} {value!r}: use one of {', '.join(map(repr, get_args(choices)))}.")
        seconds = None if every is None else check(PERIOD, every, "every")
        if seconds and seconds < _SHORTEST_INTERVAL:
            raise ValueError(f"Invalid every {every!r}: the shortest interval is {_SHORTEST_INTERVAL} seconds.")
        cron, zone = _checked_timing(cron, timezone, engine.settings.clock())
        options = DispatchOptions(
            queue=queue, priority=priority, max_attempts=max_attempts, limits=limits, budgets=budgets, tags=tags
        )
        options["fairness_key"], options["debounce"] = fairness_key, debounce
        new = prepare_run(engine.settings, target, payload, options)
        if new.origin.key is not None:
            raise ValueError("A workflow with an idempotency key runs only once, so it cannot be scheduled.")
        plan = schedules.Plan(
            target=new.definition.name,
            definition=new.definition.stored,
            payload={key: value.decode() for key, value in new.payload.items()},
            queue=new.origin.queue,
            priority=new.origin.priority,
            max_attempts=new.origin.max_attempts,
            limits=new.limits,
            cron=cron,
            every=seconds,
            timezone=zone,
            overlap=overlap,
            catch_up=catch_up,
            budgets=new.origin.budgets,
            tags=new.origin.tags,
            counts_money=new.origin.counts_money,
            fairness_key=new.origin.fairness_key,
            debounce=new.debounce,
        )
        await engine.writer.call(None, schedules.add, name, plan)

    @in_any_handler
    async def remove(self, name: str) -> bool:
        """Delete a schedule and return whether it existed. The runs it started go on."""
        return await self._engine.writer.call(None, schedules.remove, check(NAME, name, "schedule name"))

    @in_any_handler
    async def pause(self, name: str) -> None:
        """Fire no more ticks until `resume`, even if `add` replaces the schedule. Raises `ScheduleNotFound`."""
        await self._engine.writer.call(None, schedules.set_paused, check(NAME, name, "schedule name"), True)

    @in_any_handler
    async def resume(self, name: str) -> None:
        """Go on from the next tick. Those that fell in the pause do not fire. Raises `ScheduleNotFound`."""
        await self._engine.writer.call(None, schedules.set_paused, check(NAME, name, "schedule name"), False)

    @in_any_handler
    async def trigger(self, name: str) -> int:
        """Start the schedule's run now, also while it is paused, and return the id. Raises `ScheduleNotFound`.

        The ticks stay as they are. Unless `overlap` is `"allow"`, the run waits for the schedule's unfinished ones.
        A handler that starts again gets the same id.
        """
        engine, name = self._engine, check(NAME, name, "schedule name")

        async def send(command: Callable[..., int]) -> int:
            return await engine.writer.call(None, command, name)

        if attempt := engine.executor.caller():
            return await attempt.part(Replay).call(f"a trigger of {name!r}", b"null", schedules.trigger, send)
        return await send(schedules.trigger)

    @in_any_handler
    async def list(self) -> list[ScheduleInfo]:
        """Every schedule, by name."""
        reader = self._engine.reader
        records = await reader.records_under(SCHEDULE)
        last = [run for record in records if record.value and (run := record.value.place.last_run)]
        statuses = {run.id: run.status for run in (await reader.runs(last, {}, data=False)).values() if run}
        return [_describe(record, statuses) for record in records]
