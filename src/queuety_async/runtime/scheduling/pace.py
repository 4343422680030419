"""How work spreads over workers: one that has company does not fill all its slots at once.

Nobody can tell beforehand whether calls will need a core each. So a worker that was quiet takes a few, and then a
fifth more every few milliseconds, which leaves the others time to take theirs. Calls that end at once double the pace.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_AT_ONCE = 4
_TICK = 0.01
_GROWTH = 5
_MEMORY = 0.25
"""Seconds after which slots that were not needed have to be earned again."""


class Pace:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._wake = wake
        self._window = _AT_ONCE
        """How many handlers may run here."""
        self._filled_at: float | None = None
        self._peak = 0
        self._peak_since = 0.0

    def room(self, busy: int) -> int:
        now = self._loop.time()
        if self._filled_at is not None:
            if now >= self._filled_at + _TICK:
                self._window, self._filled_at = self._window + 1 + self._window // _GROWTH, None
            elif busy <= self._window // 2:
                self._window, self._filled_at = 2 * self._window, None
        if now > self._peak_since + _MEMORY:
            needed = busy if now > self._peak_since + 2 * _MEMORY else max(busy, self._peak)
            self._window = min(self._window, needed + _AT_ONCE)
            self._peak, self._peak_since = busy, now
        self._window = max(self._window, busy)
        self.note(busy)
        return self._window - busy

    def note(self, busy: int) -> None:
        """So many handlers are running."""
        self._peak = max(self._peak, busy)
        if busy >= self._window and self._filled_at is None:
            self._filled_at = self._loop.time()
            self._loop.call_later(1.1 * _TICK, self._wake)  # A timer may ring a little early.
