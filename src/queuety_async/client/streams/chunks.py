"""What a stream yields, and which journal events become that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from queuety_async.client.model import Model
from queuety_async.core.events import error_fields, fields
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
    """Which start of the handler emitted it, from 1. It rises after a failure, a crash or a wait."""
    data: Any = None


def announcement(event: Sequence[Any], definition: Definition) -> dict[str, Any] | None:
    """The fields of the chunk that tells of an event, if readers are told of it."""
    kind, given = event[0], fields(event)
    if kind == "step":
        data = {"transition": given["transition"], "next": definition.step_name(given["next"])}
    elif kind == "waiting" and given["token"]:
        kind, data = "gate", {"token": given["token"], "request": decode(given["request"] or "null")}
    elif kind == "answer":
        data = {"gate": given["gate"], "outcome": given["outcome"], "data": decode(given["data"] or "null")}
    elif kind == "ended":
        data = {"status": given["status"], "error": error_fields(given["error"])}
    else:
        return None
    step = definition.step_name(given["step"]) if "step" in given else None
    return {"kind": kind, "step": step, "visit": given.get("visit"), "data": data}
