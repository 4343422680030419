"""The runs and records this process saw last. They may be stale: each commit checks their versions."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Collection, Container
from typing import Final

from queuety_async.core.journal import Changes
from queuety_async.core.records import Record
from queuety_async.core.run import Run
from queuety_async.core.tx import Missing, Tx
from queuety_async.store.interface import Store
from queuety_async.store.queries import Loader

DEFINITION_TRUST: Final = 600.0
"""Seconds for which a stored definition is taken to be still there. Purging spares them far longer."""

_MOST_RUNS = 16_384
_MOST_BYTES = 64 * 2**20
_FEWEST_RUNS = 16
_ROOMY = 64
_MOST_RECORDS = 4096


class Cache:
    def __init__(self, store: Store, *, worker: bool = False) -> None:
        self._store = store
        self._worker = worker
        self._loader = Loader(store.fetch)
        self.runs: OrderedDict[int, Run] = OrderedDict()
        self.records: dict[str, Record] = {}
        self._bytes = 0
        self._sizes: dict[int, int] = {}
        self._stored_definitions: set[str] = set()
        self._trust_until = 0.0

    async def refresh(self, tx: Tx, runs: Collection[int], records: Collection[str]) -> None:
        """Load these, or bring them up to date. The transaction must not have touched them."""
        for run_id, run in (await self._loader.runs(runs, self.runs)).items():
            if run is None:
                self.runs.pop(run_id, None)
                tx.absent.add(run_id)
            else:
                self.runs[run_id] = run
        self.records.update(await self._loader.records(records))

    async def supply(self, tx: Tx, wanted: Collection[Missing]) -> None:
        """Load everything that commands have asked for."""
        runs = {run_id for missing in wanted for run_id in missing.runs if run_id not in self.runs}
        records = {name for missing in wanted for name in missing.records if name not in self.records}
        await self.refresh(tx, runs - tx.runs.keys(), records)
        tx.keys.update(
            await self._loader.key_owners({key for missing in wanted for key in missing.keys} - tx.keys.keys())
        )
        if (count := sum(missing.ids for missing in wanted) - len(tx.ids)) > 0:
            tx.ids.extend(await self._store.new_ids(count))

    def omit_stored_definitions(self, changes: Changes) -> None:
        if changes.definitions:
            if time.time() > self._trust_until or len(self._stored_definitions) > _MOST_RUNS:
                self._stored_definitions.clear()
                self._trust_until = time.time() + DEFINITION_TRUST
            changes.definitions = {k: v for k, v in changes.definitions.items() if k not in self._stored_definitions}

    def committed(self, tx: Tx, changes: Changes, in_use: Container[int]) -> None:
        """Note what was stored, and let go of the runs used longest ago."""
        for definition in changes.definitions.values():
            self._stored_definitions.add(definition.hash)
            self._loader.remember(definition)
        runs, sizes = self.runs, self._sizes
        for run_id, run in tx.runs.items():
            # A run that is new in a client is about to be moved by some worker.
            done_with = not run.parent if run.finished else not self._worker and run.version == 1
            if done_with and len(runs) > _ROOMY and run_id not in in_use:
                # Under load, dropping these while they are young spares the garbage collector most of its work.
                runs.pop(run_id, None)
                self._bytes -= sizes.pop(run_id, 0)
                continue
            size = run.state_bytes + run.journal_bytes
            self._bytes += size - sizes.get(run_id, 0)
            sizes[run_id] = size
            if run_id in runs:
                runs.move_to_end(run_id)
        for _ in range(len(runs) - _FEWEST_RUNS):
            if len(runs) <= _MOST_RUNS and self._bytes <= _MOST_BYTES:
                break
            run_id = next(iter(runs))
            if run_id in in_use:
                runs.move_to_end(run_id)
            else:
                del runs[run_id]
                self._bytes -= sizes.pop(run_id, 0)
        if len(sizes) > len(runs) + _MOST_RUNS:  # Purged runs leave their sizes behind.
            self._sizes = {run_id: size for run_id, size in sizes.items() if run_id in runs}
            self._bytes = sum(self._sizes.values())
        if len(self.records) > _MOST_RECORDS:
            self.records.clear()
