"""A web dashboard over the public API. It needs the `ui` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from queuety_async.errors import MissingExtra

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from queuety_async import Queuety
    from queuety_async.dashboard.guard import Authorize

__all__ = ["create_app", "serve"]


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as missing:
        raise MissingExtra("ui") from missing


def create_app(q: Queuety, *, authorize: Authorize) -> Starlette:
    """An ASGI app to mount under any prefix, on the event loop that `q` runs on.

    `authorize(request)`, plain or async, is asked before every request. It returns `True` to let the request
    in, `False` or `None` to refuse it, or a response to send instead. Only `POST` requests change anything.
    For each page it is also asked about a `POST` by the same person, with `request.state.asking_role` set. Actions
    are offered only if it would allow that.
    """
    if not callable(authorize):
        raise TypeError("authorize is a function that takes the request and returns whether to let it in.")
    with _needing_the_extra():
        from queuety_async.dashboard import routes
    return routes.build(q, authorize)


async def serve(q: Queuety, *, host: str = "127.0.0.1", port: int = 8765) -> None:
    """Serve the dashboard until cancelled, and print its URL, whose token is new each time.

    Port 0 picks a free one. Raises `OSError` if the address cannot be used.
    """
    with _needing_the_extra():
        from queuety_async.dashboard import server
    await server.serve(q, host, port)
