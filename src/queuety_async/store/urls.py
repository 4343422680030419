"""From the `database` argument to a store."""

from __future__ import annotations

import os
import re
from urllib.parse import parse_qsl

from queuety_async.errors import MissingExtra
from queuety_async.store.interface import Store
from queuety_async.store.sqlite import SqliteStore

_NOT_A_PATH = re.compile(r"://|\bpostgres[\w+]*:/|(^|[\s;])(password|host|dbname)\s*=", re.IGNORECASE)
"""A mistyped URL or a keyword connection string. As a file's name, its password would be shown."""
_HALF_A_URL = re.compile(r"^(jdbc:|sqlite[\w+]*:)|\?\w+=", re.IGNORECASE)
_FOR_OTHER_CLIENTS = ("timeout", "check_same_thread", "detect_types", "isolation_level", "cached_statements")
"""Arguments of `sqlite3.connect`, which the store chooses itself."""


def _without_options(location: str) -> str:
    path, _, query = location.partition("?")
    for name, _ in parse_qsl(query, keep_blank_values=True):
        if name not in _FOR_OTHER_CLIENTS:
            raise ValueError(f"The SQLite URL's option {name!r} is not supported. Write sqlite:///path.")
    if path != location and os.path.exists(os.path.expanduser(location)):
        raise ValueError(
            f"There is a file named {location!r}, whose runs would be left behind. "
            f"Rename it and its -wal file to {path!r}, or pass its name as a pathlib.Path."
        )
    return path


def identity(database: str | os.PathLike[str]) -> str | None:
    """Equal for two spellings of one path or URL. A database in memory has none."""
    if isinstance(store := create_store(database, 0), SqliteStore):
        return None if store.location == ":memory:" else os.path.realpath(os.path.expanduser(store.location))
    return "postgresql://" + os.fspath(database).partition("://")[2]


def create_store(database: str | os.PathLike[str], lease: float) -> Store:
    """Opens nothing."""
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
        location = _without_options(location.partition(":///")[2])
    mistyped = _NOT_A_PATH.search(location) or (isinstance(database, str) and _HALF_A_URL.search(location))
    # The text is not repeated: it may hold a password.
    if not location or scheme not in (None, "sqlite") or mistyped:
        raise ValueError("database must be a path, ':memory:', 'sqlite:///path' or 'postgresql://...'.")
    return SqliteStore(location)
