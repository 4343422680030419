"""Deleting ended runs, in batches small enough to share commits with other work."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator

from queuety_async.core.commands import purging
from queuety_async.core.model.run import Run
from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.process import Process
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


def batches(runs: Iterable[Run]) -> Iterator[list[int]]:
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


async def sweep(process: Process, age: float) -> tuple[int, int]:
    """Delete the runs that ended at least `age` seconds ago. Returns how many went, and how many were spared."""
    cutoff = process.settings.clock() - age
    place: tuple[float | None, int] = (float("-inf"), 0)
    deleted = seen = 0
    while page := await queries.ended(process.store.read, cutoff, place):
        headers = await process.reader.build(
            [row for row, has_live_parent in page if not has_live_parent], {}, data=False
        )
        for batch in batches(headers.values()):
            deleted += await process.writer.call(None, purging.purge, batch, cutoff)
        seen += len(page)
        last = page[-1][0]
        place = (last.ended_at, last.id)
    return deleted, seen - deleted


async def drop_definitions(process: Process) -> None:
    # Definitions are dated by the store's clock, whatever the runtime's says.
    await process.writer.call(None, purging.drop_definitions, process.store.now() - _DEFINITIONS_SPARED)


async def serve(process: Process) -> None:
    """Runs for the life of a worker that has `retention`."""
    age = process.settings.retention
    assert age is not None
    definitions_due = time.monotonic() + _LONGEST_REST
    while True:
        rest = min(max(age / 10, _SHORTEST_REST), _LONGEST_REST)
        try:
            _, spared = await sweep(process, age)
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
