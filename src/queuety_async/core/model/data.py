"""What a run holds beyond its header: spaces of encoded values, and the ops that journal their changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar, cast

from queuety_async.core.model import codec
from queuety_async.core.model.events import Event, Op, Snapshot
from queuety_async.core.model.spaces import INBOX, STATE, VISIT_PREFIX, Space
from queuety_async.values import Encoded

T = TypeVar("T")

_EMPTY: Mapping[str, bytes] = MappingProxyType({})
_STATE = STATE.name
_WORTH_A_TAIL = 64


class Data:
    """Changes apply at once and can be undone until they are committed."""

    __slots__ = ("_undo", "ops", "spaces")

    def __init__(self) -> None:
        self.spaces: dict[str, Encoded] = {_STATE: {}}
        self.ops: list[Op] = []
        self._undo: list[tuple[str, str | None, Any]] = []

    def has(self, space: Space[T]) -> bool:
        return space.name in self.spaces

    def raw(self, space: Space[T]) -> Mapping[str, bytes]:
        return self.spaces.get(space.name, _EMPTY)

    def get(self, space: Space[T], key: str = "") -> T | None:
        value: Any = self.spaces.get(space.name, _EMPTY).get(key)
        found: T | None = space.decode(value) if value and space.decode else value
        return found

    def count(self, space: Space[Any]) -> int:
        return len(self.spaces.get(space.name, _EMPTY))

    def all(self, space: Space[T]) -> dict[str, T]:
        return {key: cast("T", self.get(space, key)) for key in self.raw(space)}

    def ids(self, space: Space[Any]) -> list[int]:
        """The keys of a space that is keyed by number."""
        return [*map(int, self.raw(space))]

    def detach_state(self) -> None:
        """Call before changing the state: handlers keep reading the version they were given."""
        old = self.spaces[_STATE]
        self._undo.append((_STATE, None, old))
        self.spaces[_STATE] = old.copy()

    def put(self, space: Space[T], key: str, given: T) -> None:
        name = space.name
        value: bytes = codec.encode(given) if space.decode else given  # type: ignore[assignment]
        values = self.spaces.get(name)
        if values is None:
            values = self.spaces[name] = {}
            self._undo.append((name, None, None))
        old = values.get(key)
        if old == value:
            return
        values[key] = value
        if name:
            self._undo.append((name, key, old))
        # Only a string, list or mapping has a last byte that closes it. A number's is part of the value.
        if old and len(old) > _WORTH_A_TAIL and old[-1] in b'"]}' and value.startswith(memoryview(old)[:-1]):
            self.ops.append(Op(name, key, value[len(old) - 1 :].decode(), 1))
        else:
            self.ops.append(Op(name, key, value.decode()))

    def flag(self, space: Space[int], key: object = "") -> None:
        self.put(space, str(key), 1)

    def pop(self, space: Space[Any], key: str) -> None:
        name = space.name
        values = self.spaces.get(name)
        if values is None or key not in values:
            return
        if name and len(values) == 1:
            self._drop(name)
            return
        old = values.pop(key)
        if name:
            self._undo.append((name, key, old))
        self.ops.append(Op(name, key))

    def drop(self, space: Space[Any]) -> None:
        if space.name in self.spaces:
            self._drop(space.name)

    def _drop(self, name: str) -> None:
        self._undo.append((name, None, self.spaces.pop(name)))
        self.ops.append(Op(name))

    def replace(self, name: str, values: Mapping[str, bytes]) -> None:
        """Make a space hold these values, which are encoded already."""
        space: Space[bytes] = Space(name, None)
        self.drop(space)
        for key, value in values.items():
            self.put(space, key, value)

    def of_visit(self) -> list[str]:
        return [name for name in self.spaces if name[:1] == VISIT_PREFIX]

    def end_visit(self) -> None:
        for name in self.of_visit():
            self._drop(name)

    def committed(self) -> None:
        self._undo.clear()

    def rollback(self) -> None:
        inboxes = set()
        for name, key, old in reversed(self._undo):
            if key is None and old is None:
                del self.spaces[name]
            elif key is None:
                self.spaces[name] = old
            elif old is None:
                del self.spaces[name][key]
            else:
                self.spaces[name][key] = old
                if INBOX.covers(name):
                    inboxes.add(name)
        for name in inboxes & self.spaces.keys():
            self.spaces[name] = dict(sorted(self.spaces[name].items()))
        self._undo.clear()
        self.ops = []

    def size(self) -> int:
        return sum(sum(map(len, space)) + sum(map(len, space.values())) for space in self.spaces.values())

    def snapshot(self, now: float) -> Snapshot:
        return Snapshot(now, (), {name: {k: v.decode() for k, v in each.items()} for name, each in self.spaces.items()})

    def replay(self, events: Iterable[Event]) -> None:
        """Apply committed events, decoded from the journal."""
        spaces: dict[str, dict[str, Any]] = self.spaces
        spaces[_STATE] = spaces[_STATE].copy()
        grown = set()
        for event in events:
            if type(event) is Snapshot:
                spaces = {name: {k: v.encode() for k, v in space.items()} for name, space in event.spaces.items()}
            for op in event.ops:
                name, key = op.space, op.key
                if key is None:
                    spaces.pop(name, None)
                elif op.value is None:
                    spaces.get(name, {}).pop(key, None)
                elif not op.tail:
                    spaces.setdefault(name, {})[key] = op.value.encode()
                else:
                    # Grown in place, or a long history of tails would cost its square.
                    space = spaces[name]
                    if isinstance(space[key], bytes):
                        space[key] = bytearray(space[key])
                        grown.add((name, key))
                    space[key][-1:] = op.value.encode()
        for name, key in grown:
            if key in spaces.get(name, ()):
                spaces[name][key] = bytes(spaces[name][key])
        self.spaces = spaces
