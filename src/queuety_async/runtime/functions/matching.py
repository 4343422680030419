"""Checking the operations of a turn that is being replayed against those that were recorded, in any order."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from types import FrameType

from queuety_async.core.model.functions import Operation, unwrap
from queuety_async.definition.handlers import present_name
from queuety_async.values import fingerprint, join

DISPATCH = "a dispatch of "
"""Followed by its target, the name of that command."""
_LIBRARIES = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
    os.path.dirname(os.__file__) + os.sep + "asyncio",
)
_WORDS = {
    "call": "a call of {}",
    "child": "the child workflow {}",
    "command": "{}",
    "await": "a wait for workflow {}",
    "gate": "a gate for {}",
    "receive": "a wait for the signal {}",
    "cancel": "the cancelling of operation {}",
    "misfit": "the refusal of {}",
    "publish": "the publishing of {}",
    "emit": "a chunk",
    "tag": "tags",
    "patch": "the patch {}",
}


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def place_of(frame: FrameType | None) -> str:
    """The file and line of the user's own code."""
    while frame and is_library(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "an unknown line"


def _arguments(operation: Operation) -> bytes:
    return join({name: unwrap(value) for name, value in operation.arguments.items()})


def describe(operation: Operation) -> str:
    shown = f" with {_arguments(operation).decode():.300}" if operation.arguments else ""
    return _WORDS[operation.kind].format(operation.name) + shown


def _exactly(operation: Operation) -> object:
    return operation.kind, operation.name, *operation.arguments, *map(bytes, operation.arguments.values())


def _name(operation: Operation) -> str:
    """The same before and after its target has moved."""
    if operation.kind == "command" and operation.name.startswith(DISPATCH):
        return DISPATCH + present_name(operation.name.removeprefix(DISPATCH))
    return present_name(operation.name) if operation.kind in ("call", "child") else operation.name


def _in_essence(operation: Operation) -> object:
    return operation.kind, _name(operation), operation.digest or fingerprint(_arguments(operation))[:32]


class Expected:
    """The operations of one turn that the body has yet to begin."""

    def __init__(self, operations: dict[int, Operation]) -> None:
        self.left = operations
        self._indexes: dict[object, defaultdict[object, deque[int]]] = {}

    def take(self, found: Operation) -> int | None:
        """The number of the first that is the same."""
        if len(self.left) == 1:
            ((number, recorded),) = self.left.items()
            if recorded.kind == found.kind and recorded.name == found.name and recorded.arguments == found.arguments:
                self.left = {}
                return number
        return self._take(_exactly, found) or self._take(_in_essence, found)

    def take_accepted(self, found: Operation, accepted: Mapping[str, int]) -> tuple[int, Operation] | None:
        """One whose arguments are allowed to differ."""
        if found.kind in ("call", "child"):
            last = max((last for name, last in accepted.items() if present_name(name) == found.name), default=0)
            for number, recorded in self.left.items():
                if (recorded.kind, _name(recorded)) == (found.kind, found.name) and number <= last:
                    return number, self.left.pop(number)
        return None

    def nearest(self, found: Operation) -> Operation | None:
        same_name = (each for each in self.left.values() if _name(each) == found.name)
        return next(same_name, None) or next(iter(self.left.values()), None)

    def _take(self, key: Callable[[Operation], object], found: Operation) -> int | None:
        if key not in self._indexes:
            index = self._indexes[key] = defaultdict(deque)
            for number, recorded in self.left.items():
                index[key(recorded)].append(number)
        numbers = self._indexes[key].get(key(found))
        while numbers:
            if self.left.pop(number := numbers.popleft(), None):
                return number
        return None
