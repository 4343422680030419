"""Dispatch over HTTP, beside a route that does nothing: `python -m benchmarks.web`."""

import asyncio
import itertools
import socket
import tempfile
import time
from pathlib import Path

import aiohttp
import uvicorn
from aiohttp import web
from fastapi import FastAPI

from queuety_async import Queuety

from .growth import count, five, in_flight
from .scale import process
from .trial import check

FIVE = five(count)
REQUESTS = 5000


async def nothing(number):
    return {"n": number + 5}


async def whole_run(number):
    return await Queuety.result(await Queuety.dispatch(FIVE, {"n": number}))


ROUTES = {"nothing": nothing, "run": whole_run}


async def serve_fastapi(database, listener):
    app = FastAPI(lifespan=Queuety(database).lifespan)

    @app.post("/{route}/{number}")
    async def answer(route: str, number: int):
        return await ROUTES[route](number)

    await uvicorn.Server(uvicorn.Config(app, log_level="warning")).serve([listener])


async def serve_aiohttp(database, listener):
    async def answer(request):
        return web.json_response(await ROUTES[request.match_info["route"]](int(request.match_info["number"])))

    app = web.Application()
    app.cleanup_ctx.append(Queuety(database).cleanup_ctx)
    app.router.add_post("/{route}/{number}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await asyncio.Event().wait()


async def rate(url, clients):
    async with aiohttp.ClientSession() as session:

        async def one(number):
            async with session.post(f"{url}/{number}") as response:
                check(await response.json(), {"n": number + 5})

        await in_flight(100, clients, one)
        requests = REQUESTS if clients > 1 else REQUESTS // 10
        began = time.perf_counter()
        await in_flight(requests, clients, one)
        return requests / (time.perf_counter() - began)


def main():
    print(
        "| Server | Clients | Empty route, requests/s | A whole run of five steps, requests/s |\n|---|---:|---:|---:|"
    )
    for (name, serve), clients in itertools.product((("FastAPI", serve_fastapi), ("aiohttp", serve_aiohttp)), (1, 100)):
        with (
            tempfile.TemporaryDirectory(dir=".") as directory,
            socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
        ):
            # asyncio sets this only on sockets that it made itself.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with process(serve, Path(directory, "web.db").resolve(), listener):
                rates = [asyncio.run(rate(f"{url}/{route}", clients)) for route in ROUTES]
        print(f"| {name} | {clients} |", *(f"{each:,.0f} |" for each in rates), flush=True)


if __name__ == "__main__":
    main()
