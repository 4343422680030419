import asyncio
import contextlib
import io
import re
import shutil

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from queuety_async.dashboard import create_app, serve

expect.set_options(timeout=30_000)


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


@pytest.fixture
async def page(served):
    """A signed-in page. A script error, a breach of the content policy or a request elsewhere fails the test."""
    origin, faults = served.split("/?")[0], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(base_url=origin, color_scheme="light")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        await page.goto(served)
        yield page
        await browser.close()
    assert not faults
