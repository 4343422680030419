"""Tool calls that outlive a sibling's failure."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from pydantic_ai.exceptions import RunCancelled


class InFlight:
    """Pydantic AI cancels the other calls of a response when one parks or raises. These go on to their commit."""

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
        """No call outlives the block. They may finish if it fails or parks, and are otherwise cancelled."""
        try:
            yield
        except (asyncio.CancelledError, RunCancelled, GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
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
