"""`q.reencrypt`: bringing all that is stored under the first key, beside live work."""

from __future__ import annotations

import asyncio
import time
from typing import Any, Final

from queuety_async.client.runs.bulk import BulkProgress, OnProgress, check_progress
from queuety_async.core.commands import reencrypting
from queuety_async.core.model import hidden
from queuety_async.core.model.records import LIMIT, UNIQUE
from queuety_async.runtime.engine import Engine
from queuety_async.store.encryption import rewriting, rows
from queuety_async.store.encryption.rows import Table
from queuety_async.store.queries import runs as queries
from queuety_async.values.keyring import VARIABLE

_LAST_NAME: Final = "\x7f"


class _Sweep:
    def __init__(self, engine: Engine, secret: str) -> None:
        self._engine = engine
        self._store = engine.store
        self._secret = secret
        self._rested_at = time.monotonic()

    async def _rest(self) -> None:
        """For as long as the work took, which leaves at least half of the database's time to others."""
        await asyncio.sleep(time.monotonic() - self._rested_at)
        self._rested_at = time.monotonic()

    async def _rewrite(self, table: Table, after: tuple[Any, ...], last: int | str) -> set[int]:
        """Returns the runs whose rows it rewrote."""
        changed: set[int] = set()
        async for page in rewriting.rewrite(self._store, table, after, last):
            changed.update(key for key in page if isinstance(key, int))
            await self._rest()
        return changed

    async def runs(self, progress: OnProgress) -> int:
        """Returns how many had something to rewrite. Those that are made from now on have nothing."""
        total, newest = await rewriting.extent(self._store)
        seen = changed = last = 0
        progress(BulkProgress(total, seen, changed))
        while page := await rewriting.run_ids(self._store, last, newest):
            first, last = page[0], page[-1]
            await rewriting.hide_definitions(self._store, self._secret, first, last)
            changed += len(
                await self._rewrite(rows.JOURNAL, (first, 0), last)
                | await self._rewrite(rows.ARTIFACTS, (first, ""), last)
                | await self._rewrite(rows.RUNS, (first - 1,), last)
            )
            seen += len(page)
            progress(BulkProgress(max(total, seen), seen, changed))
            await self._rest()
        return changed

    async def shared(self) -> None:
        while await rewriting.drop_plain_definitions(self._store):
            await self._rest()
        await self._rewrite(rows.DEFINITIONS, (hidden.MARK,), _LAST_NAME)
        await self._rewrite(rows.RECORDS, ("",), _LAST_NAME)

    async def names(self) -> None:
        """Those from before encryption, in lanes and of records."""
        reader, writer = self._engine.reader, self._engine.writer
        ids = [0]
        while ids := await queries.unfinished(reader.fetch, ids[-1]):
            headers = filter(None, (await reader.runs(ids, {}, data=False)).values())
            if queued := [run.id for run in headers if reencrypting.revealing_tasks(run)]:
                await writer.call(None, reencrypting.hide_lanes, queued)
            await self._rest()
        for kind in (LIMIT, UNIQUE):
            after = kind.name
            while page := await rewriting.record_names(self._store, after, kind.name + hidden.MARK):
                after = page[-1]
                if names := [*filter(hidden.reveals, page)]:
                    await writer.call(None, reencrypting.hide_records, names)
                await self._rest()


async def reencrypt(engine: Engine, *, progress: OnProgress | None = None) -> int:
    """Encrypt with the first key whatever is plain or has another key, and return in how many runs that was.

    On return the other keys can be dropped. Work goes on meanwhile. Each small batch commits on its own, and a call
    that is repeated after an interruption skips what is done. `progress` is called after each batch.
    Raises `InvalidTransition` if a process wrote with another key meanwhile.
    """
    check_progress(progress)
    keys = engine.store.keys
    if not keys.ids:
        raise ValueError(f"There is no key to encrypt with. Set encryption_keys or {VARIABLE}.")
    encryption = await engine.writer.call(None, reencrypting.begin, keys.ids[0])
    assert encryption.sweep
    await engine.store.outwait()
    sweep = _Sweep(engine, encryption.secret)
    changed = await sweep.runs(progress or (lambda _: None))
    await sweep.shared()
    if encryption.plain:
        await sweep.names()
    await engine.writer.call(None, reencrypting.finish, encryption.sweep)
    return changed
