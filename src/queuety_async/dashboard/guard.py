"""What every request passes through: the host's `authorize`, the cross-site check, and the response headers."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message

Verdict: TypeAlias = bool | Response | None
Authorize: TypeAlias = Callable[[Request], Verdict | Awaitable[Verdict]]

HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_from_our_page(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site to HTTPS and loopback addresses, and it holds behind a proxy that rewrites Host.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    host = request.headers.get("host")
    return request.headers.get("origin") in (f"http://{host}", f"https://{host}")


async def refusal(request: Request, authorize: Authorize) -> Response | None:
    """The response to send instead, if the request may not go on."""
    if request.method == "POST" and not _is_from_our_page(request):
        return PlainTextResponse("Actions are accepted only from the dashboard's own pages.", 403)
    return await _ask(request, authorize)


async def may_act(request: Request) -> bool:
    """Whether `authorize` would let the same person post, which is what makes an operator. Nothing is posted."""

    async def no_body() -> Message:
        return {"type": "http.request"}

    state = {**request.scope.get("state", {}), "asking_role": True}
    post = Request({**request.scope, "method": "POST", "state": state}, no_body)
    try:
        return await _ask(post, request.app.state.authorize) is None
    except HTTPException:
        return False


async def _ask(request: Request, authorize: Authorize) -> Response | None:
    # A plain function may block. An async one only makes its coroutine in the thread, and runs here.
    verdict = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if verdict is True:
        return None
    if verdict is False or verdict is None:
        return PlainTextResponse("You are not allowed to do this. If your session has ended, sign in again.", 403)
    if isinstance(verdict, Response):
        return verdict
    # Anything that is merely truthy, such as an error message or an anonymous user, must not open the door.
    raise TypeError(f"authorize must return True, False, None or a response, not a {type(verdict).__name__}.")
