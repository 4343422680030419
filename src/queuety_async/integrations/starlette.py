"""Server-sent events for Starlette and FastAPI."""

from __future__ import annotations

import contextlib

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Send

from queuety_async import Duration, Queuety
from queuety_async.integrations.sse import HEADERS, REFUSAL_HEADERS, EventFeed


class _FeedResponse(StreamingResponse):
    def __init__(self, feed: EventFeed) -> None:
        self._frames = feed.frames()
        super().__init__(self._frames, headers=HEADERS)

    async def stream_response(self, send: Send) -> None:
        # Starlette leaves the iterator open when the client goes away.
        async with contextlib.aclosing(self._frames):
            await super().stream_response(send)


async def stream_response(
    q: Queuety,
    request: Request,
    workflow_id: int,
    *,
    after: str | None = None,
    descendants: bool = False,
    events: bool = False,
    keep_alive: Duration = 15,
) -> Response:
    """Answer with `q.stream` as server-sent events, from the request's `Last-Event-ID`, else from `after`.

    The status is 404 for an unknown run, 400 for a bad cursor, and 204 once a finished run has been read to
    its end. Check first that the user may see the run.
    """
    after = request.headers.get("last-event-id") or after
    feed = EventFeed(q, workflow_id, after, descendants=descendants, events=events, keep_alive=keep_alive)
    if refusal := await feed.refusal():
        return PlainTextResponse(refusal[1], refusal[0], REFUSAL_HEADERS)
    return _FeedResponse(feed)
