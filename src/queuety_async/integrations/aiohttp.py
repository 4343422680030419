"""Server-sent events for aiohttp."""

from __future__ import annotations

import contextlib

from aiohttp import web

from queuety_async import Duration, Queuety
from queuety_async.integrations.sse import HEADERS, REFUSAL_HEADERS, EventFeed


async def stream_response(
    q: Queuety,
    request: web.Request,
    workflow_id: int,
    *,
    after: str | None = None,
    descendants: bool = False,
    events: bool = False,
    keep_alive: Duration = 15,
) -> web.StreamResponse:
    """Send `q.stream` as server-sent events, from the request's `Last-Event-ID`, else from `after`.

    The status is 404 for an unknown run, 400 for a bad cursor, and 204 once a finished run has been read to
    its end. Check first that the user may see the run.
    """
    after = request.headers.get("Last-Event-ID") or after
    feed = EventFeed(q, workflow_id, after, descendants=descendants, events=events, keep_alive=keep_alive)
    if refusal := await feed.refusal():
        return web.Response(status=refusal[0], text=refusal[1] or None, headers=REFUSAL_HEADERS)
    response = web.StreamResponse(headers=HEADERS)
    with contextlib.suppress(ConnectionError):  # The client went away.
        await response.prepare(request)
        async with contextlib.aclosing(feed.frames()) as frames:
            async for frame in frames:
                await response.write(frame)
    return response
