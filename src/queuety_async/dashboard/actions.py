"""The forms that change something. Each is one public call."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from pydantic import TypeAdapter
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from queuety_async import LimitOptions, Queuety, usd
from queuety_async.dashboard import rendering
from queuety_async.dashboard.rendering import address

T = TypeVar("T")
Action = Callable[[Queuety, Request, dict[str, str], str | None], Awaitable[str]]

_LARGEST_FORM = 2**20
_REMEMBERED = 10_000
_LOOKS_AT_A_SIGNAL = 10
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


def required(form: dict[str, str], name: str) -> str:
    if name not in form:
        raise ValueError(f"The form needs a {name}.")
    return form[name]


def amount(form: dict[str, str], name: str, *, in_usd: bool = False) -> int:
    typed = required(form, name)
    return usd(typed) if in_usd else _NUMBERS.validate_python({name: typed})[name]


def chosen(request: Request, actions: Mapping[str, T]) -> T:
    if request.path_params["action"] not in actions:
        raise HTTPException(404, "There is no such action.")
    return actions[request.path_params["action"]]


def _limits(form: dict[str, str]) -> dict[str, Any]:
    in_usd = form.pop("unit", None) == "usd"
    if unknown := form.keys() - LimitOptions.__annotations__:
        raise ValueError(f"There is no limit {min(unknown)!r:.80}.")
    return {name: amount(form, name, in_usd=in_usd and name.endswith("cost_units")) for name in form}


async def _signal(q: Queuety, run_id: int, name: str, data: Any, key: str | None) -> str:
    """Send it, and say what became of it."""
    machine = await q.machine_status(run_id)
    if machine and name in machine.available_events:
        await q.machine_event(run_id, name, data, idempotency_key=key)
        return "event"
    before = await q.workflow_outline(run_id)
    await q.signal(run_id, name, data, idempotency_key=key)
    # A function takes a signal in its next turn, which may be another process's.
    awaited = before.steps[0].kind == "function" and any(name in each.names for each in before.pending)
    for look in range(_LOOKS_AT_A_SIGNAL if awaited else 1):
        await asyncio.sleep(0.02 * look)
        if (await q.workflow_outline(run_id)).kept_signals.get(name, 0) <= before.kept_signals.get(name, 0):
            return "consumed"
    return "kept"


async def submit(action: Action, q: Queuety, request: Request) -> Response:
    """Carry out a form once, however often it arrives, and lead to the page that shows the result."""
    form, key = await _form(request), None
    if ticket := form.pop("ticket", None):
        # With what was sent, because a form that was edited and sent again is a new choice.
        sent = (ticket, request.url.path, request.url.query, sorted(form.items()))
        key = f"dashboard:{hashlib.sha256(repr(sent).encode()).hexdigest()[:32]}"
    act = partial(action, q, request, form, key)
    place = rendering.link(request, await (request.app.state.submissions.once(key, act) if key else act()))
    return PlainTextResponse(place) if rendering.wants_text(request) else RedirectResponse(place, 303)


async def on_run(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    run_id = request.path_params["id"]
    answers = {"approve": q.approve_workflow, "reject": q.reject_workflow, "input": q.submit_workflow_input}
    match action := request.path_params["action"]:
        case "approve" | "reject" | "input":
            if action == "input" and not form.get("data", "").strip():
                raise ValueError("Type an answer. To answer with nothing, send null as JSON.")
            # Never without the token, or an old tab could approve a draft that it has not shown.
            await answers[action](run_id, _data(form), token=required(form, "gate"))
        case "signal":
            return address(f"/runs/{run_id}", did=await _signal(q, run_id, required(form, "name"), _data(form), key))
        case "retry":
            names = [form.pop("accept", ""), *form.pop("accept_changes", "").split(",")]
            accepted, after_cleanup = [*filter(None, map(str.strip, names))], bool(form.pop("after_cleanup", ""))
            await q.retry_workflow(run_id, accept_changes=accepted, after_cleanup=after_cleanup, **_limits(form))
        case "limits":
            await q.set_limits(run_id, **_limits(form))
        case "cancel":
            await q.cancel_workflow(run_id, cascade="cascade" in form, force="force" in form)
        case "delete":
            return address("/", did="delete", n=await q.delete_workflow(run_id, cancel="cancel" in form))
        case "pause":
            await q.pause_workflow(run_id)
        case "resume":
            await q.resume_workflow(run_id)
        case "fork":
            state = _data(form)
            if not isinstance(state, dict | None):
                raise ValueError('The state to merge is a JSON object, as in {"key": "value"}.')
            step = amount(form, "step") if "step" in form else None
            run_id = await q.fork_workflow(run_id, at_step=step, state=state)
        case _:
            raise HTTPException(404, "There is no such action.")
    return "/inbox" if request.query_params.get("from") == "inbox" else f"/runs/{run_id}"


async def on_queue(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    action = chosen(request, {"pause": q.queues.pause, "resume": q.queues.resume})
    await action(request.query_params.get("name") or required(form, "name"))
    return "/queues"


async def on_schedule(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    name = request.query_params.get("name", "")
    if request.path_params["action"] == "trigger":
        return f"/runs/{await q.schedules.trigger(name)}"
    await chosen(request, {"pause": q.schedules.pause, "resume": q.schedules.resume})(name)
    return "/schedules"
