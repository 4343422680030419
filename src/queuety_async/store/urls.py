"""From the `database` argument to a store."""

from __future__ import annotations

import os
import re

from queuety_async.errors import MissingExtra
from queuety_async.store.interface import Store
from queuety_async.store.sqlite import SqliteStore

_NOT_A_PATH = re.compile(r"://|\bpostgres[\w+]*:/|(^|[\s;])(password|host|dbname)\s*=", re.IGNORECASE)
"""A mistyped URL or a keyword connection string. As a file's name, its password would be shown."""


def create_store(database: str | os.PathLike[str], lease: float) -> Store:
    """Does no I/O."""
    location = os.fspath(database) if isinstance(database, str | os.PathLike) else ""
    url = re.match(r"([a-z][a-z0-9+]+)://", location) if isinstance(database, str) else None
    scheme = url[1].partition("+")[0] if url else None
    if scheme in ("postgresql", "postgres"):
        try:
            from queuety_async.store.postgres import PostgresStore
        except ModuleNotFoundError as error:
            raise MissingExtra("postgres") from error
        return PostgresStore("postgresql://" + location.partition("://")[2], lease)
    if scheme == "sqlite":
        location = location.partition(":///")[2]
    # The text is not repeated: it may hold a password.
    if not location or scheme not in (None, "sqlite") or _NOT_A_PATH.search(location):
        raise ValueError("database must be a path, ':memory:', 'sqlite:///path' or 'postgresql://...'.")
    return SqliteStore(location)
