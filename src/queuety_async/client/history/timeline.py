"""A run's journal as callers see it."""

from __future__ import annotations

import re
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict

from queuety_async.client.history import past
from queuety_async.client.model import Model, moment
from queuety_async.client.runs.inspecting import load
from queuety_async.core.model.events import DataChanged, Event, Op, Snapshot, Stepped
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import OUTPUTS, STATE
from queuety_async.definition.arguments import COUNT, UNITS, check
from queuety_async.definition.enums import END
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Parallel
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader
from queuety_async.values import decode, decode_mapping, public


class TimelineEvent(Model):
    """One thing that happened to a run, with the change it made to the public state."""

    cursor: str
    """Pass it as `after` to read on from here."""
    kind: str
    at: datetime
    step: str | None
    details: dict[str, Any]
    changes: dict[str, Any]
    """The keys that were set, with their new values."""
    appended: dict[str, Any]
    """The long lists, strings and mappings that only grew, each with just its new part."""
    removed: list[str]


class _ValueUnknown(Exception):
    """A change cannot be shown without a value from before the cursor."""


def _details(definition: Definition, event: Event) -> dict[str, Any]:
    details = asdict(event)
    del details["at"], details["ops"]
    for name, value in details.items():
        if value is None:
            continue
        if name in ("step", "next"):
            details[name] = definition.step_name(value) or END
        elif name in ("started_at", "since"):
            details[name] = moment(value)
        elif name in ("data", "request"):
            details[name] = decode(value)
        elif name == "chunks":
            details[name] = [*map(decode, value)]
        elif name == "error":
            details[name] = {"traceback": None} | asdict(value)
    if isinstance(data := details.get("data"), dict):
        details["data"] = public(data)
    return details


def is_public(op: Op) -> bool:
    return op.space == STATE.name and op.key is not None and op.key[:1] != "_"


def opening_of(tail: str) -> str | None:
    """What makes a value of the tail, or `None` if it continues a number or a last member, as when [1] becomes [12]."""
    if tail.endswith('"'):
        return '"'
    return {"]": "[", "}": "{"}.get(tail[-1:]) if tail.startswith(",") else None


def _new_part(tail: str) -> Any:
    """What a value gained, if that can be told without the value."""
    opening = opening_of(tail)
    return opening and decode(opening + (tail if opening == '"' else tail[1:]))


class Translator:
    """Turns events into timeline events, in order."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._values: dict[str, bytearray] = {}
        self._branch: TimelineEvent | None = None

    def follow(self, event: Event) -> None:
        """Keep up with the public state, so that a change to the last member of a value can be shown."""
        for op in filter(is_public, event.ops):
            key = str(op.key)
            if op.value is None:
                self._values.pop(key, None)
            elif not op.tail:
                self._values[key] = bytearray(op.value.encode())
            elif key in self._values:
                self._values[key][-1:] = op.value.encode()

    def translate(self, position: past.Position, event: Event) -> TimelineEvent:
        """Call after `follow`."""
        details = _details(self._definition, event)
        shown = TimelineEvent.model_construct(
            cursor="{}-{}".format(*position),
            kind=event.kind,
            at=datetime.fromtimestamp(event.at, UTC),
            step=details.get("step"),
            details=details,
            changes={},
            appended={},
            removed=[],
        )
        if details.get("role") == "branch" and details["outcome"] == "ok":
            self._branch = shown
        last: dict[str, Op] = {}
        for op in event.ops:
            if is_public(op):
                last[str(op.key)] = Op(op.space, op.key, op.value) if op.key in last else op  # Changed twice: whole.
            elif op.space == OUTPUTS.name and op.key and op.value:
                self._attach_output(int(op.key), decode(op.value))
        for key, op in last.items():
            if op.value is None:
                shown.removed.append(key)
            elif op.tail and (part := _new_part(op.value)) is not None:
                shown.appended[key] = part
            elif key in self._values:
                shown.changes[key] = decode(self._values[key])
            else:
                raise _ValueUnknown
        return shown

    def _attach_output(self, index: int, output: Any) -> None:
        if (attempt := self._branch) and attempt.details["branch"] == index:
            merged = isinstance(self._definition.steps[self._definition.positions[str(attempt.step)]], Parallel)
            attempt.details["output"] = public(output) if merged else output


def position_of(cursor: str | None) -> past.Position:
    if cursor is None:
        return 1, -1
    found = re.fullmatch(r"([1-9][0-9]{0,17})-([0-9]{1,18})", cursor) if isinstance(cursor, str) else None
    if not found:
        raise ValueError(f"after must be the cursor of a timeline event, not {cursor!r:.60}.")
    return int(found[1]), int(found[2])


async def read(reader: Loader, run: Run, after: past.Position, limit: int | None) -> list[TimelineEvent]:
    try:
        return await _read(reader, run, after[0], after, limit)
    except _ValueUnknown:
        return await _read(reader, run, 1, after, limit)


async def _read(reader: Loader, run: Run, first: int, after: past.Position, limit: int | None) -> list[TimelineEvent]:
    translator = Translator(run.definition)
    timeline = []
    async with aclosing(past.events(reader, run, first)) as events:
        async for position, event in events:
            translator.follow(event)
            if position <= after or isinstance(event, Snapshot):
                continue
            shown = translator.translate(position, event)
            if not isinstance(event, DataChanged) or shown.changes or shown.appended or shown.removed:
                timeline.append(shown)
                if len(timeline) == limit:
                    break
    return timeline


async def workflow_timeline(
    engine: Engine, workflow_id: int, *, after: str | None = None, limit: int | None = None
) -> list[TimelineEvent]:
    """Every attempt, transition, wait, signal and charge of the run, oldest first, without private keys.

    To read in pages or to follow a live run, pass the last event's `cursor` as `after`.
    """
    position = position_of(after)
    most = None if limit is None else check(COUNT, limit, "limit")
    return await read(engine.reader, await load(engine, workflow_id, data=False), position, most)


async def workflow_state_at(engine: Engine, workflow_id: int, transition: int) -> dict[str, Any]:
    """The public state just after a transition. Transition 0 is the dispatch."""
    check(UNITS, transition, "transition")
    run = await load(engine, workflow_id, data=False)
    if transition > run.transitions:
        raise ValueError(f"Workflow {run.id} has made {run.transitions} transitions, so there is no {transition}.")

    def is_wanted(_: past.Position, event: Event) -> bool:
        return not transition or (isinstance(event, Stepped) and event.transition == transition)

    data = await past.data_after(engine.reader, run, is_wanted)
    if data is None:
        raise ValueError(f"Workflow {run.id} was replayed after transition {transition}; 0 is its first state.")
    return decode_mapping(public(data.spaces[STATE.name]))
