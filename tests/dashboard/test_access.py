import asyncio
import re
import socket

import httpx
import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import RedirectResponse

from queuety_async import Queuety
from queuety_async.dashboard import create_app, serve

pytestmark = pytest.mark.stores("sqlite")

PARKED = Queuety.workflow("parked").wait_for_approval()


def test_an_app_cannot_be_made_without_authorize():
    with pytest.raises(TypeError, match="authorize"):
        create_app(Queuety())
    with pytest.raises(TypeError, match="authorize is a function"):
        create_app(Queuety(), authorize=None)


async def refuse(request):
    return False


class Refuser:
    async def __call__(self, request):
        return False


@pytest.mark.parametrize("authorize", [lambda _: False, lambda _: None, refuse, Refuser(), lambda r: refuse(r)])
async def test_every_route_is_behind_authorize(q, client_of, authorize):
    run_id = await q.dispatch(PARKED)
    app = create_app(q, authorize=authorize)
    async with client_of(app) as web:
        for route in app.routes:
            path = route.path_format.format(id=run_id, action="cancel", name="style.css")
            assert (await web.request(min(route.methods), path)).status_code == 403, path
    assert (await q.workflow_status(run_id)).status == "waiting_for_signal"


async def test_authorize_may_answer_for_itself_but_truthy_is_not_yes(q, client_of):
    def challenge(request):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})

    async with client_of(create_app(q, authorize=challenge)) as web:
        assert (await web.get("/")).headers["www-authenticate"] == "Basic"
    async with client_of(create_app(q, authorize=lambda _: RedirectResponse("/login"))) as web:
        assert (await web.get("/")).headers["location"] == "/login"
    async with client_of(create_app(q, authorize=lambda _: "denied")) as web:
        with pytest.raises(TypeError, match="not a str"):
            await web.get("/")


@pytest.mark.parametrize(
    ("headers", "accepted"),
    [
        ({}, False),
        ({"Sec-Fetch-Site": "cross-site"}, False),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, False),
        ({"Origin": "http://localhost:81"}, False),
        ({"Origin": "null"}, False),
        ({"Origin": "http://localhost"}, True),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, True),
    ],
)
async def test_actions_are_accepted_only_as_posts_from_our_own_pages(q, client_of, headers, accepted):
    run_id = await q.dispatch(PARKED)
    async with client_of(create_app(q, authorize=lambda _: True), headers) as web:
        assert (await web.get(f"/runs/{run_id}/actions/cancel")).status_code == 405
        assert (await web.post(f"/runs/{run_id}/actions/cancel")).status_code == (303 if accepted else 403)
    assert ((await q.workflow_status(run_id)).status == "cancelled") is accepted


async def test_a_viewer_is_offered_no_action_and_cannot_delete(q, client_of):
    run_id = await q.dispatch(PARKED, tags={"tenant": "acme"})
    await q.budgets.set("b", 5)
    await q.schedules.add("s", PARKED, every=9999)
    paths = ["/?name=parked", "/inbox", f"/runs/{run_id}", "/queues", "/schedules", "/spending", "/spending?budget=b"]

    def authorize(request):
        if request.method == "POST" and request.cookies["role"] == "challenged":
            raise HTTPException(403)
        return request.cookies["role"] == "operator" or request.method != "POST"

    async with client_of(create_app(q, authorize=authorize)) as web:
        for role in ("viewer", "challenged", "operator"):
            web.cookies["role"] = role
            for path in paths:
                page = (await web.get(path)).raise_for_status().text
                assert bool(re.search('method="post"|/bulk/', page)) is (role == "operator"), (role, path)
        web.cookies["role"] = "viewer"
        assert (await web.get("/bulk/delete?name=parked")).status_code == 403
        for path in (f"/runs/{run_id}/actions/delete", "/bulk/actions/delete?name=parked"):
            assert (await web.post(path, data={"cancel": "on", "count": 1})).status_code == 403
    assert (await q.workflow_status(run_id)).status == "waiting_for_signal"


async def test_pages_allow_no_inline_or_foreign_code(web):
    for path in ("/", "/runs/404"):
        policy = (await web.get(path)).headers["content-security-policy"]
        assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'self'", "'none'"}
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize("prefix", ["/ui", "/ops/jobs%20board"])
async def test_every_link_works_under_a_prefix_in_fastapi(q, client_of, prefix):
    run_id = await q.dispatch(PARKED)
    app = FastAPI()
    app.mount(prefix.replace("%20", " "), create_app(q, authorize=lambda _: True))
    async with client_of(app) as web:
        pending, seen = [f"{prefix}/"], set()
        while pending:
            response = await web.get(pending.pop().replace("&amp;", "&"))
            assert response.status_code == 200, response.url
            assert all(each.startswith(f"{prefix}/") for each in re.findall(r'action="(?!hide)(.*?)"', response.text))
            links = set(re.findall(r'(?:href|src)="([^#].*?)"', response.text)) - seen
            seen |= links
            pending += links
        assert f"{prefix}/runs/{run_id}/artifacts" in seen
        assert (await web.post(f"{prefix}/runs/{run_id}/actions/pause")).headers[
            "location"
        ] == f"{prefix}/runs/{run_id}"


async def test_serve_is_on_loopback_and_needs_its_token(served):
    address = re.fullmatch(r"(http://127\.0\.0\.1:\d+/)\?token=[\w-]{43}", served)[1]
    async with httpx.AsyncClient(trust_env=False) as web:
        for query in ("", "?token=", "?token=wrong", "?token=é"):
            refusal = await web.get(address + query)
            assert (refusal.status_code, refusal.text[:13]) == (403, "Sign in again")
        response = await web.get(served)
        assert response.headers["location"] == address
        assert "HttpOnly" in response.headers["set-cookie"]
        assert (await web.get(address)).status_code == 200


async def test_serve_raises_for_a_port_in_use_and_frees_its_own(q):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=str(port)):
            await serve(q, port=port)
    server = asyncio.create_task(serve(q, port=port))
    await asyncio.sleep(0)
    server.cancel()
    with pytest.raises(asyncio.CancelledError):
        await server
    socket.create_server(("127.0.0.1", port)).close()


async def test_a_missing_extra_is_named(spawn):
    program = """
import asyncio, sys
sys.modules.update(starlette=None, uvicorn=None, jinja2=None)
from queuety_async import MissingExtra, Queuety
from queuety_async.dashboard import create_app, serve
for call in (lambda: create_app(Queuety(), authorize=bool), lambda: asyncio.run(serve(Queuety()))):
    try:
        call()
    except MissingExtra as error:
        assert error.extra == "ui"
    else:
        sys.exit(1)
"""
    assert await (await spawn(program)).wait() == 0
