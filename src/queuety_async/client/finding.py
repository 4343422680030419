"""Finding a run by its key, and failures by what they have in common."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, Unpack

from queuety_async.client.functions.run import Run
from queuety_async.client.model import Model
from queuety_async.client.runs.filters import RunFilter, selection
from queuety_async.core.model.records import UNIQUE
from queuety_async.definition.arguments import COUNT, check
from queuety_async.definition.tags import Key, as_text, key_text
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries.selecting import Search


class FailureGroup(Model):
    """The failed runs of one workflow that have the same step and type of error."""

    name: str
    step: str | None
    error_type: str
    count: int
    first: datetime
    """When the first of them failed."""
    last: datetime
    example: int
    """The id of the newest of them."""
    message: str | None
    """The example's error message, if it can be read."""


async def find(engine: Engine, key: Key) -> Run[Any] | None:
    """The run with this idempotency key, or else the unfinished one with this `unique` name, or `None`."""
    text, reader = key_text(key, "key"), engine.reader
    found = (await reader.key_owners([text]))[text]
    if found is None:
        name = f"{UNIQUE.name}={as_text(key)}"
        found = (await reader.records([name]))[name].value
    return None if found is None else Run(found, engine.owner)


async def failure_groups(engine: Engine, *, limit: int = 100, **filters: Unpack[RunFilter]) -> list[FailureGroup]:
    """The failed runs that the filter selects, by workflow, step and error type, the largest group first."""
    where, limit = selection(filters), check(COUNT, limit, "limit")
    groups = await (await Search.begin(engine.reader.fetch, where)).failures()
    largest = sorted(groups, key=lambda group: (group.runs, group.newest), reverse=True)[:limit]
    examples = await engine.reader.runs([group.newest for group in largest], {}, data=False)
    return [
        FailureGroup(
            name=group.name,
            step=group.step or None,
            error_type=group.error_type,
            count=group.runs,
            first=datetime.fromtimestamp(group.first, UTC),
            last=datetime.fromtimestamp(group.last, UTC),
            example=group.newest,
            message=run.error.message if (run := examples.get(group.newest)) and run.error else None,
        )
        for group in largest
    ]
