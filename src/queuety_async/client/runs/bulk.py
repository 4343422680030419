"""Changing all the runs that a filter selects, a few at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias, Unpack

from queuety_async.client.runs.filters import RunFilter, among, bulk_selection
from queuety_async.core.commands import bulk
from queuety_async.core.model.selection import Selection
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.services.retention import stored_batches
from queuety_async.store.queries import pages
from queuety_async.store.queries.selecting import Search

_PAGE = 1000
_BATCH = 100
_REST = 2.0
"""After each batch it rests this many times as long as the batch took, which leaves the rest to live traffic."""
_LONGEST_REST = 2.0
"""Seconds. A batch that took longer was waiting for the database, not working."""
UNFINISHED = [each for each in WorkflowStatus if each not in ("completed", "failed", "cancelled")]


@dataclass(frozen=True, slots=True)
class BulkProgress:
    """How far a bulk change has come."""

    total: int
    """How many runs the filter selected at the start."""
    seen: int
    changed: int
    checking: bool = False
    """It is going through the runs a first time, to see whether any forbids the change."""


OnProgress: TypeAlias = Callable[[BulkProgress], object]


def check_progress(progress: OnProgress | None) -> None:
    if progress is not None and (not callable(progress) or asyncio.iscoroutinefunction(progress)):
        raise TypeError("progress is a plain function that takes a BulkProgress, as in progress=print.")


async def change_all(
    engine: Engine, where: Selection, change: Callable[[list[int]], Awaitable[int]], progress: OnProgress | None
) -> int:
    """Call `change` with each batch of the selected runs, oldest first, and add up what it returns.

    A run may have changed or gone since it was found, so `change` must ask `where.still_holds` in its commit. Runs
    dispatched meanwhile are left out. Nothing is kept between batches, so a call that was killed can be made again.
    """
    check_progress(progress)
    search = await Search.begin(engine.reader.fetch, where)
    total = await search.count() if progress else 0
    seen = changed = 0
    if progress:
        progress(BulkProgress(total, seen, changed))
    clock = engine.loop.time
    began = clock()
    async for page in search.oldest_first(_PAGE):
        for ids in pages(page, _BATCH):
            if seen:
                await asyncio.sleep(min(_REST * (clock() - began), _LONGEST_REST))
                began = clock()
            async for batch in stored_batches(engine, ids):
                changed += await change(batch)
            seen += len(ids)
            if progress:
                progress(BulkProgress(max(total, seen), seen, changed))
    return changed


async def retry_workflows(
    engine: Engine,
    *,
    after_cleanup: bool = False,
    dry_run: bool = False,
    progress: OnProgress | None = None,
    **filters: Unpack[RunFilter],
) -> int:
    """Retry the failed runs that the filter selects, as `retry_workflow` does, and return how many.

    Those that it would refuse, such as compensated ones, are left as they are. `dry_run` only counts. `progress`
    is called after each batch.
    """
    where = among(bulk_selection(filters), ["failed"])
    return await change_all(
        engine, where, lambda ids: engine.writer.call(None, bulk.retry, ids, where, after_cleanup, dry_run), progress
    )


async def cancel_workflows(
    engine: Engine,
    *,
    cascade: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: OnProgress | None = None,
    **filters: Unpack[RunFilter],
) -> int:
    """Cancel the unfinished runs that the filter selects, as `cancel_workflow` does, and return how many.

    Failed runs are cancelled only if `status` or `error_type` asks for them. `dry_run` only counts. `progress`
    is called after each batch.
    """
    where = bulk_selection(filters)
    where = among(where, [*UNFINISHED, "failed"] if where.statuses or where.error_type else UNFINISHED)
    return await change_all(
        engine, where, lambda ids: engine.writer.call(None, bulk.cancel, ids, where, cascade, force, dry_run), progress
    )
