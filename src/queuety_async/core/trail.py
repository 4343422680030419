"""A run's earlier states, latest first. Compensation replays a stretch of the journal once and walks back along it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from queuety_async.core.data import STATE
from queuety_async.values import Encoded


class Trail:
    def __init__(self, base: int, events: Iterable[Sequence[Any]], transition: int) -> None:
        """`events` are those from the journal entry `base` on. They are replayed up to `transition`."""
        self._base = base
        self._changes: list[tuple[str, int, bytearray | None]] = []
        """How to take each back: the key, how much of its value to keep, and what followed that. `None` removes it."""
        self._marks: dict[int, int] = {}
        """How many changes had been made by each transition."""
        state: dict[str, bytearray] = {}
        for event in events:
            if event[0] == "snapshot":
                state = {key: bytearray(value.encode()) for key, value in event[3][STATE].items()}
            for _, key, *change in (op for op in event[2] if op[0] == STATE):
                if len(change) == 2:
                    self._changes.append((key, len(state[key]) - 1, state[key][-1:]))
                    state[key][-1:] = change[0].encode()
                    continue
                self._changes.append((key, 0, state.get(key)))
                if change:
                    state[key] = bytearray(change[0].encode())
                else:
                    del state[key]
            if event[0] == "step":
                self._marks[event[5]] = len(self._changes)
                if event[5] == transition:
                    break
        self._state = {key: bytes(value) for key, value in state.items()}

    def reaches(self, base: int, transition: int) -> bool:
        return base == self._base and self._marks.get(transition, len(self._changes) + 1) <= len(self._changes)

    def back_to(self, transition: int) -> Encoded:
        """The state just after this transition. Later ones are out of reach from then on."""
        state = self._state = self._state.copy()  # A handler may still be reading the last one.
        while len(self._changes) > self._marks[transition]:
            key, kept, rest = self._changes.pop()
            if rest is None:
                del state[key]
            else:
                state[key] = state.get(key, b"")[:kept] + rest
        return state
