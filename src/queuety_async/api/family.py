"""A bounded part of the tree of runs that one run started."""

from __future__ import annotations

from typing import Final

from queuety_async.api.base import Reading
from queuety_async.api.info import WorkflowInfo, describe
from queuety_async.core.journal import RunRow
from queuety_async.store.queries import RUN_COLUMNS, Loader

CHILDREN_AFTER: Final = f"""
    SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE r.parent = $1 AND r.id > $2 ORDER BY r.parent, r.id LIMIT $3"""
CHILDREN_OF_ANY: Final = f"""
    SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE r.parent IN_INTS($1) ORDER BY r.parent, r.id LIMIT $2"""

DESCENDANTS: Final = 200
DEPTH: Final = 10


class Family(Reading):
    """A page of a run's children, with the first of their descendants."""

    runs: list[WorkflowInfo]
    """Parents before their children, as from `list_workflows(brief=True)`."""
    after: int | None
    """Pass it as `after` for the next page of children; `None` on the last."""
    complete: bool
    """Whether every descendant of this page's children is among `runs`."""


async def read(reader: Loader, parent: int, after: int, limit: int) -> Family:
    found = await reader.fetch(CHILDREN_AFTER, parent, after, limit + 1)
    rows = generation = [RunRow(*row) for row in found[:limit]]
    last = rows[-1].id if len(found) > limit else None
    room, depth = DESCENDANTS, 1
    while generation and room >= 0:
        room *= depth < DEPTH
        below = await reader.fetch(CHILDREN_OF_ANY, [row.id for row in generation], room + 1)
        generation = [RunRow(*row) for row in below[:room]]
        rows = rows + generation
        room, depth = room - len(below), depth + 1
    runs = await reader.build(rows, {}, data=False)
    return Family(runs=[*map(describe, runs.values())], after=last, complete=room >= 0)
