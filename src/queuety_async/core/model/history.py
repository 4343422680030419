"""A run's earlier states, latest first. Compensation replays a stretch of the journal once and walks back along it."""

from __future__ import annotations

from collections.abc import Iterable

from queuety_async.core.model.events import Event, Snapshot, Stepped
from queuety_async.core.model.spaces import STATE
from queuety_async.values import Encoded


class StateHistory:
    def __init__(self, base: int, events: Iterable[Event], transition: int) -> None:
        """`events` are those from the journal entry `base` on. They are replayed up to `transition`."""
        self._base = base
        self._changes: list[tuple[str, int, bytearray | None]] = []
        """How to take each back: the key, how much of its value to keep, and what followed that. `None` removes it."""
        self._marks: dict[int, int] = {}
        """How many changes had been made by each transition."""
        state: dict[str, bytearray] = {}
        for event in events:
            if isinstance(event, Snapshot):
                state = {key: bytearray(value.encode()) for key, value in event.spaces[STATE.name].items()}
            for op in event.ops:
                if op.space != STATE.name or (key := op.key) is None:
                    continue
                if op.value is None:
                    self._changes.append((key, 0, state.pop(key)))
                elif op.tail:
                    self._changes.append((key, len(state[key]) - 1, state[key][-1:]))
                    state[key][-1:] = op.value.encode()
                else:
                    self._changes.append((key, 0, state.get(key)))
                    state[key] = bytearray(op.value.encode())
            if isinstance(event, Stepped):
                self._marks[event.transition] = len(self._changes)
                if event.transition == transition:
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
