"""Finding out from the other rows what a damaged run can no longer say: its lanes, its waiters and what it holds."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any, Final

from queuety_async.core.commands import salvage
from queuety_async.core.damage import DamagedRun
from queuety_async.core.model import lanes
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.records import BUDGET, LIMIT, SET_ASIDE, Record
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits, named
from queuety_async.store.cache import Cache
from queuety_async.store.encryption import rows as decrypted
from queuety_async.store.interface import Conflict
from queuety_async.store.queries.loader import RUN_COLUMNS
from queuety_async.values.keyring import MARK

log = logging.getLogger("queuety_async")

_LANES: Final = "SELECT run, lane, rank FROM queuety_lanes WHERE run IN_INTS($1)"
# SQL cannot look into what is encrypted, so it lets all of that through.
_MAY_WAIT: Final = f"""
    SELECT j.run, j.seq, j.events, r.status IN ('waiting_for_workflows', 'paused')
    FROM queuety_runs r CROSS JOIN queuety_journal j
    WHERE r.ended_at IS NULL AND j.run = r.id AND j.seq >= r.base AND r.id >= $2 AND (j.run, j.seq) > ($2, $3)
        AND (j.events LIKE $1 OR j.events LIKE '{MARK}%')
    ORDER BY r.id, j.seq LIMIT 250"""
_MAY_BE_UNDER: Final = f"""
    SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE id > $2 AND (origin LIKE $1 OR origin LIKE '{MARK}%')
    ORDER BY id LIMIT 250"""


class Salvage:
    """Adds follow-ups to one transaction. Its queries scan, which is fine because damage is rare."""

    def __init__(self, tx: Tx, cache: Cache, *, locked: bool) -> None:
        self._tx = tx
        self._cache = cache
        self._loader = cache.loader
        self._locked = locked
        self._set_aside: set[int] = set()
        self._noted: set[int] = set()
        self._cancelled: set[int] = set()
        self._emptied: set[int] = set()
        """The runs whose claims are given up."""
        self._freed: dict[str, int] = {}
        self._forfeited: set[str] = set()

    async def settle(self, called_for: Collection[int], dead: Collection[str]) -> None:
        """Set aside the damaged runs that a lane has `called_for`, and see through those that were cancelled."""
        damaged = [run for run in self._tx.runs.values() if isinstance(run, DamagedRun)]
        aside = [run for run in damaged if run.id in called_for and run.id not in self._set_aside and not run.events]
        cancelled = [run for run in damaged if run.events and run.id not in self._cancelled]
        for run in damaged:
            # One that was cancelled still counts its descendants.
            if (not run.outcome or (run.tree and not run.events)) and run.id not in self._noted:
                self._noted.add(run.id)
                self._tx.then(salvage.note_missed, run)
        if not (aside or cancelled):
            return
        await self._find_lanes([*aside, *cancelled])
        for run in aside:
            self._set_aside.add(run.id)
            # A live worker may still be running a handler, which keeps its place in shared limits.
            run.kept_lanes = {lane: 0 for lane in run.stored_lanes if lane[0] == lanes.WORKER and lane[1:] not in dead}
            self._tx.then(salvage.set_aside, run)
        for run in cancelled:
            self._cancelled.add(run.id)
            run.kept_lanes = {}
            await self._rejoin(run)
        held = [run for run in (*aside, *cancelled) if any(lane[0] == lanes.WORKER for lane in run.stored_lanes)]
        if emptied := [run.id for run in held if not run.kept_lanes]:
            self._emptied.update(emptied)
            await self._free_places()
        if cancelled:
            await self._forfeit_holds(cancelled[0])

    async def take_up(self, run_ids: Collection[int]) -> None:
        """These were set aside, and can be read again."""
        tx = self._tx
        runs, entries = [tx.run(run_id) for run_id in run_ids], {**(tx.record(SET_ASIDE).value or {})}
        await self._find_lanes(runs)
        for run in runs:
            log.warning("Workflow %s can be read again, and goes on.", run.id)
            tx.then(salvage.take_up, run, entries[run.id].places_freed)
            await self._rejoin(run)

    async def _find_lanes(self, runs: Collection[Run]) -> None:
        if not self._locked:
            raise Conflict  # Or a run could begin to wait between the search for waiters and the commit.
        for run in runs:
            run.stored_lanes = {}
        for run_id, lane, rank in await self._loader.fetch(_LANES, [run.id for run in runs]):
            self._tx.runs[run_id].stored_lanes[lane] = rank

    async def _rejoin(self, run: Run) -> None:
        waiters = await self._may_wait_for(run.id)
        # Those of this transaction may not be stored as waiting yet.
        waiters += [other.id for other in self._tx.runs.values() if other.waits]
        self._tx.then(salvage.rejoin, run, [*waiters, *filter(None, [run.parent])])
        for owner in [*(run.origin.caps or ()), *([run.id] if run.tree else ())]:
            stored = await self._may_be_under(owner)
            self._tx.then(salvage.recount_tree, owner, sorted({*stored, *self._tx.runs}))

    async def _may_wait_for(self, awaited: int) -> list[int]:
        found, after = set(), (0, 0)
        while page := await self._loader.fetch(_MAY_WAIT, f"%{awaited}%", *after):
            for run_id, seq, stored, is_waiting in page:
                events = str(decrypted.entry(self._loader.keys, run_id, seq, stored))
                if str(awaited) in events and (is_waiting or "~awaiting" in events):  # A function may, in any status.
                    found.add(run_id)
            after = page[-1][0], page[-1][1]
        return sorted(found)

    async def _may_be_under(self, owner: int) -> list[int]:
        found, after = [], owner
        while page := await self._loader.fetch(_MAY_BE_UNDER, f"%{owner}%", after):
            rows = [decrypted.run(self._loader.keys, RunRow(*row)) for row in page]
            found += [row.id for row in rows if str(owner) in str(row.origin)]
            after = rows[-1].id
        return found

    async def _require_unchanged(self, record: Record[Any]) -> None:
        if record.name not in self._tx.records:
            await self._cache.refresh(self._tx, (), [record.name])
        if self._tx.record_named(record.name).version != record.version:
            raise Conflict

    async def _forfeit_holds(self, run: Run) -> None:
        """Its origin may be lost, so every named budget in which something is held is counted again."""
        held = [record for record in await self._loader.records_under(BUDGET) if record.value and record.value.held]
        if not held or (holders := await self._loader.holders(without=self._cancelled)) is None:
            return
        for record in held:
            name, account = record.name.removeprefix(BUDGET.name), record.value
            if account and name not in self._forfeited and any(leak := named.unclaimed(name, account, holders)):
                await self._require_unchanged(record)
                self._tx.then(salvage.forfeit_holds, run, name, account.period, *leak, not self._forfeited)
                self._forfeited.add(name)

    async def _free_places(self) -> None:
        records = await self._loader.records_under(LIMIT)
        held = await self._loader.places_held(without=self._emptied)
        if held is None:
            return  # Another unreadable run has a claim. All is counted when that is given up.
        leaks = {}
        for record in records:
            if (units := limits.view(record).held - held[record.name] - self._freed.get(record.name, 0)) > 0:
                await self._require_unchanged(record)
                leaks[record.name] = units
                self._freed[record.name] = self._freed.get(record.name, 0) + units
        self._tx.then(salvage.free_places, leaks)
