"""The dashboard as it is deployed: mounted in an app, behind a proxy that ends TLS and strips a prefix."""

import httpx
import pytest
import trustme
from fastapi import FastAPI
from playwright.async_api import expect
from starlette.requests import Request
from starlette.responses import Response

from dashboard.visiting import serving, settled
from queuety_async import Queuety
from queuety_async.dashboard import create_app

pytestmark = pytest.mark.asyncio(loop_scope="package")


def proxy_to(backend):
    async def proxy(scope, receive, send):
        request = Request(scope, receive)
        assert request.url.path.startswith("/ops/")
        answer = await backend.request(
            request.method,
            f"{request.url.path.removeprefix('/ops')}?{request.url.query}",
            headers={name: value for name, value in request.headers.items() if name != "host"},
            content=await request.body(),
        )
        await Response(answer.content, answer.status_code, answer.headers)(scope, receive, send)

    return proxy


async def test_pages_actions_and_live_updates_work_under_a_prefix_behind_https(q, browser):
    run_id = await settled(q, Queuety.workflow("w").wait_for_approval().wait_for_signal("go"), idempotency_key="k")
    app = FastAPI()
    app.mount("/queuety", create_app(q, authorize=lambda request: True))
    with trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate:
        async with (
            serving(app, root_path="/ops") as inner,
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{inner}", trust_env=False) as backend,
            serving(proxy_to(backend), ssl_certfile=certificate) as outer,
            await browser.new_context(ignore_https_errors=True) as window,
        ):
            page, home, answers = await window.new_page(), f"https://127.0.0.1:{outer}/ops/queuety/", []
            page.on("response", lambda response: answers.append((response.url, response.status)))
            await page.goto(home)
            await page.keyboard.type("/k\n")
            await page.get_by_role("button", name="Approve").click()
            await q.wait_for_status(run_id, "waiting_for_signal")
            await expect(page.locator(".gate.answered")).to_have_count(1)
            await q.signal(run_id, "go")
            await expect(page.locator("#status")).to_have_text("Completed")
            assert page.url == f"{home}runs/{run_id}"
    assert all(url.startswith(home) and status in (200, 303) for url, status in answers), answers
