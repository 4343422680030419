"""The app: which address leads where, and how an error is answered."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from queuety_async import NotRunning, Queuety, QueuetyError, StoreUnavailable, WorkflowNotFound
from queuety_async.dashboard import actions, bulk, guard, pages, rendering, run_pages, spending
from queuety_async.values import explain

View = Callable[[Queuety, Request], Awaitable[Response]]

_ROUTES: tuple[tuple[str, str, View], ...] = (
    ("GET", "/", pages.runs),
    ("GET", "/find", pages.find),
    ("GET", "/failures", pages.failures),
    ("GET", "/bulk/{action}", bulk.confirm),
    ("GET", "/spending", spending.overview),
    ("GET", "/inbox", pages.inbox),
    ("GET", "/metrics", pages.metrics),
    ("GET", "/queues", pages.queues),
    ("GET", "/workers", pages.workers),
    ("GET", "/schedules", pages.schedules),
    ("GET", "/assets/{name}", pages.asset),
    ("GET", "/runs/{id:int}", run_pages.overview),
    ("GET", "/runs/{id:int}/calls", run_pages.calls),
    ("GET", "/runs/{id:int}/history", run_pages.history),
    ("GET", "/runs/{id:int}/state", run_pages.state),
    ("GET", "/runs/{id:int}/state.json", run_pages.whole_state),
    ("GET", "/runs/{id:int}/output", run_pages.output),
    ("GET", "/runs/{id:int}/artifacts", run_pages.artifacts),
    ("GET", "/runs/{id:int}/artifact", run_pages.download),
    ("POST", "/runs/{id:int}/actions/{action}", partial(actions.submit, actions.on_run)),
    ("POST", "/queues/actions/{action}", partial(actions.submit, actions.on_queue)),
    ("POST", "/schedules/actions/{action}", partial(actions.submit, actions.on_schedule)),
    ("POST", "/spending/actions/{action}", partial(actions.submit, spending.on_budget)),
    ("POST", "/bulk/actions/{action}", partial(actions.submit, bulk.carry_out)),
)
_STATUSES = {WorkflowNotFound: 404, StoreUnavailable: 503, NotRunning: 503, ValueError: 400, QueuetyError: 409}


async def _answer(view: View, q: Queuety, request: Request) -> Response:
    try:
        return await view(q, request)
    except HTTPException as error:
        return await rendering.problem(q, request, error.status_code, error.detail)
    except ValidationError as error:
        return await rendering.problem(q, request, 400, f"Invalid {explain(error)}.")
    except (QueuetyError, ValueError) as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return await rendering.problem(q, request, status, str(error))


def build(q: Queuety, authorize: guard.Authorize) -> Starlette:
    def guarded(view: View) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            response = await guard.refusal(request, authorize) or await _answer(view, q, request)
            for name, value in guard.HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return endpoint

    rendering.compile_templates()
    app = Starlette(routes=[Route(path, guarded(view), methods=[method]) for method, path, view in _ROUTES])
    app.state.submissions, app.state.authorize = actions.Submissions(), authorize
    return app
