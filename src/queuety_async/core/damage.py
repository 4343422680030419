"""Stand-ins for runs and records whose stored form cannot be read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from queuety_async.core.records import Record
from queuety_async.core.run import Run
from queuety_async.definition.steps import Call, Then
from queuety_async.errors import DamagedData, QueuetyError

SET_ASIDE: Final = "damaged"
"""The record of the runs that were taken out of their lanes: by id, the reason and whether their places were freed."""
KEPT: Final = "damaged:"
"""Prefix of the records that keep what an unreadable record held."""

STEPS: Final = (Then(kind="then", name="damaged", call=Call(handler="damaged")),)
"""Those of a stand-in, which are never run or stored."""


def reason(run_id: int, part: str, error: Exception | str) -> str:
    # Not the error's text, which may quote what is stored.
    cause = error if isinstance(error, str) else type(error).__name__
    return f"Workflow {run_id} is damaged: its stored {part} cannot be read ({cause}). Restore it, or cancel it."


@contextlib.contextmanager
def reading(run_id: int, part: str) -> Iterator[None]:
    """Whatever decoding raises becomes `DamagedData`."""
    try:
        yield
    except (QueuetyError, MemoryError):
        raise
    except Exception as error:
        raise DamagedData(reason(run_id, part, error)) from error


@dataclass(slots=True, eq=False)
class DamagedRun(Run):
    """It has nothing to do, and counts as unfinished until it is cancelled, whatever its row says.

    A cancel is the only change that is stored. Any other event is refused, and bookkeeping is dropped.
    """

    reason: str = ""
    row: Any = None
    """Its `RunRow`."""
    kept_lanes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.events = _OnlyCancel(self)

    @property
    def status(self) -> str:
        return self.outcome or str(self.row.status)

    def lanes(self) -> dict[str, int]:
        return self.kept_lanes


class _OnlyCancel(list[Any]):
    """Every command that changes a run logs an event, so this one guard covers them all."""

    def __init__(self, run: DamagedRun) -> None:
        self._run = run

    def append(self, event: Any) -> None:
        run = self._run
        if run.outcome != "cancelled":
            run.outcome, run.error, run.paused = None, None, False
            raise DamagedData(run.reason)
        super().append(event)


@dataclass(slots=True, eq=False)
class DamagedRecord(Record):
    """It reads as absent. The first commit to use it moves what it held to a record under `KEPT`."""

    held: str = ""
