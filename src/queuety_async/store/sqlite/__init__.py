"""The SQLite store, for any number of processes on one machine."""

from queuety_async.store.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
