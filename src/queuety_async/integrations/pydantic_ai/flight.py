"""Tool calls that outlive a sibling's failure."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from pydantic_ai.exceptions import RunCancelled


class InFlight:
    """When a call raises, Pydantic AI cancels the others and closes their toolsets. These first go on to their commit.

    The runtime cannot do it, since it takes a cancellation that no task group sent for one that is meant.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, call: Coroutine[Any, Any, Any]) -> Any:
        """Cancelling the caller leaves the call to `settling`."""
        task = asyncio.create_task(call)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Only the first failure is raised, and asyncio would log the others as lost.

    @contextlib.asynccontextmanager
    async def settling(self) -> AsyncIterator[None]:
        """No call outlives the block. They may finish if it fails, and are otherwise cancelled."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RunCancelled):
                await self._ended()
            raise
        finally:
            for task in self._tasks:
                if not task.cancelling():  # A second cancellation would cut its `finally` short.
                    task.cancel()
            await self._ended()

    async def _ended(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)
