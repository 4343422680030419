"""Deleting ended runs, in batches small enough to share commits with other work."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence

from queuety_async.core.commands import purging
from queuety_async.core.model.run import Run
from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.process import Process
from queuety_async.store.queries import pages
from queuety_async.store.queries import runs as queries

log = logging.getLogger("queuety_async")

_BATCH_BYTES = 16 * 2**20
_BYTES_PER_ENTRY = 400
_SHORTEST_REST = 0.05
_LONGEST_REST = 60.0
_REST_PER_SPARED = 1e-3
"""Each round looks at the spared runs again, so the rest after it grows with their number."""
_DEFINITIONS_EVERY = 3600.0
_DEFINITIONS_SPARED = 86400.0
"""Far longer than any process trusts a definition to be stored (`cache.DEFINITION_TRUST`)."""


def _batches(runs: Iterable[Run]) -> Iterator[list[int]]:
    """The writer loads what it deletes, so large runs go in smaller batches."""
    batch: list[int] = []
    size = 0
    for run in runs:
        batch.append(run.id)
        size += run.state_bytes + run.version * _BYTES_PER_ENTRY
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


async def stored_batches(process: Process, run_ids: Sequence[int]) -> AsyncIterator[list[int]]:
    """Those of the runs that exist, in order, as many at a time as one commit should load.

    Between pages it rests for as long as the last one took, so that a huge tree leaves room for live traffic.
    """
    began = time.monotonic()
    for number, page in enumerate(pages(run_ids)):
        if number:
            await asyncio.sleep(time.monotonic() - began)
            began = time.monotonic()
        headers = await process.reader.runs(page, {}, data=False)
        for batch in _batches(filter(None, map(headers.get, page))):
            yield batch


async def sweep(process: Process, ages: Mapping[str, float]) -> tuple[int, int]:
    """Delete the runs that ended at least so many seconds ago, by outcome. Returns how many went, and were spared."""
    now = process.settings.clock()
    cutoffs = {outcome: now - age for outcome, age in ages.items()}
    place: tuple[float | None, int] = (float("-inf"), 0)
    deleted = seen = 0
    while page := await queries.ended(process.store.read, max(cutoffs.values()), place):
        rows = [row for row, is_held in page if not is_held and purging.expired(row.status, row.ended_at, cutoffs)]
        for batch in _batches((await process.reader.build(rows, {}, data=False)).values()):
            deleted += await process.writer.call(None, purging.purge, batch, cutoffs)
        seen += len(page)
        last = page[-1][0]
        place = (last.ended_at, last.id)
    return deleted, seen - deleted


async def drop_definitions(process: Process) -> None:
    # Definitions are dated by the store's clock, whatever the runtime's says.
    await process.writer.call(None, purging.drop_definitions, process.store.now() - _DEFINITIONS_SPARED)


async def serve(process: Process) -> None:
    """Runs for the life of a worker that has `retention`."""
    ages = process.settings.retention
    assert ages
    definitions_due = time.monotonic() + _LONGEST_REST
    while True:
        rest = min(max(min(ages.values()) / 10, _SHORTEST_REST), _LONGEST_REST)
        try:
            _, spared = await sweep(process, ages)
            rest += spared * _REST_PER_SPARED
            if time.monotonic() > definitions_due:
                await drop_definitions(process)
                definitions_due = time.monotonic() + _DEFINITIONS_EVERY
        except StoreUnavailable:
            pass  # The writer reports the outage, and the next round deletes what this one could not.
        except Exception:
            log.exception("Could not delete ended runs; trying again later.")
            rest = _LONGEST_REST
        await asyncio.sleep(rest)
