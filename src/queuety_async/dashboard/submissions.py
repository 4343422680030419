"""A form that is sent again, by a double click, a reload or a proxy, is answered without acting again."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

_REMEMBERED = 10_000


class Submissions:
    def __init__(self) -> None:
        self._outcomes: dict[str, asyncio.Future[str]] = {}

    async def once(self, key: str, act: Callable[[], Awaitable[str]]) -> str:
        """What `act` returned when this key was first seen. A refused action may be tried again."""
        outcome = self._outcomes.get(key)
        if outcome is None or (outcome.done() and (outcome.cancelled() or outcome.exception())):
            outcome = self._outcomes[key] = asyncio.ensure_future(act())
            if len(self._outcomes) > _REMEMBERED:
                del self._outcomes[next(iter(self._outcomes))]
        # A sender that hangs up must not cancel the action that its repeat will ask about.
        return await asyncio.shield(outcome)
