"""Using the dashboard over plain HTTP, as a browser without scripts would."""

import asyncio
import contextlib
import html
import re
import socket

import uvicorn


async def settled(q, target, payload=None, **options):
    run_id = await q.dispatch(target, payload, **options)
    await q.wait_for_status(run_id, "waiting_for_signal", "waiting_for_timer")
    return run_id


async def read(web, path):
    """The page's words."""
    response = await web.get(path)
    assert response.status_code == 200, response.text
    shown = re.sub(r"<template>.*?</template>|<[^>]*>", " ", response.text, flags=re.S)
    return " ".join(html.unescape(shown).split())


async def act(web, run_id, action, **form):
    return await web.post(f"/runs/{run_id}/actions/{action}", data=form, headers={"Accept": "text/plain"})


async def form_on(web, path, action):
    """The address and hidden fields of a form, as the page has them."""
    found = re.search(rf'action="([^"]*/actions/{action}[^"]*)"(.*?)</form>', (await web.get(path)).text, re.S)
    fields = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', found[2])
    return html.unescape(found[1]), {name: html.unescape(value) for name, value in fields}


async def send(web, path, action, **typed):
    """Fill in a form of the page, and return the words of the page that it leads to."""
    address, form = await form_on(web, path, action)
    response = await web.post(address, data=form | typed)
    assert response.status_code == 303, response.text
    return await read(web, response.headers["location"])


async def listed(web, path):
    """The ids of the runs on a page and on those that follow it."""
    ids = []
    while path:
        page = (await web.get(path)).text
        ids += map(int, re.findall(r'<tr id="run-(\d+)"', page))
        path = (link := re.search(r'href="([^"]*)" rel="next"', page)) and html.unescape(link[1])
    return ids


async def passages(web, path):
    """Each passage of a run's output, exactly."""
    found = re.findall(r"<pre[^>]*>\n(.*?)</pre>", (await web.get(path)).text, re.S)
    return [*map(html.unescape, found)]


class _Server(uvicorn.Server):
    capture_signals = staticmethod(contextlib.nullcontext)


@contextlib.asynccontextmanager
async def serving(app, **options):
    """Yields the port, on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, interface="asgi3", lifespan="off", ws="none", log_config=None, **options)
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = server.force_exit = True
            await task
