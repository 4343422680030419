"""What a run holds beyond its header: named spaces of encoded values, and the journal of their changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final, TypeAlias

from queuety_async.values import Encoded

STATE: Final = ""
"""The space that handlers see."""
SCRATCH: Final = "~"
"""Prefix of the spaces that last for one visit to a step."""
INBOX: Final = "signal:"
"""Prefix of the spaces of unconsumed signals, one for each name, with keys that sort by arrival."""

Op: TypeAlias = tuple[Any, ...]
"""`(space,)` drops a space, `(space, key)` a key; `(space, key, value)` sets one; with a fourth
element, `value` replaces the last byte of the old value: that is how a list or string grows."""

_EMPTY: Mapping[str, bytes] = MappingProxyType({})
_WORTH_A_TAIL = 64


class Data:
    """Changes apply at once and can be undone until they are committed."""

    __slots__ = ("_undo", "ops", "spaces")

    def __init__(self) -> None:
        self.spaces: dict[str, Encoded] = {STATE: {}}
        self.ops: list[Op] = []
        self._undo: list[tuple[str, str | None, Any]] = []

    def space(self, name: str) -> Mapping[str, bytes]:
        return self.spaces.get(name, _EMPTY)

    def get(self, name: str, key: str) -> bytes | None:
        return self.spaces.get(name, _EMPTY).get(key)

    def detach_state(self) -> None:
        """Call before changing the state: handlers keep reading the version they were given."""
        old = self.spaces[STATE]
        self._undo.append((STATE, None, old))
        self.spaces[STATE] = old.copy()

    def put(self, name: str, key: str, value: bytes) -> None:
        space = self.spaces.get(name)
        if space is None:
            space = self.spaces[name] = {}
            self._undo.append((name, None, None))
        old = space.get(key)
        if old == value:
            return
        space[key] = value
        if name:
            self._undo.append((name, key, old))
        # Only a string, list or mapping has a last byte that closes it. A number's is part of the value.
        if old and len(old) > _WORTH_A_TAIL and old[-1] in b'"]}' and value.startswith(memoryview(old)[:-1]):
            self.ops.append((name, key, value[len(old) - 1 :], 1))
        else:
            self.ops.append((name, key, value))

    def pop(self, name: str, key: str) -> None:
        space = self.spaces.get(name)
        if space is None or key not in space:
            return
        if name and len(space) == 1:
            self.drop(name)
            return
        old = space.pop(key)
        if name:
            self._undo.append((name, key, old))
        self.ops.append((name, key))

    def drop(self, name: str) -> None:
        if name in self.spaces:
            self._undo.append((name, None, self.spaces.pop(name)))
            self.ops.append((name,))

    def drop_scratch(self) -> None:
        for name in [name for name in self.spaces if name[:1] == SCRATCH]:
            self.drop(name)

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
                if name.startswith(INBOX):
                    inboxes.add(name)
        for name in inboxes & self.spaces.keys():
            self.spaces[name] = dict(sorted(self.spaces[name].items()))
        self._undo.clear()
        self.ops = []

    def size(self) -> int:
        return sum(sum(map(len, space)) + sum(map(len, space.values())) for space in self.spaces.values())

    def replay(self, events: Iterable[Sequence[Any]]) -> None:
        """Apply committed events, decoded from the journal."""
        spaces: dict[str, dict[str, Any]] = self.spaces
        spaces[STATE] = spaces[STATE].copy()
        grown = set()
        for event in events:
            if event[0] == "snapshot":
                spaces = {name: {k: v.encode() for k, v in space.items()} for name, space in event[3].items()}
            for name, *change in event[2]:
                if not change:
                    spaces.pop(name, None)
                elif len(change) == 1:
                    spaces.get(name, {}).pop(change[0], None)
                elif len(change) == 2:
                    spaces.setdefault(name, {})[change[0]] = change[1].encode()
                else:
                    # Grown in place, or a long history of tails would cost its square.
                    space, key = spaces[name], change[0]
                    if isinstance(space[key], bytes):
                        space[key] = bytearray(space[key])
                        grown.add((name, key))
                    space[key][-1:] = change[1].encode()
        for name, key in grown:
            if key in spaces.get(name, ()):
                spaces[name][key] = bytes(spaces[name][key])
        self.spaces = spaces
