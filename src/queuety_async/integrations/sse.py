"""A run's stream as server-sent events, for any web framework."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from datetime import timedelta
from http import HTTPStatus
from typing import Final

from queuety_async import Chunk, DamagedData, Duration, NotRunning, Queuety, WorkflowNotFound

REFUSAL_HEADERS: Final = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
HEADERS: Final = REFUSAL_HEADERS | {
    "Content-Type": "text/event-stream; charset=utf-8",
    "X-Accel-Buffering": "no",  # Or nginx holds events back.
}

_KEEP_ALIVE = b": keep-alive\n\n"
_END = b"event: end\ndata: {}\n\n"
_FRAMES_AHEAD = 64
_VERDICT_WITHIN = 2.0


def _frame(chunk: Chunk) -> bytes:
    # JSON has no raw line break, so no text in a chunk can end the event or forge a field.
    return f"id: {chunk.cursor}\ndata: {chunk.model_dump_json(exclude={'cursor'})}\n\n".encode()


class EventFeed:
    """One response. Send `refusal()` if there is one, else `HEADERS` and then `frames()`."""

    def __init__(
        self,
        q: Queuety,
        workflow_id: int,
        after: str | None = None,
        *,
        descendants: bool = False,
        events: bool = False,
        keep_alive: Duration = 15,
    ) -> None:
        self._open = functools.partial(q.stream, workflow_id, after or None, descendants=descendants, events=events)
        self._keep_alive = keep_alive.total_seconds() if isinstance(keep_alive, timedelta) else keep_alive
        if not (isinstance(self._keep_alive, int | float) and self._keep_alive > 0):
            raise ValueError(f"Invalid keep_alive {keep_alive!r}: give seconds or a timedelta, greater than 0.")

    async def refusal(self) -> tuple[HTTPStatus, str] | None:
        """The status and plain text to answer with if there is nothing to stream. Each stops an `EventSource`.

        While the database is away there is none: the response begins, and the client learns of one on reconnecting.
        """
        try:
            async with asyncio.timeout(_VERDICT_WITHIN), self._open() as stream:
                if stream.finished and await anext(stream, None) is None:
                    return HTTPStatus.NO_CONTENT, ""
        except WorkflowNotFound as error:
            return HTTPStatus.NOT_FOUND, str(error)
        except ValueError as error:
            return HTTPStatus.BAD_REQUEST, str(error)
        except DamagedData:
            return HTTPStatus.INTERNAL_SERVER_ERROR, "The stored data of this workflow is damaged."
        except (TimeoutError, NotRunning):
            pass
        return None

    async def frames(self) -> AsyncGenerator[bytes]:
        """The body: a message for each chunk, comments while nothing happens, and last an `end` event."""
        ready: asyncio.Queue[bytes | Exception] = asyncio.Queue(_FRAMES_AHEAD)
        # A task of its own, because a timeout around the stream itself would close it.
        pump = asyncio.create_task(self._pump(ready))
        try:
            yield _KEEP_ALIVE  # Some proxies hold the headers until the body begins.
            while True:
                items: list[bytes | Exception] = [_KEEP_ALIVE]
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._keep_alive):
                        items = [await ready.get()]
                items += [ready.get_nowait() for _ in range(ready.qsize())]
                if body := b"".join(item for item in items if isinstance(item, bytes)):
                    yield body
                last = items[-1]
                # With no `end` event the client reconnects: to another process, or to learn why not.
                if last is _END or isinstance(last, NotRunning | WorkflowNotFound | ValueError):
                    return
                if isinstance(last, Exception):
                    raise last
        finally:
            pump.cancel()

    async def _pump(self, ready: asyncio.Queue[bytes | Exception]) -> None:
        try:
            async with self._open() as stream:
                async for chunk in stream:
                    await ready.put(_frame(chunk))
        except Exception as error:
            await ready.put(error)
        else:
            await ready.put(_END)
