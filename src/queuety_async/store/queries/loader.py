"""Loading runs, their journals and definitions, and records."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

from queuety_async.core import damage, journal
from queuety_async.core.damage import DamagedRecord, DamagedRun
from queuety_async.core.model import hidden, lanes
from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.records import NO_POLICY, POLICY, UNREADABLE, Policy, Record, RecordKind
from queuety_async.core.model.run import Run, Task
from queuety_async.definition.models import Definition
from queuety_async.errors import DamagedData, WorkflowNotFound
from queuety_async.store.encryption import rows as decrypted
from queuety_async.store.interface import Fetch, Row
from queuety_async.values.keyring import Keyring

T = TypeVar("T")

log = logging.getLogger("queuety_async")

RUN_COLUMNS: Final = ", ".join(f"r.{column}" for column in RunRow._fields)

MOVED_RUNS: Final = """
    SELECT p.id FROM PAIRS($1) p LEFT JOIN queuety_runs r ON r.id = p.id WHERE r.id IS NULL OR r.version <> p.n"""
STALE_RUNS: Final = MOVED_RUNS.replace("SELECT p.id", f"SELECT p.id, {RUN_COLUMNS}")
ENTRIES_AFTER: Final = """
    SELECT j.run, j.seq, j.events FROM PAIRS($1) p CROSS JOIN queuety_journal j WHERE j.run = p.id AND j.seq > p.n"""
ENTRY_PAGE: Final = """
    SELECT seq, events FROM queuety_journal WHERE run = $1 AND seq >= $2 AND seq <= $3 ORDER BY seq"""
DEFINITIONS: Final = "SELECT hash, body FROM queuety_definitions WHERE hash IN_TEXTS($1)"
DROP_DEFINITIONS: Final = """
    DELETE FROM queuety_definitions WHERE used_at < $1 AND hash NOT IN (SELECT DISTINCT definition FROM queuety_runs)"""
RECORDS: Final = "SELECT name, stamp, value, due, closed_until FROM queuety_records WHERE name IN_TEXTS($1)"
_RECORDS_PER_PAGE = 500
RECORDS_BETWEEN: Final = f"""
    SELECT name, stamp, value, due, closed_until FROM queuety_records WHERE name >= $1 AND name < $2
    ORDER BY name LIMIT {_RECORDS_PER_PAGE + 1}"""
KEY_OWNERS: Final = "SELECT dispatch_key, run FROM queuety_workflow_dispatch_keys WHERE dispatch_key IN_TEXTS($1)"
EXISTING: Final = "SELECT id FROM queuety_runs WHERE id IN_INTS($1)"
_DEFINITION_OF: Final = "SELECT definition FROM queuety_runs WHERE id = $1"
_CLAIMED: Final = f"SELECT DISTINCT run FROM queuety_lanes WHERE lane > '{lanes.WORKER}' AND lane < '{lanes.WORKER}~'"

_PAGE = 250
"""Runs or entries in one query, so that decoding them does not hold up the event loop."""
_DEFINITIONS_KEPT = 1024
_COMPLAINTS_KEPT = 65_536


def pages(items: Collection[T], size: int = _PAGE) -> Iterator[list[T]]:
    source = iter(items)
    while page := list(itertools.islice(source, size)):
        yield page


class Loader:
    """Reads runs and records through one connection."""

    def __init__(self, fetch: Fetch, keys: Keyring) -> None:
        self.fetch = fetch
        self.keys = keys
        self._definitions: dict[str, Definition] = {}
        self._complaints: set[object] = set()

    def complain(self, message: str, about: object) -> None:
        """Log damage once, however often it is met."""
        if about not in self._complaints:
            if len(self._complaints) >= _COMPLAINTS_KEPT:
                self._complaints.clear()
            self._complaints.add(about)
            log.error("%s", message, extra={"workflow_id": about} if isinstance(about, int) else None)

    def remember(self, stored_hash: str, definition: Definition) -> None:
        if len(self._definitions) >= _DEFINITIONS_KEPT:
            self._definitions = {}
        self._definitions[stored_hash] = definition

    async def definitions(self, hashes: Collection[str]) -> dict[str, Definition]:
        """Those that exist and can be read."""
        found = {each: self._definitions[each] for each in hashes if each in self._definitions}
        if lacking := [each for each in hashes if each not in found and isinstance(each, str)]:
            for stored_hash, body in await self.fetch(DEFINITIONS, lacking):
                with contextlib.suppress(DamagedData), damage.reading(0, "definition"):
                    found[stored_hash] = Definition.model_validate_json(
                        decrypted.definition(self.keys, stored_hash, body)
                    )
                    self.remember(stored_hash, found[stored_hash])
        return found

    async def build(self, rows: Sequence[RunRow], known: Mapping[int, Run], *, data: bool = True) -> dict[int, Run]:
        """The runs of these rows; those in `known` are brought up to date. Without `data`, headers only.

        One that cannot be read comes as a `DamagedRun`.
        """
        if not rows:
            return {}
        rows = [decrypted.run(self.keys, row) for row in rows]
        entries: dict[int, dict[int, str]] = defaultdict(dict)
        seen = {row.id: max(row.base - 1, known[row.id].version if row.id in known else 0) for row in rows}
        try:
            definitions = await self.definitions({row.definition for row in rows})
            for run_id, seq, events in await self.fetch(ENTRIES_AFTER, seen) if data else ():
                entries[run_id][seq] = decrypted.entry(self.keys, run_id, seq, events)
        except DamagedData:  # A page of the file, which may hold nothing of the other runs.
            if len(rows) == 1:
                return {rows[0].id: self._stand_in(rows[0], damage.reason(rows[0].id, "data", "the file is damaged"))}
            return {key: run for row in rows for key, run in (await self.build([row], known, data=data)).items()}
        runs: dict[int, Run] = {}
        for row in rows:
            mine = entries[row.id]
            try:
                if row.definition not in definitions:
                    raise DamagedData(damage.reason(row.id, "definition", "missing or invalid"))
                texts = [mine.get(seq, "") for seq in range(seen[row.id] + 1, row.version + 1)] if data else []
                if not all(texts):
                    raise DamagedData(damage.reason(row.id, "journal", "an entry is missing"))
                runs[row.id] = journal.load(row, definitions[row.definition], texts, known.get(row.id))
            except DamagedData as error:
                # Between the queries it may have been purged, or a re-encryption may have renamed its definition.
                for (name,) in await self.fetch(_DEFINITION_OF, row.id):
                    if row.definition not in definitions and await self.definitions([name]):
                        runs |= await self.build([row._replace(definition=name)], known, data=data)
                    else:
                        runs[row.id] = self._stand_in(row, str(error))
        return runs

    def _stand_in(self, row: RunRow, reason: str) -> DamagedRun:
        run = journal.stand_in(row, reason)
        if not run.finished:
            self.complain(reason, row.id)
        return run

    async def runs(self, ids: Collection[int], known: Mapping[int, Run], *, data: bool = True) -> dict[int, Run | None]:
        """Those of the runs that are new to `known` or have moved; `None` for those that do not exist."""
        found: dict[int, Run | None] = {}
        for page in pages(ids):
            stale = await self.fetch(STALE_RUNS, {i: known[i].version if i in known else 0 for i in page})
            built = await self.build([RunRow(*row[1:]) for row in map(tuple, stale) if row[1]], known, data=data)
            found.update((row[0], built.get(row[0])) for row in stale)
        return found

    async def exists(self, run_id: int) -> bool:
        return bool(await self.fetch(EXISTING, [run_id]))

    async def claimed(self) -> set[int]:
        """The runs of which a worker holds a task."""
        return {row[0] for row in await self.fetch(_CLAIMED)}

    async def records(self, names: Collection[str]) -> dict[str, Record[Any]]:
        found: dict[str, Record[Any]] = {name: Record(name) for name in names}
        if names:
            found.update((row[0], self._record(row)) for row in await self.fetch(RECORDS, [*names]))
        return found

    async def value(self, kind: RecordKind[T]) -> T | None:
        return (await self.records([kind.name]))[kind.name].value

    async def policy(self) -> Policy:
        return await self.value(POLICY) or NO_POLICY

    async def records_under(self, kind: RecordKind[T], beginning: str = "") -> list[Record[T]]:
        """All the records of a kind, by name."""
        return [record async for page in self.record_pages(kind, beginning) for record in page]

    async def record_pages(self, kind: RecordKind[T], beginning: str = "") -> AsyncIterator[list[Record[T]]]:
        """A few at a time, so that very many do not hold up the event loop."""
        first = kind.name + beginning
        end = first[:-1] + chr(ord(first[-1]) + 1)
        while True:
            rows = await self.fetch(RECORDS_BETWEEN, first, end)
            yield [record for record in map(self._record, rows[:_RECORDS_PER_PAGE]) if record.value is not None]
            if len(rows) <= _RECORDS_PER_PAGE:
                return
            first = rows[-1][0]

    def _record(self, row: Row) -> Record[Any]:
        text = decrypted.record(self.keys, row[0], row[2])
        record: Record[Any] = Record(row[0], row[1], (text, row[3], row[4]))
        try:
            record.restore()
        except Exception as error:
            self.complain(
                f"The stored record {row[0]!r} is damaged ({type(error).__name__}) and counts as absent. "
                f"What it held is kept as {UNREADABLE.name + row[0]!r}. Set it up again if it is a schedule, or the "
                "policy of paused queues, cost budgets and webhooks.",
                (row[0], row[1]),
            )
            return DamagedRecord(row[0], row[1], held=ascii(text))
        return record

    async def holders(self, without: Collection[int] = ()) -> list[tuple[Run, Task]] | None:
        """The stored claims, or `None` if one of them cannot be read."""
        ids = (await self.claimed()).difference(without)
        runs = [*filter(None, (await self.runs(ids, {}, data=False)).values())]
        if any(isinstance(run, DamagedRun) for run in runs):
            return None
        return [(run, task) for run in runs for task in (*run.claimed.values(), *run.revoked.values())]

    async def places_held(self, without: Collection[int] = ()) -> Counter[str] | None:
        """How much of each shared limit the stored claims hold, or `None` if one of them cannot be read."""
        if (holders := await self.holders(without)) is None:
            return None
        held: Counter[str] = Counter()
        for _, task in holders:
            held.update(task.limits)
        if self.keys.label:  # A claim from before encryption names a record that may have moved since.
            policy = await self.policy()
            held.update({hidden.name(policy, name): units for name, units in held.items() if hidden.reveals(name)})
        return held

    async def key_owners(self, keys: Collection[str]) -> dict[str, int | None]:
        found: dict[str, int | None] = dict.fromkeys(keys)
        if keys:
            found.update((row[0], row[1]) for row in await self.fetch(KEY_OWNERS, [*keys]))
        return found

    async def entry_page(self, run_id: int, first: int, last: int) -> Sequence[Row]:
        """`(seq, events)` of a run's journal entries from `first` to `last`."""
        page = await self.fetch(ENTRY_PAGE, run_id, first, last)
        return [(seq, decrypted.entry(self.keys, run_id, seq, events)) for seq, events in page]

    async def entries(self, run_id: int, first: int, last: int, size: int = _PAGE) -> AsyncIterator[tuple[int, str]]:
        """Every entry from `first` to `last`, a page at a time: an open cursor stalls checkpoints."""
        while first <= last:
            page = await self.entry_page(run_id, first, min(last, first + size - 1))
            if not page or page[0][0] != first:
                if not await self.exists(run_id):
                    raise WorkflowNotFound(run_id)  # Purged while it was being read.
                raise DamagedData(damage.reason(run_id, "journal", "an entry is missing"))
            for seq, events in page:
                if seq != first:
                    break
                yield seq, events
                first += 1
