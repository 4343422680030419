"""Which runs a list, a count or a bulk change is about."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from queuety_async.core.model.run import Run


def indexed_type(error_type: str) -> str:
    """A class can have any name, and PostgreSQL refuses a long index entry."""
    return error_type[:256]


@dataclass(frozen=True, slots=True)
class Selection:
    """A checked `RunFilter`. The runs that meet all of it."""

    statuses: tuple[str, ...] | None = None
    name: str | None = None
    queue: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    key_prefix: str | None = None
    parent: int | None = None
    error_type: str | None = None
    since: float | None = None
    until: float | None = None

    def still_holds(self, run: Run) -> bool:
        """Whether a run that a query found has not since changed so as to fall outside."""
        if self.statuses is not None and run.status not in self.statuses:
            return False
        if self.error_type is not None and run.status != "failed":
            return False
        # A damaged run has no error to compare, and only added tags can differ from those that were found.
        error_type, added = run.error and indexed_type(run.error.type), run.added_tags or {}
        same_error = error_type is None or self.error_type in (None, error_type)
        return same_error and all(added.get(name, value) == value for name, value in self.tags.items())
