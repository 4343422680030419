"""The spaces of a run's data, each a mapping of text keys to values of one type. A flag is a key with the value 1.

Those that only one kind of step uses are declared in its module.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Generic, Literal, TypeVar

from msgspec import Struct

from queuety_async.core.model import codec
from queuety_async.core.model.events import Outcome

T = TypeVar("T")

VISIT_PREFIX: Final = "~"
REWOUND: Final[list[Space[Any]]] = []
FORKED: Final[list[Space[Any]]] = []


@dataclass(slots=True)
class Space(Generic[T]):
    name: str
    decode: Callable[[bytes], T] | None
    """`None` for users' values, which stay encoded."""

    def __getitem__(self, suffix: str) -> Space[T]:
        """One of a family of spaces, whose name ends in a colon."""
        return Space(self.name + suffix, self.decode)

    def covers(self, name: str) -> bool:
        return name.startswith(self.name) if self.name.endswith(":") else name == self.name


def declare(
    name: str, of: type[T], lasts: Literal["visit", "run"], *, rewound: bool = False, forked: bool = False
) -> Space[T]:
    """A space is `rewound` with the run's state, and `forked` into a copy of the run, only if it says so."""
    space: Space[T] = Space(VISIT_PREFIX * (lasts == "visit") + name, None if of is bytes else codec.decoder(of))
    REWOUND.extend([space] * rewound)
    FORKED.extend([space] * forked)
    return space


class Undo(Struct, array_like=True):
    """A step to compensate. If it finished, the rest says where the journal has the state that it left."""

    step: int
    visit: int
    source: int = 0
    """The first journal entry to replay; or with no `last`, a nested run that undoes itself."""
    last: int = 0
    transition: int = 0


class Debounced(Struct, array_like=True):
    """The calls that a debounced run stands for."""

    seconds: float
    max_wait: float | None
    first: float
    last: float
    """When the call was made whose payload the run has."""
    until: float | None = None
    """When it starts. `None` for a call from a caller's transaction that has no run to itself, or not yet."""
    follows: int | None = None
    """The run that such a call has joined."""


class Ending(Struct, array_like=True):
    at: float
    how: Outcome | Literal["unknown"]


STATE: Final = declare("", bytes, "run")
"""What handlers see."""
PRUNING: Final = declare("pruning", int, "run", rewound=True, forked=True)
"""For each public key that a step wrote, the ordinal of that step. Under `_` is the latest ordinal.

A loop's flag that was pruned leaves its name behind, after a `_`.
"""
COLLECTED: Final = declare("collected", int, "run", rewound=True, forked=True)
"""For each state key that holds the results of awaited runs, the id of one of those runs."""
LAPS: Final = declare("laps", int, "run", rewound=True, forked=True)
"""The jumps each repeat step has made since the run came into its loop."""
PROGRESS: Final = declare("progress", bytes, "run", rewound=True)
OUTPUTS: Final = declare("outputs", bytes, "visit")
"""Of the branches that have succeeded, by index."""
MEMOS: Final = declare("once:", bytes, "visit")
"""One for each task. See `memos`."""

INBOX: Final = declare("signal:", bytes, "run")
"""Unconsumed signals, one space for each name, with keys that sort by arrival."""
SIGNAL_KEYS: Final = declare("signal_keys", int, "run")
REQUESTS: Final = declare("requests", bytes, "visit")
"""What each handler that waits for a decision wants the decider to see, by the wait's token."""

AFTER: Final = declare("after", int, "run")
"""The runs that must complete before the first step."""
DEBOUNCED: Final = declare("debounced", Debounced, "run")
"""Present until a debounced run begins."""
CHILDREN: Final = declare("children", list[int], "run")
ADOPTED: Final = declare("adopted", int, "run")
"""The descendants whose own parents were purged."""
GUARDIAN: Final = declare("guardian", int, "run")
"""The run that has adopted this one."""
GROUPS: Final = declare("groups", list[int], "run", rewound=True, forked=True)
"""The ids in each started group."""
COPIED: Final = declare("copied", int, "run")
"""Present in a fork or a replay. The runs older than it belong to the original, so it never cancels them."""
CASCADED: Final = declare("cascaded", int, "run")
"""Present once the run was cancelled with its descendants, for the children that it does not know of yet."""
DELETING: Final = declare("deleting", int, "run")
"""Present in a child that was cancelled in order to be deleted."""
EARLIER_LINKS: Final = declare("earlier_links", list[int], "run")
"""In the last run of a chain, whose id stands for them all."""
LAST_LINK: Final = declare("last_link", int, "run")
"""In each of the others."""
ENDING: Final = declare("ending", str, "run")
"""`cancelled` or `overdue`, while that waits to hear whether a task's transaction has committed."""
WATCHERS: Final = declare("watchers", str, "run")
"""The token of each waiter's wait, by the waiter's id."""
TARGETS: Final = declare("targets", list[int], "visit")
OUTCOMES: Final = declare("outcomes", Ending, "visit")
"""Of each awaited run that has finished."""
AWAITED: Final = declare("awaited:", list[int], "visit")
"""The runs that a running handler waits for, one space for each claim."""
CANCELLED_REMAINING: Final = declare("cancelled_remaining", int, "visit")
"""The awaited runs that `cancel_remaining` cancelled. A retry takes them up again."""
CALLED_OFF: Final = declare("called_off", int, "visit")
"""Present if the run's nested run was cancelled only because this one was."""

UNDO: Final = declare("undo", Undo, "run")
"""A stack, keyed by depth. A rewind keeps it, since it undoes nothing in the outside world."""
WENT_BACK: Final = declare("went_back", int, "run")
"""Present once a rewind has changed the state of a run that has steps to compensate."""
HOOKS: Final = declare("hooks", int, "run")
"""The hooks still to run, by their index in the definition's `hooks`."""
CLEANUP_FAILURES: Final = declare("cleanup_failures", dict[str, str | None], "run", rewound=True)
UNDONE: Final = declare("undone", int, "run")
"""Present once compensations or `on_cancel` have been set to undo steps of the run's own."""
LEFT_BEHIND: Final = declare("left_behind", int, "run")
"""For a step that timed out or was rewound, the nested run that was cancelled then."""
BEGUN: Final = declare("begun", int, "visit")
"""Present if the current step has something to undo although it has not completed."""
DAMAGED: Final = declare("damaged", str, "run")
"""The unreadable header that a cancel replaced."""
