"""Carrying out the migrations that a database lacks, in bounded memory, alike on both stores."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Final, NamedTuple

import anyio.to_thread

from queuety_async.errors import IncompatibleDatabase
from queuety_async.store import schema
from queuety_async.store.interface import Row
from queuety_async.store.migrations import format_1
from queuety_async.store.migrations.model import BOOKMARK, Database, Migration, Rewrite

log: Final = logging.getLogger("queuety_async.migration")

_MIGRATIONS: Final = {migration.source: migration for migration in (format_1.MIGRATION,)}
_STATE = f"SELECT ({schema.FORMAT_QUERY}), (SELECT value FROM queuety_records WHERE name = '{BOOKMARK}')"

_PAGE_ROWS = 2000
_PAGE_CHARACTERS = 2_000_000
"""A page ends with the row that takes it past this."""
_GIVING_WAY = 0.25
"""Seconds to rest after another process has committed the same page first."""
_REPORT_EVERY = 2.0


class _Bookmark(NamedTuple):
    table: int = 0
    """An index into the migration's rewrites."""
    after: int | str | None = None
    """The key of the last row done in that table."""
    done: int = 0
    unreadable: int = 0


def refusal(where: str, migration: Migration, workers: Sequence[str]) -> IncompatibleDatabase:
    return IncompatibleDatabase(
        f"{where} has format {migration.source}, and cannot be migrated while a worker of queuety-async "
        f"{migration.release} is alive ({', '.join(sorted(workers))}). Stop every {migration.release} process, "
        "then start this one again."
    )


async def upgrade(database: Database) -> None:
    """Returns once the database has the present format in every row, whichever process saw to it."""
    while True:
        ((stored, bookmark),) = await database.fetch(_STATE)
        if stored > schema.FORMAT:
            raise schema.newer(database.label, stored)
        if bookmark is not None:
            await _rewrite(database, _MIGRATIONS[stored - 1])
        elif stored < schema.FORMAT:
            await database.begin(_MIGRATIONS[stored])
        else:
            return


async def _rewrite(database: Database, migration: Migration) -> None:
    target = migration.source + 1
    log.info("%s is being migrated to format %d.", database.label, target)
    total = sum([(await database.fetch(f"SELECT count(*) {_source(each)}"))[0][0] for each in migration.rewrites])
    at, limit, report_at = _Bookmark(), _PAGE_ROWS, time.monotonic() + _REPORT_EVERY
    while True:
        ((stored, text),) = await database.fetch(_STATE)
        if text is None or stored != target:
            break
        at = _Bookmark(*json.loads(text))
        if at.table == len(migration.rewrites):
            await database.finish(text)
            break
        if time.monotonic() >= report_at:
            report_at = time.monotonic() + _REPORT_EVERY
            log.info("Migrated %s of %s rows (%d%%).", f"{at.done:,}", f"{total:,}", 100 * at.done // max(total, 1))
        rewrite = migration.rewrites[at.table]
        if page := await _page(database, rewrite, at.after, limit):
            # Among large rows, this keeps from measuring many more than fit.
            limit = min(2 * len(page), _PAGE_ROWS)
        changed, unreadable = await anyio.to_thread.run_sync(_convert, rewrite, page)
        table, after = (at.table, page[-1][0]) if page else (at.table + 1, None)
        following = _Bookmark(table, after, at.done + len(page), at.unreadable + unreadable)
        if not await database.advance(text, json.dumps(following), rewrite, changed):
            await asyncio.sleep(_GIVING_WAY)
    log.info("Migrated all %s rows to format %d.", f"{total:,}", target)
    if at.unreadable:
        log.warning("Damaged rows were left as they are: %d. Their runs and records are set aside.", at.unreadable)


def _source(rewrite: Rewrite) -> str:
    others = f"name <> '{BOOKMARK}'" if rewrite.table == "queuety_records" else "true"
    return f"FROM {rewrite.table} WHERE {others}"


async def _page(database: Database, rewrite: Rewrite, after: int | str | None, limit: int, skip: int = 0) -> list[Row]:
    """The next rows, as `(key, text)`."""
    key, bound = rewrite.key, () if after is None else (after,)
    rest = f"{_source(rewrite)} {f'AND {key} > $3' if bound else ''} ORDER BY {key} LIMIT $1 OFFSET $2"
    sizes = await database.fetch(f"SELECT length({rewrite.source or rewrite.column}) {rest}", limit, skip, *bound)
    fitting = sum(before < _PAGE_CHARACTERS for before in accumulate((row[0] for row in sizes[:-1]), initial=0))
    rows = await database.fetch(f"SELECT {key}, {rewrite.source or rewrite.column} {rest}", fitting, skip, *bound)
    # SQLite can hold anything in a key. The engine never finds such a row, and a bookmark could not name it.
    page = [row for row in rows if isinstance(row[0], rewrite.key_type)]
    return page if page or not rows else await _page(database, rewrite, after, limit, skip + len(rows))


def _convert(rewrite: Rewrite, page: Sequence[Row]) -> tuple[list[Row], int]:
    """The rows that change, with their new texts, and how many could not be read."""
    changed: list[Row] = []
    unreadable = 0
    for key, old in page:
        try:
            if not isinstance(old, str):
                raise TypeError("not text")
            if (new := rewrite.convert(old, key)) != old:
                changed.append((key, new))
        except Exception:
            unreadable += 1
    return changed, unreadable
