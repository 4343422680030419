"""Bringing a database of an earlier format up to date. Nothing outside this package knows such a format.

A migration begins with one short transaction, which raises the format, changes the tables and shuts out the
processes of the earlier release. Then it rewrites the stored text a page at a time. Each page commits together
with a bookmark, and only if the bookmark has not moved. So any number of processes may take part or die, and
every row is rewritten once. No process starts work while there is a bookmark.
"""

from queuety_async.store.migrations.model import MOVE_BOOKMARK, REMOVE_BOOKMARK, Migration, Rewrite
from queuety_async.store.migrations.upgrading import log, refusal, upgrade

__all__ = ["MOVE_BOOKMARK", "REMOVE_BOOKMARK", "Migration", "Rewrite", "log", "refusal", "upgrade"]
