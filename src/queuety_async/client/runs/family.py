"""A bounded part of the tree of runs that one run started."""

from __future__ import annotations

from typing import Final

from queuety_async.client.model import Model
from queuety_async.client.runs.info import WorkflowInfo, describe
from queuety_async.definition.arguments import COUNT, check, run_id
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import runs as queries

DESCENDANTS: Final = 200
DEPTH: Final = 10


class Family(Model):
    """A page of a run's children, with the first of their descendants."""

    runs: list[WorkflowInfo]
    """Parents before their children, as from `list_workflows(brief=True)`."""
    after: int | None
    """Pass it as `after` for the next page of children; `None` on the last."""
    complete: bool
    """Whether every descendant of this page's children is among `runs`."""


async def workflow_children(engine: Engine, workflow_id: int, *, after: int | None = None, limit: int = 50) -> Family:
    """The runs that this one started, oldest first, with up to 200 of their descendants, 10 levels deep."""
    first = 0 if after is None else run_id(after)
    reader, parent, limit = engine.reader, run_id(workflow_id), check(COUNT, limit, "limit")
    found = await queries.children(reader.fetch, parent, first, limit + 1)
    rows = generation = found[:limit]
    last = rows[-1].id if len(found) > limit else None
    room, depth = DESCENDANTS, 1
    while generation and room >= 0:
        room *= depth < DEPTH
        below = await queries.children_of_any(reader.fetch, [row.id for row in generation], room + 1)
        generation = below[:room]
        rows = rows + generation
        room, depth = room - len(below), depth + 1
    runs = await reader.build(rows, {}, data=False)
    return Family(runs=[*map(describe, runs.values())], after=last, complete=room >= 0)
