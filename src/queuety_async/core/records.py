"""Records: small named documents that runs share, versioned like runs so that one commit covers both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

from pydantic_core import from_json

POLICY: Final = "policy"
"""The record that every transaction reads. Its keys, all optional:

- `paused`: the names of paused queues;
- `budgets`: `"queue:<name>"` or `"group:<name>"` to `[cost units, seconds or null]`;
- `webhooks`: subscriptions by name.
"""
WORKER: Final = "worker:"
"""Prefix of the records that say what each live worker can run."""
ROSTER: Final = "roster"
"""The names of those records, so that a command can find them. Some may have gone."""

CLOCK_SLACK: Final = 5.0
"""A record dated more than this many seconds ahead was written by a clock that ran fast."""


@dataclass(slots=True, eq=False)
class Record:
    """`value` is `None` for a record that does not exist; setting it to `None` deletes the record."""

    name: str
    version: int = 0
    """Random rather than counted, so that a record deleted and made again is not mistaken for the old one."""
    stored: tuple[str | None, float | None, float | None] = (None, None, None)
    value: Any = None
    due: float | None = None
    """When `timers.tick_record` should look at it."""
    closed_until: float | None = None
    """For a shared limit, the time before which nothing queued at it can start. For a schedule, when it was written.

    Every survey finds the records for which this lies ahead, and so those that a fast clock left behind.
    """

    def restore(self) -> None:
        text, self.due, self.closed_until = self.stored
        self.value = text and from_json(text)
