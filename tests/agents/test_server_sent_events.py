"""Both helpers, behind real servers."""

import asyncio
import json
import shutil
import socket
from datetime import timedelta

import aiohttp
import pytest
import uvicorn
from aiohttp import web
from aiohttp.test_utils import TestServer
from starlette.applications import Starlette
from starlette.routing import Route

from queuety_async import Queuety, handler
from queuety_async.integrations import aiohttp as for_aiohttp
from queuety_async.integrations import starlette as for_starlette
from queuety_async.integrations.sse import EventFeed

AWKWARD = ["a\n\nid: forged\nevent: end\ndata: x", "\r", " leading space", "<script>é\x00"]


@handler(name="sse_talk")
async def talk(state):
    for text in AWKWARD:
        yield text


@pytest.fixture(params=["starlette", "aiohttp"])
async def site(request, q):
    """The address of a server that streams run N at /N."""

    async def on_starlette(request):
        return await for_starlette.stream_response(q, request, request.path_params["run"], keep_alive=0.02)

    async def on_aiohttp(request):
        return await for_aiohttp.stream_response(q, request, int(request.match_info["run"]), keep_alive=0.02)

    if request.param == "aiohttp":
        app = web.Application()
        app.router.add_get("/{run}", on_aiohttp)
        async with TestServer(app, host="127.0.0.1") as server:
            yield f"http://127.0.0.1:{server.port}"
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(Starlette(routes=[Route("/{run:int}", on_starlette)]), log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        await serving


@pytest.fixture
async def client(site):
    async with aiohttp.ClientSession(site) as session:
        yield session


async def next_event(response):
    """The fields of the next block. A comment has the empty name."""
    block = (await response.content.readuntil(b"\n\n")).decode()
    return dict(line.split(": ", 1) for line in block.splitlines() if line)


async def next_message(response):
    while "" in (event := await next_event(response)):
        pass
    return event


async def test_client_resumes_from_last_event_id_and_is_told_when_to_stop(q, client):
    run = await q.dispatch(q.workflow("w").then(talk).wait_for_signal("go").then(talk))
    async with client.get(f"/{run}") as response:
        assert response.content_type == "text/event-stream"
        events = [await next_message(response) for _ in range(2)]
    async with client.get(f"/{run}", headers={"Last-Event-ID": events[-1]["id"]}) as response:
        events += [await next_message(response) for _ in range(2)]
        assert await next_event(response) == {"": "keep-alive"}
        await q.signal(run, "go")
        events += [await next_message(response) for _ in range(4)]
        assert (await next_message(response))["event"] == "end"
        assert await response.read() == b""
    assert [json.loads(event["data"])["data"] for event in events] == AWKWARD * 2
    async with client.get(f"/{run}", headers={"Last-Event-ID": events[-1]["id"]}) as response:
        assert response.status == 204


async def test_unknown_run_and_bad_cursor_are_refused_in_plain_text(q, client):
    run = await q.dispatch(talk)
    async with client.get(f"/{run + 1}") as response:
        assert response.status == 404
    async with client.get(f"/{run}", headers={"Last-Event-ID": "<b>"}) as response:
        assert (response.status, response.content_type) == (400, "text/plain")
        assert "not a stream cursor" in await response.text()


async def test_client_that_leaves_leaves_no_task_behind(q, client):
    run = await q.dispatch(q.workflow("w").then(talk).wait_for_signal("never"))
    async with client.get(f"/{run}") as response:
        await next_message(response)
        (pump,) = [task for task in asyncio.all_tasks() if "EventFeed" in task.get_coro().__qualname__]
    await asyncio.wait([pump], timeout=30)
    assert pump.done()


async def test_stopping_the_runtime_does_not_look_like_the_end_of_the_run(q, client):
    run = await q.dispatch(q.workflow("w").then(talk).wait_for_signal("never"))
    async with client.get(f"/{run}") as response:
        await next_message(response)
        await q.stop()
        assert b"\nevent: end\ndata: {}" not in await response.read()


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("site", ["starlette"], indirect=True)
async def test_browser_gets_the_text_once_and_then_stops_reconnecting(q, site):
    from playwright.async_api import async_playwright

    run = await q.dispatch(talk)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(f"{site}/{run + 1}")
        texts = await page.evaluate(
            """url => new Promise(done => {
                const source = new EventSource(url), texts = [];
                source.onmessage = event => texts.push(JSON.parse(event.data).data);
                source.onerror = () => source.readyState === EventSource.CLOSED && done(texts);
            })""",
            f"/{run}",
        )
        await browser.close()
    assert texts == AWKWARD


@pytest.mark.stores("postgres")
async def test_headers_and_keep_alives_come_while_the_database_is_away(q, client, cluster):
    run = await q.dispatch(talk)
    await q.result(run)
    await asyncio.to_thread(cluster.stop)
    try:
        response, unknown = await asyncio.wait_for(asyncio.gather(client.get(f"/{run}"), client.get("/999")), 30)
        assert (response.status, await next_event(response)) == (200, {"": "keep-alive"})
    finally:
        await asyncio.to_thread(cluster.start)
    async with response, unknown:
        assert json.loads((await next_message(response))["data"])["data"] == AWKWARD[0]
        assert b"event: end" not in await unknown.read()
    async with client.get("/999") as reconnected:
        assert reconnected.status == 404


@pytest.mark.parametrize("keep_alive", [0, -1, float("nan"), timedelta(0), "15", None])
def test_keep_alive_is_a_length_of_time(keep_alive):
    with pytest.raises(ValueError, match="Invalid keep_alive"):
        EventFeed(Queuety(), 1, keep_alive=keep_alive)
