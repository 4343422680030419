"""What a migration is made of, and what it needs from a store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

from queuety_async.store.interface import Row

BOOKMARK: Final = "migration"
"""The record that says how far the rewriting has come. It exists only while there is some left."""
MOVE_BOOKMARK: Final = f"UPDATE queuety_records SET value = $2 WHERE name = '{BOOKMARK}' AND value = $1 RETURNING 1"
REMOVE_BOOKMARK: Final = f"DELETE FROM queuety_records WHERE name = '{BOOKMARK}' AND value = $1"


@dataclass(slots=True)
class Rewrite:
    table: str
    key: str
    """The column that is its primary key."""
    key_type: type[int | str]
    column: str
    convert: Callable[[str, Any], str]
    """A pure function of the column's text and the row's key. If it raises, the text stays."""
    source: str = ""
    """SQL for the text that it is given, if that is not the column's."""


class Migration(NamedTuple):
    source: int
    """The format that it starts from. It leads to the next."""
    release: str
    """The release that wrote that format."""
    statements: Sequence[str]
    """Changes to the tables, with the placeholders of `schema` for column types.

    `{find}` and `{char}` are the store's functions for a text's place in another and for the character of a code.
    """
    postgres_statements: Sequence[str]
    heartbeat_column: str
    """Where that format's `queuety_heartbeats` has a worker's last sign of life."""
    resets_grants: bool
    """Whether `postgres.privacy` must go over what already exists."""
    rewrites: Sequence[Rewrite]

    def beginning(self, types: Mapping[str, str]) -> list[str]:
        """The first transaction, as far as the stores share it."""
        return [
            *(statement.format_map(types) for statement in self.statements),
            f"UPDATE queuety_meta SET value = {self.source + 1} WHERE name = 'format'",
            f"INSERT INTO queuety_records (name, stamp, value) VALUES ('{BOOKMARK}', 1, '[]')",
        ]


class Database(Protocol):
    """A store's side of a migration."""

    label: str

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Shared SQL, with time enough to read a whole table."""

    async def begin(self, migration: Migration) -> None:
        """Commit its first transaction, unless another process has. Raises `refusal` if a worker is alive."""

    async def advance(self, old: str, new: str, rewrite: Rewrite, rows: Sequence[Row]) -> bool:
        """Move the bookmark and store each `(key, text)`, or do neither and return false if it is not at `old`."""

    async def finish(self, bookmark: str) -> None:
        """Remove the bookmark, if this is where it is."""
