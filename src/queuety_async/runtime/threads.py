"""Running plain functions off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")


class Threads:
    def __init__(self) -> None:
        # Our own limiter, because anyio's default one also serves the host's sync endpoints. Slots bound the use.
        self._limiter = anyio.CapacityLimiter(math.inf)

    async def run(self, function: Callable[[], T]) -> T:
        """A thread cannot be interrupted, so a cancellation takes effect only once it has returned."""

        def guarded() -> T:
            try:
                return function()
            except SystemExit as stop:  # In a task of its own, it would end the event loop.
                raise RuntimeError(f"The function called sys.exit({stop.code!r}).") from stop

        # A task of its own, because a native cancellation would abandon the thread despite anyio's shield.
        thread = asyncio.create_task(anyio.to_thread.run_sync(guarded, limiter=self._limiter))
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                await thread
            raise
