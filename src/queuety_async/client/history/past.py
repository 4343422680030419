"""Reading a run's journal a page at a time, and finding its data as it once was."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeAlias

from queuety_async.core import damage, journal
from queuety_async.core.model.data import Data
from queuety_async.core.model.events import Dispatched, Event, Rewound, Snapshot, Stepped
from queuety_async.core.model.run import Run
from queuety_async.errors import InvalidTransition
from queuety_async.store.queries import Loader

Position: TypeAlias = tuple[int, int]
"""A journal entry, and an event in it."""

_REPLAYED_AT_ONCE = 1000


async def events(reader: Loader, run: Run, first: int = 1) -> AsyncGenerator[tuple[Position, Event]]:
    """The events from entry `first` up to the version at which `run` was loaded."""
    async for seq, entry in reader.entries(run.id, first, run.version):
        for index, event in enumerate(decoded(run.id, entry)):
            yield (seq, index), event


def decoded(run_id: int, entry: str) -> list[Event]:
    with damage.reading(run_id, "journal"):
        return [*journal.events([entry])]


async def data_after(reader: Loader, run: Run, is_wanted: Callable[[Position, Event], bool]) -> Data | None:
    """The run's data just after the first wanted event, if there is one."""
    data, pending = Data(), []
    async with aclosing(events(reader, run)) as journalled:
        async for position, event in journalled:
            pending.append(event)
            if is_wanted(position, event):
                data.replay(pending)
                return data
            if len(pending) == _REPLAYED_AT_ONCE or isinstance(event, Snapshot):
                data.replay(pending)
                pending = []
    return None


def _entered(event: Event) -> int | None:
    if isinstance(event, Dispatched | Rewound):
        return event.step
    return event.next if isinstance(event, Stepped) else None


async def data_on_entering(reader: Loader, run: Run, step: int) -> Data:
    """The run's data when it last entered the step."""
    last = None
    async for position, event in events(reader, run):
        if _entered(event) == step:
            last = position
    data = last and await data_after(reader, run, lambda position, _: position == last)
    if not data:
        name = run.definition.step_name(step)
        raise InvalidTransition(f"Workflow {run.id} has never reached step {name!r}. Choose a step in its timeline.")
    return data


def step_index(run: Run, step: str | int) -> int:
    """The index of a step given by name or index."""
    if isinstance(step, bool) or not isinstance(step, str | int):
        raise TypeError(f"A step is given by its name or index, not by a {type(step).__name__}.")
    steps = run.definition.steps
    index = run.definition.positions.get(step, -1) if isinstance(step, str) else step
    if not 0 <= index < len(steps):
        known = ", ".join(f"{number} {each.name!r}" for number, each in enumerate(steps))
        raise ValueError(f"Workflow {run.id} has no step {step!r:.80}; its steps are {known}.")
    return index
