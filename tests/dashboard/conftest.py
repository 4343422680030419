import asyncio
import contextlib
import io
import re

import httpx
import pytest

from queuety_async.dashboard import create_app, serve


@pytest.fixture
def client_of():
    """An HTTP client for an ASGI app that sends what a browser on the app's own page would."""

    def connect(app, headers=(("Sec-Fetch-Site", "same-origin"),)):
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost", headers=headers)

    return connect


@pytest.fixture
async def web(q, client_of):
    async with client_of(create_app(q, authorize=lambda request: True)) as client:
        yield client


@pytest.fixture
async def served(q):
    """The address that `serve` printed."""
    printed = asyncio.Event()

    class Terminal(io.StringIO):
        def flush(self):
            printed.set()

    with contextlib.redirect_stdout(Terminal()) as terminal:
        server = asyncio.create_task(serve(q, port=0))
        server.add_done_callback(lambda _: printed.set())
        await printed.wait()
    assert not server.done(), server.exception()
    yield re.search(r"http://\S+", terminal.getvalue())[0]
    server.cancel()
    with pytest.raises(asyncio.CancelledError):
        await server
