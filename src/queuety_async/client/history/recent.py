"""The newest part of a run's journal, read backwards with a bounded amount of work."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice
from typing import Any, Final

from msgspec.structs import replace
from pydantic_core import from_json, to_json

from queuety_async.client.history import past, timeline
from queuety_async.client.history.timeline import TimelineEvent, Translator
from queuety_async.client.model import Model
from queuety_async.client.runs.inspecting import find
from queuety_async.core import damage
from queuety_async.core.model.events import DataChanged, Emitted, Event, Op, Snapshot
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import OUTPUTS, STATE
from queuety_async.definition.arguments import COUNT, check
from queuety_async.errors import DamagedData
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import Loader
from queuety_async.values import public

EXCERPT: Final = 2000
"""Characters of JSON kept of each value."""

_MOST_ENTRIES = 4000
_MOST_BYTES = 1_500_000
_PAGE_BYTES = 250_000
_STATE_EXCERPT = 10_000


class RecentEvents(Model):
    """The end of a run's timeline, or of the part before a cursor."""

    events: list[TimelineEvent]
    """Oldest first."""
    shortened: set[str]
    """The cursors of the events in which a long value was cut short."""
    before: str | None
    """Pass it as `before` to read further back; `None` once the dispatch is reached."""
    damage: str | None = None
    """Why there are no events, if they cannot be read."""


async def _backwards(reader: Loader, run_id: int, last: int) -> AsyncGenerator[tuple[int, list[Event]]]:
    """A run's entries from `last` down, each with its events, as far as the bounds allow."""
    entries, size, page = 0, 0, 4
    while last > 0 and entries < _MOST_ENTRIES and size < _MOST_BYTES:
        rows = await reader.entry_page(run_id, last - page + 1, last)
        for seq, entry in reversed(rows):
            yield seq, past.decoded(run_id, entry)
        last = last - page if rows else 0
        taken = sum(len(entry) for _, entry in rows)
        entries, size = entries + len(rows), size + taken
        # Pages grow while entries are small: one may be of megabytes.
        page = max(1, min(page * 4, 1000, _PAGE_BYTES * len(rows) // (taken + 1)))


def beginning(text: str | bytes, length: int) -> Any:
    """As much of a JSON value as its first characters hold."""
    return from_json(text[:length], allow_partial="trailing-strings")


def _excerpt(text: str) -> str:
    return text if len(text) <= EXCERPT else to_json(beginning(text, EXCERPT)).decode()


def _shortened(op: Op) -> Op:
    """A change that can be shown in bounded time, and without the value it changes."""
    if (text := op.value) is None or not op.tail:
        return replace(op, value=text and _excerpt(text))
    opening = timeline.opening_of(text)
    if opening is None:
        return Op(op.space, op.key, to_json("…" + text[:EXCERPT]).decode())  # It goes on from the middle of a member.
    comma = "," * (opening != '"')
    return replace(op, value=comma + _excerpt(opening + text.removeprefix(comma))[1:])


def _is_shown(event: Event) -> bool:
    if isinstance(event, DataChanged):
        return any(map(timeline.is_public, event.ops))
    return not isinstance(event, Snapshot | Emitted)


async def recent_events(
    engine: Engine, workflow_id: int, *, before: str | None = None, limit: int = 100, chunks: bool = False
) -> RecentEvents:
    """The newest events of the run's timeline, with long state values cut short. Raises `WorkflowNotFound`.

    Stream output is left out; with `chunks`, it is all there is, and `limit` counts chunks. One call looks
    back over at most 4,000 commits, so it may return fewer than `limit` although there are more.
    """
    run = await find(engine, workflow_id, data=False)
    limit = check(COUNT, limit, "limit")
    end = (run.version + 1, 0) if before is None else timeline.position_of(before)
    if isinstance(run, damage.DamagedRun):
        reason = run.reason
    else:
        try:
            return await _read(engine.reader, run, end, limit, chunks)
        except DamagedData as error:  # An overview of many runs must not fail for one.
            reason = str(error)
    return RecentEvents(events=[], shortened=set(), before=None, damage=reason)


async def _read(reader: Loader, run: Run, end: past.Position, limit: int, chunks: bool) -> RecentEvents:
    found: list[tuple[past.Position, Event]] = []
    reached, count = end, 0
    async with aclosing(_backwards(reader, run.id, min(end[0], run.version))) as entries:
        async for seq, events in entries:
            for index in reversed(range(min(len(events), end[1]) if seq == end[0] else len(events))):
                event = events[index]
                if count < limit:
                    reached = (seq, index)
                    if isinstance(event, Emitted) if chunks else _is_shown(event):
                        found.append((reached, event))
                        count += len(event.chunks) if isinstance(event, Emitted) else 1
            if count >= limit:
                break
            reached = (seq, 0)
    recent = RecentEvents(events=[], shortened=set(), before="{}-{}".format(*reached) if reached > (1, 0) else None)
    translator = Translator(run.definition)
    for position, event in reversed(found):
        ops = [op for op in event.ops if op.space in (STATE.name, OUTPUTS.name)]
        short = [*map(_shortened, ops)]
        event = replace(event, ops=short)
        translator.follow(event)
        recent.events.append(translator.translate(position, event))
        if short != ops:
            recent.shortened.add(recent.events[-1].cursor)
    return recent


async def state_excerpt(engine: Engine, workflow_id: int, *, limit: int = 100) -> dict[str, tuple[Any, int]]:
    """The first keys of the public state, each with the first 10,000 bytes of its value and its whole size."""
    entries = islice(public((await find(engine, workflow_id)).state).items(), check(COUNT, limit, "limit"))
    return {key: (beginning(value, _STATE_EXCERPT), len(value)) for key, value in entries}
