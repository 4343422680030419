"""Purging and backups."""

from __future__ import annotations

import asyncio
import os
import tempfile
from pathlib import Path

from queuety_async.definition.arguments import SECONDS, Duration, check
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.services import retention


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


async def purge(engine: Engine, older_than: Duration) -> int:
    """Delete the runs that ended at least this long ago, and return how many.

    Their timelines, artifacts and idempotency keys go with them. A run stays while one that started it or
    waited for it may still go on, or while its tree cap covers a live run. Each small batch commits on its
    own, so an interrupted purge can simply be repeated.
    """
    deleted, _ = await retention.sweep(engine, check(SECONDS, older_than, "older_than"))
    await retention.drop_definitions(engine)
    return deleted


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
