"""The record of a workflow function, and what the core and the function's body say to each other.

The body is given one input at a time, which is a turn, and answers with the operations that it then begins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

from msgspec import Raw, Struct

from queuety_async.core.model.errors import AttemptError, Cause
from queuety_async.core.model.spaces import declare
from queuety_async.values import Encoded

InputKind: TypeAlias = Literal["start", "tick", "signal", "cancel", "result", "error", "stopped"]
OperationKind: TypeAlias = Literal[
    "call", "child", "command", "await", "gate", "receive", "cancel", "misfit", "publish", "emit", "tag", "patch"
]


def wrap(encoded: bytes) -> Raw:
    """In brackets, which keep the whitespace that names a time's zone."""
    return Raw(b"[%b]" % encoded)


def unwrap(raw: Raw) -> bytes:
    return bytes(raw)[1:-1]


NOTHING: Final = wrap(b"null")


class BodyState(Struct, array_like=True, gc=False):
    seen: int = 0
    """How many inputs the body has been given."""
    operations: int = 0
    """The last operation's number. None is used twice, although a retry removes some."""
    epoch: int = 0
    """Rises when the record is rewritten, which outdates the coroutines in memory."""
    free_calls: int = 0
    waking: bool = False
    """A task has been added for its next turn."""
    cancelled: bool = False
    over: bool = False
    stalled: str | None = None
    refused_by: str = ""
    """The marks of the workers whose code has diverged. See `lanes.mark`."""
    by_name: bool = False
    """Its dispatcher lacked the code, so nobody has checked its arguments."""


class Input(Struct, array_like=True, gc=False):
    kind: InputKind
    at: float
    operation: int = 0
    value: Raw = NOTHING
    name: str = ""
    """Of a signal, whose place in the inbox is its `operation`."""


class Start(Struct, array_like=True):
    """The value of the first input."""

    seed: int
    arguments: dict[str, Raw]


class Raised(Struct, array_like=True):
    """The value of an input of the kind `error`."""

    type: str
    message: str
    exception: str | None = None
    """As `exceptions.store` gives it."""
    cause: Cause | None = None
    step: str | None = None


class Operation(Struct, array_like=True, gc=False):
    kind: OperationKind
    turn: int
    name: str
    arguments: dict[str, Raw]
    digest: str = ""
    """Of the arguments without their models' unset defaults, if they have models."""
    call: str = ""
    """Its key in `CALLS`."""
    free: bool = False
    """A call that cleans up after `BudgetExceeded`, or a patch that has been retired."""


class Fault(Struct, array_like=True):
    """Why the body ended without returning."""

    turn: int
    """In which the failure reached it. A retry goes on from there."""
    exception: str | None = None


INPUTS: Final = declare("inputs", Input, "visit", forked=True)
OPERATIONS: Final = declare("operations", Operation, "visit", forked=True)
LATE: Final = declare("late", float, "visit", forked=True)
"""When each turn was taken that was not taken in the commit of its input."""
FAULT: Final = declare("fault", Fault, "visit", forked=True)
ACCEPTED: Final = declare("accepted", int, "visit", forked=True)
"""For the name of a task, the last operation whose arguments may differ from the record."""
OWNED: Final = declare("owned", int, "visit", forked=True)
"""The run of each operation of the kind `child`."""
AWAITING: Final = declare("awaiting", list[int], "visit")
"""The operations that wait for each run."""
CANCELLED: Final = declare("cancelled", int, "visit")
AGAIN: Final = declare("again", int, "visit")
"""The refused commands and children that a retry tries again. Only a replay of the body can make them anew."""
EMITTED: Final = declare("emitted-before-retry", list[str], "visit")
"""The chunks of the turn that a retry is about to take again, which the stream has already."""
MISFITS: Final = declare("misfits", str, "visit")
"""Why the latest input to each gate was refused, by the gate's token."""
CALLS: Final = declare("calls", bytes, "run", forked=True)
"""Each combination of a task and its options that the body has called, by digest."""
PUBLISHED: Final = declare("published", int, "run", rewound=True, forked=True)
HIDDEN: Final = declare("hidden", bytes, "run", rewound=True, forked=True)
"""The arguments of the last restart that the state lacks, because a value was published under the same name."""
FIRST_TAGS: Final = declare("tags", dict[str, str], "run", forked=True)
"""The run's tags when its body began, which is what a replay must begin with."""

Command: TypeAlias = Callable[[Any, Any], "bytes | Raised"]
"""Called with the transaction and the run."""


@dataclass(slots=True)
class Returned:
    value: bytes


@dataclass(slots=True)
class Restarted:
    arguments: Encoded


@dataclass(slots=True)
class Aborted:
    """With no error, the body ended by being cancelled."""

    fault: Fault
    error: AttemptError | None


class Turn(Struct):
    """What the body did with an input."""

    begun: list[tuple[int, Operation, Any]]
    """Each operation with its number, and for a call its stored `Call`, or for a child or a command its `Command`."""
    consumed: list[tuple[str, int]]
    listening: Sequence[str] = ()
    until: float | None = None
    ending: Returned | Restarted | Aborted | None = None
    again: Sequence[tuple[int, Operation, Command]] = ()
    """See `AGAIN`."""
    revised: Sequence[tuple[int, Operation]] = ()
    """Calls without an outcome, as the code now writes them, where that change has been accepted."""
