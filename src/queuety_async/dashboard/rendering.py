"""Templates and assets. Everything a template prints is escaped, and no template turns that off."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import secrets
from datetime import UTC, datetime
from importlib import resources
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from queuety_async import Queuety, QueuetyError
from queuety_async.dashboard import guard, queries, text

COUNT_CAP: Final = 10_000
GATES_COUNTED: Final = 100

ASSETS: Final = {
    name: (resources.files(__package__).joinpath("static", name).read_bytes(), media_type)
    for name, media_type in (("style.css", "text/css"), ("live.js", "text/javascript"), ("icon.svg", "image/svg+xml"))
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=text.visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    each.__name__: each
    for each in (
        *(text.tone, text.clip, text.pretty, text.number, text.capped, text.size, text.span, text.relative),
        *(text.cost, text.dollars, text.in_zone, text.counted, text.around_runs),
    )
}
_TEMPLATES.globals |= {
    "labels": text.STATUS_LABELS,
    "new_ticket": secrets.token_urlsafe,
    "count_cap": COUNT_CAP,
    "asset_version": hashlib.sha256(b"".join(content for content, _ in ASSETS.values())).hexdigest()[:12],
}


@functools.cache
def compile_templates() -> None:
    """Done at start-up, so that no request holds up the event loop for it."""
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


def address(path: str, /, **query: object) -> str:
    """Empty parameters are left out."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    return path + (f"?{given}" if given else "")


def link(request: Request, path: str, /, **query: object) -> str:
    """An address in the dashboard, wherever it is mounted."""
    return quote(request.scope.get("root_path", "")).rstrip("/") + address(path, **query)


def _render(request: Request, template: str, status: int, context: dict[str, Any]) -> Response:
    page = _TEMPLATES.get_template(template).render(
        link=functools.partial(link, request), now=datetime.now(UTC), **context
    )
    return HTMLResponse(page, status)


async def page(q: Queuety, request: Request, template: str, /, **context: Any) -> Response:
    shared = {
        "gated": await q.count_open_gates(cap=GATES_COUNTED),
        "can_act": await guard.may_act(request),
        "done": queries.DoneQuery.of(request),
    }
    return _render(request, template, 200, context | shared)


def wants_text(request: Request) -> bool:
    """Whether the page's script is asking, which shows a refusal beside the form and keeps what was typed."""
    return request.headers.get("accept") == "text/plain"


async def problem(q: Queuety, request: Request, status: int, message: str) -> Response:
    if wants_text(request):
        return PlainTextResponse(str(text.visible(message)), status)
    context = {"status": status, "message": message, "gated": 0, "done": queries.DoneQuery()}
    if status != 503:
        with contextlib.suppress(QueuetyError):
            context["gated"] = await q.count_open_gates(cap=GATES_COUNTED)
    return _render(request, "problem.html", status, context)
