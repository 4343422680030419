"""The record of a workflow function, as the calls that its body has made."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from queuety_async.client.history.recent import EXCERPT, beginning
from queuety_async.client.model import Model, moment
from queuety_async.client.runs.inspecting import load
from queuety_async.core import damage
from queuety_async.core.model import codec
from queuety_async.core.model.functions import CANCELLED, INPUTS, OPERATIONS, OWNED, Input, Operation, Raised, unwrap
from queuety_async.core.model.run import Run
from queuety_async.core.model.waits import BodyGate
from queuety_async.definition.arguments import COUNT, check
from queuety_async.errors import ErrorInfo
from queuety_async.runtime.engine import Engine
from queuety_async.values import public

Status = Literal["waiting", "running", "completed", "failed", "cancelled"]

_AWAITED = ("call", "child", "command", "await", "gate")
_STATUSES: dict[str, Status] = {"result": "completed", "error": "failed", "stopped": "cancelled"}
_decode_raised = codec.decoder(Raised)


class CallInfo(Model):
    """Something that the body of a workflow function has begun and awaits, or did."""

    number: int
    """The `branch` of its attempts in the timeline, and what `fork_workflow` takes as `at_step`."""
    kind: str
    """`call` for a task, `child`, `command` (such as a dispatch), `await` (of another run) or `gate`."""
    name: str
    arguments: dict[str, Any]
    status: Status
    result: Any = None
    error: ErrorInfo | None = None
    workflow_id: int | None = None
    """The child, or the run that is awaited."""
    began_at: datetime | None
    ended_at: datetime | None
    shortened: bool
    """Whether an argument or the result was cut short."""


def _shown(encoded: bytes) -> Any:
    value = beginning(encoded, EXCERPT)
    return public(value) if isinstance(value, dict) else value


def _status(run: Run, number: int, outcome: Input | None) -> Status:
    if outcome:
        return _STATUSES[outcome.kind]
    if any(task.call and task.index == number for task in run.claimed.values()):
        return "running"
    return "cancelled" if str(number) in run.data.raw(CANCELLED) or (run.body and run.body.over) else "waiting"


def _describe(run: Run, number: int, operation: Operation, outcome: Input | None) -> CallInfo:
    arguments = public({name: unwrap(value) for name, value in operation.arguments.items()})
    result = unwrap(outcome.value) if outcome and outcome.kind == "result" else b"null"
    raised = _decode_raised(unwrap(outcome.value)) if outcome and outcome.kind == "error" else None
    turn = run.data.get(INPUTS, str(operation.turn))
    return CallInfo(
        number=number,
        kind=operation.kind,
        name=operation.name,
        arguments={name: _shown(value) for name, value in arguments.items()},
        status=_status(run, number, outcome),
        result=_shown(result),
        error=ErrorInfo(type=raised.type, message=raised.message, step=raised.step) if raised else None,
        workflow_id=int(operation.name) if operation.kind == "await" else run.data.get(OWNED, str(number)),
        began_at=moment(turn.at if turn else None),
        ended_at=moment(outcome.at if outcome else None),
        shortened=any(len(each) > EXCERPT for each in (result, *arguments.values())),
    )


async def workflow_calls(
    engine: Engine, workflow_id: int, *, before: int | None = None, limit: int = 50
) -> list[CallInfo]:
    """The last calls of a workflow function with numbers below `before`, oldest first, with long values cut short.

    Calls from before a `durable.restart` are gone, and other runs have none. It loads the whole record.
    """
    limit = check(COUNT, limit, "limit")
    run = await load(engine, workflow_id)
    with damage.reading(run.id, "data"):
        chosen: dict[int, Operation] = {}
        for number in sorted(run.data.ids(OPERATIONS), reverse=True):
            operation = run.data.get(OPERATIONS, str(number)) if before is None or number < before else None
            if operation and operation.kind in _AWAITED:
                chosen[number] = operation
                if len(chosen) == limit:
                    break
        first = min((operation.turn for operation in chosen.values()), default=run.data.count(INPUTS))
        later = (run.data.get(INPUTS, str(index)) for index in range(first, run.data.count(INPUTS)))
        outcomes = {each.operation: each for each in later if each and each.kind in _STATUSES}
        for wait in run.waits:
            if isinstance(wait, BodyGate):  # It is open again after an input that did not fit.
                outcomes.pop(wait.operation, None)
        return [_describe(run, number, chosen[number], outcomes.get(number)) for number in reversed(chosen)]
