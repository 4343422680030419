"""The engine's reads, by subject, in SQL that both stores share."""

from queuety_async.store.queries.loader import DROP_DEFINITIONS, MOVED_RUNS, Loader, pages

__all__ = ["DROP_DEFINITIONS", "MOVED_RUNS", "Loader", "pages"]
