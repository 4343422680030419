"""The forms that change something. Each is one public call."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from pydantic import TypeAdapter
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from queuety_async import LimitOptions, Queuety
from queuety_async.dashboard import rendering

Action = Callable[[Queuety, Request, dict[str, str], str | None], Awaitable[str]]

_LARGEST_FORM = 2**20
_REMEMBERED = 10_000
_NUMBERS = TypeAdapter(dict[str, int])


class Submissions:
    """A form that is sent again, by a double click, a reload or a proxy, is answered without acting again."""

    def __init__(self) -> None:
        self._outcomes: dict[str, asyncio.Future[str]] = {}

    async def once(self, key: str, act: Callable[[], Awaitable[str]]) -> str:
        """What `act` returned when this key was first seen. A refused action may be tried again."""
        outcome = self._outcomes.get(key)
        if outcome is None or (outcome.done() and (outcome.cancelled() or outcome.exception())):
            outcome = self._outcomes[key] = asyncio.ensure_future(act())
            if len(self._outcomes) > _REMEMBERED:
                del self._outcomes[next(iter(self._outcomes))]
        # A sender that hangs up must not cancel the action that its repeat will ask about.
        return await asyncio.shield(outcome)


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _LARGEST_FORM:
            raise HTTPException(413, "A form takes at most 1 MiB. Send larger data through the API.")
    # Browsers send each line break as CRLF, whatever was typed.
    return {name: value.replace("\r\n", "\n") for name, value in parse_qsl(body.decode(), errors="strict")}


def _data(form: dict[str, str]) -> Any:
    typed = form.get("data", "")
    if not typed.strip():
        return None
    if form.get("format") == "text":
        return typed
    try:
        return from_json(typed, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"That is not JSON: {error}. Text needs double quotes.") from None


def _required(form: dict[str, str], name: str) -> str:
    if name not in form:
        raise ValueError(f"The form needs a {name}.")
    return form[name]


def _limits(form: dict[str, str]) -> dict[str, Any]:
    if unknown := form.keys() - LimitOptions.__annotations__:
        raise ValueError(f"There is no limit {min(unknown)!r:.80}.")
    return _NUMBERS.validate_python(form)


async def submit(action: Action, q: Queuety, request: Request) -> Response:
    """Carry out a form once, however often it arrives, and lead to the page that shows the result."""
    form, key = await _form(request), None
    if ticket := form.pop("ticket", None):
        # With what was sent, because a form that was edited and sent again is a new choice.
        sent = (ticket, request.url.path, request.url.query, sorted(form.items()))
        key = f"dashboard:{hashlib.sha256(repr(sent).encode()).hexdigest()[:32]}"
    act = partial(action, q, request, form, key)
    address = rendering.link(request, await (request.app.state.submissions.once(key, act) if key else act()))
    return PlainTextResponse(address) if rendering.wants_text(request) else RedirectResponse(address, 303)


async def on_run(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    run_id = request.path_params["id"]
    answers = {"approve": q.approve_workflow, "reject": q.reject_workflow, "input": q.submit_workflow_input}
    match action := request.path_params["action"]:
        case "approve" | "reject" | "input":
            if action == "input" and not form.get("data", "").strip():
                raise ValueError("Type an answer. To answer with nothing, send null as JSON.")
            # Never without the token, or an old tab could approve a draft that it has not shown.
            await answers[action](run_id, _data(form), token=_required(form, "gate"))
        case "signal":
            name, machine = _required(form, "name"), await q.machine_status(run_id)
            send = q.machine_event if machine and name in machine.available_events else q.signal
            await send(run_id, name, _data(form), idempotency_key=key)
        case "retry":
            await q.retry_workflow(run_id, **_limits(form))
        case "limits":
            await q.set_limits(run_id, **_limits(form))
        case "cancel":
            await q.cancel_workflow(run_id, cascade="cascade" in form)
        case "pause":
            await q.pause_workflow(run_id)
        case "resume":
            await q.resume_workflow(run_id)
        case "fork":
            state = _data(form)
            if not isinstance(state, dict | None):
                raise ValueError('The state to merge is a JSON object, as in {"key": "value"}.')
            step = _NUMBERS.validate_python({"step": form["step"]})["step"] if "step" in form else None
            run_id = await q.fork_workflow(run_id, at_step=step, state=state)
        case _:
            raise HTTPException(404, "There is no such action.")
    return "/inbox" if request.query_params.get("from") == "inbox" else f"/runs/{run_id}"


async def on_queue(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    action = {"pause": q.queues.pause, "resume": q.queues.resume}.get(request.path_params["action"])
    if action is None:
        raise HTTPException(404, "There is no such action.")
    await action(request.query_params.get("name", ""))
    return "/queues"
