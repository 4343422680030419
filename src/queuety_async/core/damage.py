"""Stand-ins for runs and records whose stored form cannot be read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from msgspec import field

from queuety_async.core.model.codec import RunRow
from queuety_async.core.model.events import Event
from queuety_async.core.model.records import Record
from queuety_async.core.model.run import Run
from queuety_async.definition.steps import Call, Then
from queuety_async.errors import DamagedData, QueuetyError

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


class DamagedRun(Run, kw_only=True):
    """It has nothing to do, and counts as unfinished until it is cancelled, whatever its row says.

    A cancel is the only change that is stored. Any other event is refused, and bookkeeping is dropped.
    """

    reason: str
    row: RunRow
    kept_lanes: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.events = _OnlyCancel(self)

    @property
    def status(self) -> str:
        return self.outcome or self.row.status

    def lanes(self) -> dict[str, int]:
        return self.kept_lanes


class _OnlyCancel(list[Event]):
    """Every command that changes a run logs an event, so this one guard covers them all."""

    def __init__(self, run: DamagedRun) -> None:
        self._run = run

    def append(self, event: Event) -> None:
        run = self._run
        if run.outcome != "cancelled":
            run.outcome, run.error, run.paused = None, None, False
            raise DamagedData(run.reason)
        super().append(event)


@dataclass(slots=True, eq=False)
class DamagedRecord(Record[Any]):
    """It reads as absent. The first commit to use it moves what it held to a record under `UNREADABLE`."""

    held: str = ""
