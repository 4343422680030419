"""The dashboard on a server of its own, behind a token."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Generator

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse

from queuety_async import Queuety
from queuety_async.dashboard import guard, routes


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # Signals belong to the program that this is a task of.


def _by_token(token: str, port: int) -> guard.Authorize:
    cookie = f"queuety_{port}"  # Browsers share cookies between the ports of a host.

    def matches(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    async def authorize(request: Request) -> guard.Verdict:
        if matches(request.query_params.get("token", "")):
            # The token moves to a cookie, so that it stays out of the address bar and of copied links.
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
            return response
        if matches(request.cookies.get(cookie, "")):
            return True
        return PlainTextResponse(
            "Sign in again: open the address, with its token, that the dashboard printed when it last started.", 403
        )

    return authorize


async def serve(q: Queuety, host: str, port: int) -> None:
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    if not 0 <= port <= 65535:
        raise ValueError(f"port is between 0 and 65535, not {port}.")
    # Bound here because uvicorn ends the process if it cannot bind.
    with socket.create_server((host, port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        token, port = secrets.token_urlsafe(32), listener.getsockname()[1]
        app = routes.build(q, _by_token(token, port))
        # No access log: it would record the token.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=2
        )
        server = _Server(config)
        print(f"Dashboard: http://{shown}:{port}/?token={token}", flush=True)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await asyncio.wait([serving])
