"""The things that a run can wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, TypeAlias

from msgspec import Struct

from queuety_async.core.model.events import WaitType
from queuety_async.definition.enums import WaitMode

HUMAN_GATES = ("approval", "decision", "input")


class BaseWait(Struct, array_like=True, eq=False, kw_only=True, tag=True):
    type: ClassVar[WaitType] = "signal"
    before_start: ClassVar[bool] = False
    """It holds back the first step, and is itself no step."""

    token: str = ""
    since: float = 0.0
    until: float | None = None

    @property
    def gate(self) -> str | None:
        """What must be answered or sent to end it, if a plain signal cannot."""
        return None

    @property
    def names(self) -> Sequence[str]:
        return [gate] if (gate := self.gate) else ()


class SignalWait(BaseWait, tag="signals"):
    signals: Sequence[str]
    mode: WaitMode
    needed: int

    @property
    def names(self) -> Sequence[str]:
        return self.signals


class GateWait(BaseWait, tag="gate"):
    kind: Literal["approval", "decision", "input"]

    @property
    def gate(self) -> str:
        return self.kind


class EventWait(BaseWait, tag="event"):
    """A state machine at rest."""

    events: Sequence[str]

    @property
    def gate(self) -> str:
        return "event"

    @property
    def names(self) -> Sequence[str]:
        return self.events


class HandlerWait(BaseWait, tag="handler"):
    task: int
    key: str
    """Of the memo that takes the answer."""
    signal: str | None
    """`None` for a decision."""

    @property
    def gate(self) -> str | None:
        return None if self.signal else "decision"

    @property
    def names(self) -> Sequence[str]:
        return [self.signal or "decision"]


class RunsWait(BaseWait, tag="runs"):
    type: ClassVar[WaitType] = "workflow"

    mode: WaitMode
    needed: int
    total: int
    succeeded: int = 0
    failed: int = 0
    looped: bool = False
    """Part of a cycle that could still resolve when last examined."""


class TimerWait(BaseWait, tag="timer"):
    type: ClassVar[WaitType] = "timer"


class BodyGate(GateWait, tag="body gate"):
    operation: int


class BodySignals(BaseWait, tag="body signals"):
    signals: Sequence[str]

    @property
    def names(self) -> Sequence[str]:
        return self.signals


class BodyRuns(BaseWait, tag="body runs"):
    type: ClassVar[WaitType] = "workflow"


class StartAfter(RunsWait, tag="start after"):
    before_start: ClassVar[bool] = True


class StartAt(TimerWait, tag="start at"):
    before_start: ClassVar[bool] = True


Wait: TypeAlias = (
    SignalWait
    | GateWait
    | EventWait
    | HandlerWait
    | RunsWait
    | TimerWait
    | StartAfter
    | StartAt
    | BodyGate
    | BodySignals
    | BodyRuns
)
