"""What a stream yields, and which journal events become that."""

from __future__ import annotations

from typing import Any, Literal

from queuety_async.client.model import Model
from queuety_async.core.model.events import Answered, Ended, Event, Stepped, WaitOpened
from queuety_async.definition.models import Definition
from queuety_async.values import decode


class Chunk(Model):
    """One item of a stream. The kinds other than `chunk` come only with `events=True`.

    - `chunk`: `data` is what a handler emitted.
    - `step`: a step finished; `data` has `transition` and `next`.
    - `gate`: a human gate opened; `data` has `token` and `request`.
    - `answer`: a gate was answered; `data` has `gate`, `outcome` and `data`.
    - `ended`: `data` has `status` and `error`.
    """

    cursor: str
    """Pass it as `after` to go on from the next item, in any process. Safe in a header or a URL."""
    workflow_id: int
    kind: Literal["chunk", "step", "gate", "answer", "ended"]
    step: str | None = None
    visit: int | None = None
    """Differs for each time a loop comes to the step."""
    branch: int | None = None
    attempt: int | None = None
    """Which start of the handler emitted it, from 1. It rises after a failure or a crash."""
    data: Any = None


def announcement(event: Event, definition: Definition) -> dict[str, Any] | None:
    """The fields of the chunk that tells of an event, if readers are told of it."""
    match event:
        case Stepped():
            data = {"transition": event.transition, "next": definition.step_name(event.next)}
            return {"kind": "step", "step": definition.step_name(event.step), "visit": event.visit, "data": data}
        case WaitOpened() if event.token:
            data = {"token": event.token, "request": decode(event.request or "null")}
            return {"kind": "gate", "step": definition.step_name(event.step), "visit": event.visit, "data": data}
        case Answered():
            return {
                "kind": "answer",
                "data": {"gate": event.gate, "outcome": event.outcome, "data": decode(event.data)},
            }
        case Ended():
            return {"kind": "ended", "data": {"status": event.status, "error": event.error and event.error.described()}}
    return None
