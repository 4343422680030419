"""Purging, scrubbing and backups."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias, get_args

from queuety_async.core.model.events import Outcome
from queuety_async.definition.arguments import SECONDS, Duration, check
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.services import retention

Ages: TypeAlias = Duration | Mapping[str, Duration | None]
"""One age for all ended runs, or one for each of `"completed"`, `"failed"` and `"cancelled"` that is to go."""


def checked_ages(ages: Ages, label: str) -> dict[str, float]:
    outcomes = get_args(Outcome)
    if not isinstance(ages, Mapping):
        return dict.fromkeys(outcomes, check(SECONDS, ages, label))
    if not ages or not ages.keys() <= {*outcomes}:
        raise ValueError(
            f"Invalid {label} {ages!r}: give a duration, or one for each of {', '.join(map(repr, outcomes))} "
            "that is to be deleted."
        )
    return {str(outcome): check(SECONDS, age, label) for outcome, age in ages.items() if age is not None}


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise ValueError(f"{str(target)!r} already exists, and a backup never overwrites. Give a new file's path.")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(copy: Path, target: Path) -> None:
    _sync(copy, os.O_RDWR)
    copy.chmod(0o600)  # It holds private state and webhook secrets.
    _refuse_existing(target)
    copy.rename(target)
    if os.name == "posix":
        _sync(target.parent, os.O_RDONLY)


async def purge(engine: Engine, older_than: Ages) -> int:
    """Delete the runs that ended at least this long ago, and return how many.

    A mapping such as `{"completed": timedelta(days=1)}` gives an age for each outcome, and keeps the other runs.
    Their timelines, artifacts and idempotency keys go with them. A run stays while one that started it or
    waited for it may still go on, or while its tree cap covers a live run. Each small batch commits on its
    own, so an interrupted purge can simply be repeated.
    """
    ages = checked_ages(older_than, "older_than")
    deleted, _ = await retention.sweep(engine, ages) if ages else (0, 0)
    await retention.drop_definitions(engine)
    return deleted


async def scrub(engine: Engine) -> None:
    """Remove what deleted runs have left in the database's files.

    On SQLite it rewrites the file and empties the write-ahead log, so that on return no byte of theirs is in either.
    Writers wait meanwhile, and it needs free space for two copies of the file. On PostgreSQL it vacuums and analyses
    our tables beside other work, which frees that space without overwriting it. If interrupted it can be repeated.
    """
    async with engine.executor.slot_lent():
        await engine.store.scrub()


async def backup(engine: Engine, path: str | os.PathLike[str]) -> None:
    """Copy a live SQLite database, as of one commit, to a new file that only its owner can read.

    The file is complete and on disk on return, and never appears half written. On PostgreSQL, use `pg_dump`.
    """
    store, target = engine.store, Path(path).expanduser().absolute()
    _refuse_existing(target)
    if not target.parent.is_dir():
        raise ValueError(f"There is no directory {str(target.parent)!r} to put the backup in.")
    with tempfile.TemporaryDirectory(prefix=".queuety-backup-", dir=target.parent) as folder:
        copy = Path(folder, target.name)
        await store.backup(str(copy))
        await asyncio.to_thread(_publish, copy, target)
