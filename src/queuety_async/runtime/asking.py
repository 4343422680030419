"""Reservations that wait for the same funds. Only the first keeps asking, so a crowd costs what one does."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Hashable, Iterator

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_PAUSE_PER_WAITER = 0.05
_WOKEN = 2
"""By each that leaves, so that funds for many reach them all in a few commits."""


class Askers:
    def __init__(self) -> None:
        self._lines: dict[Hashable, dict[asyncio.Event, None]] = {}

    @contextlib.contextmanager
    def line(self, funds: Hashable) -> Iterator[Callable[[], Awaitable[None]]]:
        """Gives what to await before asking again."""
        line, turn, delay = self._lines.setdefault(funds, {}), asyncio.Event(), _FIRST_PAUSE

        async def pause() -> None:
            nonlocal delay
            # The others ask too, but seldom: a request may be smaller than the first, or due to be refused.
            seconds = delay if next(iter(line)) is turn else max(delay, len(line) * _PAUSE_PER_WAITER)
            delay = min(2 * delay, _LONGEST_PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await turn.wait()
            turn.clear()

        line[turn] = None
        try:
            yield pause
        finally:
            del line[turn]
            for following in [*itertools.islice((each for each in line if not each.is_set()), _WOKEN)]:
                following.set()
            if not line:
                del self._lines[funds]
