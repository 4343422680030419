"""The journal's vocabulary. Each commit of a run appends one entry, which is a list of events.

Fields named `data`, `request` and `chunks` hold users' values as JSON text.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, Literal, TypeAlias, Union

from msgspec import Struct

from queuety_async.core.model import codec
from queuety_async.core.model.errors import AttemptError, RunError

Role: TypeAlias = Literal["step", "branch", "reducer", "condition", "guard", "undo", "hook", "call", "turn"]
Outcome: TypeAlias = Literal["completed", "failed", "cancelled"]
AttemptOutcome: TypeAlias = Literal["ok", "failed", "parked", "released", "crashed", "revoked"]
WaitType: TypeAlias = Literal["signal", "workflow", "timer"]
WaitOutcome: TypeAlias = Outcome | Literal["done", "timeout", "interrupted"]


class Op(Struct, array_like=True, gc=False):
    """One change to a run's data. With no value it removes the key, and with no key the whole space."""

    space: str
    key: str | None = None
    value: str | None = None
    tail: Literal[0, 1] = 0
    """The value replaces only the last byte of the old one. That is how a list or a string grows."""


class Event(Struct, array_like=True, gc=False, tag=True):
    at: float
    ops: Sequence[Op]
    """The changes that it brought about."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Dispatched(Event, tag="dispatched"):
    step: int


class Attempted(Event, tag="attempt"):
    step: int
    visit: int
    role: Role
    branch: int | None
    handler: str
    attempt: int
    started_at: float | None
    outcome: AttemptOutcome
    error: AttemptError | None
    cost_units: int = 0


class Stepped(Event, tag="step"):
    step: int
    visit: int
    transition: int
    next: int


class WaitOpened(Event, tag="waiting"):
    step: int
    visit: int
    wait_type: WaitType
    waiting_for: Sequence[str]
    token: str | None
    request: str | None


class WaitClosed(Event, tag="woke"):
    step: int
    visit: int
    wait_type: WaitType
    since: float
    outcome: WaitOutcome


class Signalled(Event, tag="signal"):
    name: str
    data: str


class Answered(Event, tag="answer"):
    gate: str | None
    outcome: str
    data: str


class Started(Event, tag="started"):
    step: int
    workflow_ids: Sequence[int]


class Charged(Event, tag="charge"):
    step: int
    visit: int
    branch: int | None
    handler: str
    cost_units: int
    forfeited: bool


class Memoised(Event, tag="once"):
    step: int
    visit: int
    branch: int | None
    key: str


class Emitted(Event, tag="chunks"):
    step: int
    visit: int
    branch: int | None
    attempt: int
    chunks: Sequence[str]


class ArtifactPut(Event, tag="artifact"):
    step: int
    key: str


class EventDecided(Event, tag="event"):
    step: int
    name: str
    outcome: Literal["accepted", "rejected", "withdrawn"]
    data: str


class Misfit(Event, tag="set_aside"):
    name: str
    reason: str


class Stalled(Event, tag="stalled"):
    reason: str


class Paused(Event, tag="paused"): ...


class Resumed(Event, tag="resumed"): ...


class LimitsChanged(Event, tag="limits"):
    limits: dict[str, int]


class Retried(Event, tag="retried"):
    step: int


class Rewound(Event, tag="rewound"):
    step: int


class Forked(Event, tag="forked"):
    original: int


class Ended(Event, tag="ended"):
    status: Outcome
    error: RunError | None


class Finished(Event, tag="finished"):
    status: Outcome | None


class DataChanged(Event, tag="data"): ...


class Snapshot(Event, tag="snapshot"):
    spaces: dict[str, dict[str, str]]


decode_entry: Final = codec.decoder(list[Union[tuple(Event.__subclasses__())]])  # type: ignore[misc]  # noqa: UP007
