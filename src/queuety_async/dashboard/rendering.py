"""Templates and assets. Everything a template prints is escaped, and no template turns that off."""

from __future__ import annotations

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

from queuety_async import Queuety
from queuety_async.dashboard import text

COUNT_CAP: Final = 10_000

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
    for each in (text.tone, text.clip, text.pretty, text.number, text.capped, text.size, text.span, text.relative)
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


def link(request: Request, path: str, /, **query: object) -> str:
    """An address in the dashboard, wherever it is mounted. Empty parameters are left out."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return quote(request.scope.get("root_path", "")).rstrip("/") + path + (f"?{given}" if given else "")


def _render(request: Request, template: str, status: int, context: dict[str, Any]) -> Response:
    page = _TEMPLATES.get_template(template).render(
        link=functools.partial(link, request), now=datetime.now(UTC), **context
    )
    return HTMLResponse(page, status)


async def page(q: Queuety, request: Request, template: str, /, **context: Any) -> Response:
    return _render(request, template, 200, context | {"gated": await q.count_gated_workflows(cap=COUNT_CAP)})


def wants_text(request: Request) -> bool:
    """Whether the page's script is asking, which shows a refusal beside the form and keeps what was typed."""
    return request.headers.get("accept") == "text/plain"


def problem(request: Request, status: int, message: str) -> Response:
    if wants_text(request):
        return PlainTextResponse(str(text.visible(message)), status)
    return _render(request, "problem.html", status, {"status": status, "message": message, "gated": 0})
