"""The runs and records this process saw last. They may be stale: each commit checks their versions."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from collections.abc import Collection, Container
from typing import Any, Final

from msgspec import DecodeError

from queuety_async.core import journal
from queuety_async.core.damage import DamagedRecord, DamagedRun
from queuety_async.core.journal import Changes
from queuety_async.core.model.accounts import SharedAccount
from queuety_async.core.model.records import LIMIT, POLICY, UNIQUE, Record
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import ADOPTED, GUARDIAN
from queuety_async.core.model.tx import Missing, Tx
from queuety_async.core.spending import budgets
from queuety_async.errors import DamagedData
from queuety_async.store.interface import Session
from queuety_async.store.queries import Loader

DEFINITION_TRUST: Final = 600.0
"""Seconds for which a stored definition is taken to be still there. Purging spares them far longer."""

_CHILDREN: Final = "SELECT id FROM queuety_runs WHERE parent = $1"
_LIVE_DESCENDANTS: Final = """
    WITH RECURSIVE tree(id, ended_at) AS (
        SELECT id, ended_at FROM queuety_runs WHERE parent = $1
        UNION ALL SELECT r.id, r.ended_at FROM tree JOIN queuety_runs r ON r.parent = tree.id
    )
    SELECT count(*) FROM tree WHERE ended_at IS NULL"""
_UNIQUE: Final = "SELECT name FROM queuety_records WHERE name > 'unique:' AND name < 'unique;' AND value = $1"
_STAMP: Final = "SELECT stamp FROM queuety_records WHERE name = $1"

_LARGE_RECORD = 16_384
_MOST_RUNS = 16_384
_MOST_BYTES = 64 * 2**20
_FEWEST_RUNS = 16
_ROOMY = 64
_MOST_RECORDS = 4096


class Cache:
    def __init__(self, store: Session, *, worker: bool = False) -> None:
        self._store = store
        self.worker = worker
        self.loader = Loader(store.fetch, store.keys)
        self.runs: OrderedDict[int, Run] = OrderedDict()
        self.records: dict[str, Record[Any]] = {}
        self.damaged: set[int | str] = set()
        """The runs and records that are here as stand-ins."""
        self._bytes = 0
        self._sizes: dict[int, int] = {}
        self._stored_definitions: set[str] = set()
        self._trust_until = 0.0

    async def refresh(self, tx: Tx, runs: Collection[int], records: Collection[str]) -> None:
        """Load these, or bring them up to date. The transaction must not have touched them."""
        for run_id, run in (await self.loader.runs(runs, self.runs)).items():
            if run is None:
                self.runs.pop(run_id, None)
                tx.absent.add(run_id)
            else:
                self.runs[run_id] = run
                if type(run) is DamagedRun:
                    self.damaged.add(run_id)
                    await self._fill_in(run)
        if POLICY.name in records and await self._is_large_and_unchanged(self.records.get(POLICY.name)):
            records = {*records} - {POLICY.name}
        for name, record in (await self.loader.records(records)).items():
            self.records[name] = record
            if type(record) is DamagedRecord:
                self.damaged.add(name)
                if name.startswith(LIMIT.name) and (held := await self.loader.places_held()) and held[name]:
                    record.value = SharedAccount(held=held[name])

    async def _is_large_and_unchanged(self, record: Record[Any] | None) -> bool:
        """Every transaction reads the policy, which may hold the budgets of thousands of groups."""
        if record is None or len(record.stored[0] or "") < _LARGE_RECORD:
            return False
        return [row[0] for row in await self.loader.fetch(_STAMP, record.name)] == [record.version]

    async def _fill_in(self, run: DamagedRun) -> None:
        """Give a stand-in what a cancel needs, as far as other rows tell it."""
        children = [row[0] for row in await self.loader.fetch(_CHILDREN, run.id)]
        for child in children:
            run.data.flag(ADOPTED, child)
        eldest = (await self.loader.runs(children[:1], {}, data=False)).values()
        if any(child and run.id in (child.origin.caps or ()) for child in eldest):
            # Nobody can tell how much of its tree cap is left.
            budgets.set_limits(run, {budgets.TREE_LIMIT: 0})
            run.tree_live = (await self.loader.fetch(_LIVE_DESCENDANTS, run.id))[0][0]
        if run.parent and not run.origin.caps and run.row.ended_at is None:  # Its origin may be lost.
            run.origin.caps = await self._caps_over(run)
        if not run.origin.unique:
            for (name,) in await self.loader.fetch(_UNIQUE, str(run.id)):
                run.origin.unique = name.removeprefix(UNIQUE.name)

    async def _guardian(self, run: Run) -> int | None:
        """Who took the place of its parent, if that was purged and its journal can be read."""
        guardian = run.parent
        with contextlib.suppress(DamagedData, DecodeError, UnicodeError):
            async for _, entry in self.loader.entries(run.id, 1, run.version):
                ops = [op for event in journal.events([entry]) for op in event.ops if op.space == GUARDIAN.name]
                guardian = int(ops[-1].value or 0) if ops else guardian
        return guardian

    async def _caps_over(self, run: Run) -> list[int]:
        """From the run above it. One that is damaged too may have a cap."""
        guardian = await self._guardian(run)
        above = (await self.loader.runs([guardian], {}, data=False)).get(guardian) if guardian else None
        if isinstance(above, DamagedRun):
            return [*(above.origin.caps or await self._caps_over(above)), above.id]
        return [*(above.origin.caps or ()), *([above.id] if above.tree else ())] if above else []

    def forget_damaged(self) -> None:
        """A stand-in lasts for one transaction, so what is done to it leaves no trace and a repair is noticed."""
        for key in self.damaged:
            if isinstance(key, int):
                self.runs.pop(key, None)
            else:
                self.records.pop(key, None)
        self.damaged.clear()

    async def supply(self, tx: Tx, wanted: Collection[Missing]) -> None:
        """Load everything that commands have asked for."""
        runs = {run_id for missing in wanted for run_id in missing.runs if run_id not in self.runs}
        records = {name for missing in wanted for name in missing.records if name not in self.records}
        await self.refresh(tx, runs - tx.runs.keys(), records)
        tx.keys.update(
            await self.loader.key_owners({key for missing in wanted for key in missing.keys} - tx.keys.keys())
        )
        if (count := sum(missing.ids for missing in wanted) - len(tx.ids)) > 0:
            tx.ids.extend(await self._store.new_ids(count))

    def omit_stored_definitions(self, changes: Changes) -> None:
        if changes.definitions:
            if time.monotonic() > self._trust_until or len(self._stored_definitions) > _MOST_RUNS:
                self._stored_definitions.clear()
                self._trust_until = time.monotonic() + DEFINITION_TRUST
            changes.definitions = {k: v for k, v in changes.definitions.items() if k not in self._stored_definitions}

    def committed(self, tx: Tx, changes: Changes, in_use: Container[int]) -> None:
        """Note what was stored, and let go of the runs used longest ago."""
        for name, each in changes.definitions.items():
            self._stored_definitions.add(name)
            self.loader.remember(name, each.definition)
        runs, sizes = self.runs, self._sizes
        for run_id, run in tx.runs.items():
            # A run that is new in a client is about to be moved by some worker.
            done_with = not (run.parent or run.tree_live) if run.finished else not self.worker and run.version == 1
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
