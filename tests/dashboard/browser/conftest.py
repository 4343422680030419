"""One browser and one server for all these tests, which therefore share an event loop. Each has a new database."""

import shutil
from types import SimpleNamespace

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from dashboard.visiting import serving
from queuety_async import Queuety
from queuety_async.dashboard import create_app

expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        await browser.close()


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def site():
    """Serves whichever `app` it has now."""
    site = SimpleNamespace()
    async with serving(lambda *request: site.app(*request)) as port:
        site.origin = f"http://127.0.0.1:{port}"
        yield site


@pytest_asyncio.fixture(loop_scope="package")
async def q(site, tmp_path):
    async with Queuety(tmp_path / "queuety.db") as q:
        site.authorize = lambda request: True
        site.app = create_app(q, authorize=lambda request: site.authorize(request))
        yield q


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def window(browser, site):
    return await browser.new_context(base_url=site.origin, color_scheme="light")


@pytest_asyncio.fixture(loop_scope="package")
async def page(window, site, q):
    """A new tab. A script error, a breach of the content policy or a request elsewhere fails the test."""
    page, faults = await window.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(site.origin) or faults.append(request.url))
    yield page
    await page.close()
    assert not faults
