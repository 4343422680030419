"""The engine's reads, in SQL that both stores share."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

from queuety_async.core import journal
from queuety_async.core.journal import RunRow
from queuety_async.core.records import POLICY, WORKER, Record
from queuety_async.core.run import Run
from queuety_async.definition.models import Definition
from queuety_async.store.interface import Fetch, Row

T = TypeVar("T")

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
RECORDS: Final = "SELECT name, version, value, due, closed_until FROM queuety_records WHERE name IN_TEXTS($1)"
RECORDS_BETWEEN: Final = """
    SELECT name, version, value, due, closed_until FROM queuety_records WHERE name > $1 AND name < $2 ORDER BY name"""
KEY_OWNERS: Final = "SELECT dispatch_key, run FROM queuety_workflow_dispatch_keys WHERE dispatch_key IN_TEXTS($1)"
# Hops from lane to lane along the index, so the cost does not depend on how long the lanes are.
LANE_HEADS: Final = """
    WITH RECURSIVE found(lane) AS (
        SELECT (SELECT lane FROM queuety_lanes WHERE lane > '' ORDER BY lane LIMIT 1)
        UNION ALL
        SELECT (SELECT lane FROM queuety_lanes WHERE lane > found.lane ORDER BY lane LIMIT 1)
        FROM found WHERE found.lane IS NOT NULL
    )
    SELECT lane, (SELECT rank FROM queuety_lanes l WHERE l.lane = found.lane ORDER BY rank LIMIT 1)
    FROM found WHERE lane IS NOT NULL"""
NOTABLE_RECORDS: Final = f"""
    SELECT name, due, closed_until, value FROM queuety_records WHERE name = '{POLICY}'
    UNION ALL SELECT name, due, closed_until, '' FROM queuety_records WHERE name > '{WORKER}' AND name < '{WORKER}~'
    UNION ALL SELECT name, due, closed_until, '' FROM queuety_records WHERE closed_until > $1
    UNION ALL SELECT * FROM (
        SELECT name, due, closed_until, '' FROM queuety_records WHERE due IS NOT NULL ORDER BY due LIMIT 200
    ) soonest"""

_PAGE = 250
"""Runs or entries in one query, so that decoding them does not hold up the event loop."""
_DEFINITIONS_KEPT = 1024


def pages(items: Collection[T], size: int = _PAGE) -> Iterator[list[T]]:
    source = iter(items)
    while page := list(itertools.islice(source, size)):
        yield page


class Loader:
    """Reads runs and records through one connection."""

    def __init__(self, fetch: Fetch) -> None:
        self.fetch = fetch
        self._definitions: dict[str, Definition] = {}

    def remember(self, definition: Definition) -> None:
        if len(self._definitions) >= _DEFINITIONS_KEPT:
            self._definitions = {}
        self._definitions[definition.hash] = definition

    async def definitions(self, hashes: Collection[str]) -> dict[str, Definition]:
        found = {each: self._definitions[each] for each in hashes if each in self._definitions}
        if lacking := [each for each in hashes if each not in found]:
            for stored_hash, body in await self.fetch(DEFINITIONS, lacking):
                found[stored_hash] = Definition.model_validate_json(body)
                self.remember(found[stored_hash])
        return found

    async def build(self, rows: Sequence[RunRow], known: Mapping[int, Run], *, data: bool = True) -> dict[int, Run]:
        """The runs of these rows; those in `known` are brought up to date. Without `data`, headers only."""
        if not rows:
            return {}
        definitions = await self.definitions({row.definition for row in rows})
        entries: dict[int, dict[int, str]] = defaultdict(dict)
        seen = {row.id: max(row.base - 1, known[row.id].version if row.id in known else 0) for row in rows}
        for run_id, seq, events in await self.fetch(ENTRIES_AFTER, seen) if data else ():
            entries[run_id][seq] = events
        runs = {}
        for row in rows:
            mine = entries[row.id]
            # No entry means that the run was purged between the queries.
            if row.definition in definitions and (row.version in mine or not data):
                texts = [mine[seq] for seq in range(seen[row.id] + 1, row.version + 1)] if data else []
                runs[row.id] = journal.load(row, definitions[row.definition], texts, known.get(row.id))
        return runs

    async def runs(self, ids: Collection[int], known: Mapping[int, Run], *, data: bool = True) -> dict[int, Run | None]:
        """Those of the runs that are new to `known` or have moved; `None` for those that do not exist."""
        found: dict[int, Run | None] = {}
        for page in pages(ids):
            stale = await self.fetch(STALE_RUNS, {i: known[i].version if i in known else 0 for i in page})
            built = await self.build([RunRow(*row[1:]) for row in map(tuple, stale) if row[1]], known, data=data)
            found.update((row[0], built.get(row[0])) for row in stale)
        return found

    async def records(self, names: Collection[str]) -> dict[str, Record]:
        found = {name: Record(name) for name in names}
        if names:
            found.update((row[0], _record(row)) for row in await self.fetch(RECORDS, [*names]))
        return found

    async def policy(self) -> dict[str, Any]:
        """The settings that bind every process: paused queues, cost budgets and webhooks."""
        return (await self.records([POLICY]))[POLICY].value or {}

    async def records_under(self, prefix: str) -> list[Record]:
        """The records whose names start with `prefix`, by name."""
        return [*map(_record, await self.fetch(RECORDS_BETWEEN, prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)))]

    async def key_owners(self, keys: Collection[str]) -> dict[str, int | None]:
        found: dict[str, int | None] = dict.fromkeys(keys)
        if keys:
            found.update((row[0], row[1]) for row in await self.fetch(KEY_OWNERS, [*keys]))
        return found

    async def entries(self, run_id: int, first: int, last: int) -> AsyncIterator[tuple[int, str]]:
        """A run's journal entries from `first` to `last`, a page at a time: an open cursor stalls checkpoints."""
        for start in range(first, last + 1, _PAGE):
            for seq, events in await self.fetch(ENTRY_PAGE, run_id, start, min(last, start + _PAGE - 1)):
                yield seq, events


def _record(row: Row) -> Record:
    record = Record(row[0], row[1], (row[2], row[3], row[4]))
    record.restore()
    return record
