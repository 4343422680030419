"""Signals, human gates, and control of a run. Each call gives its verdict at once, from any process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack

from pydantic_core import to_json

from queuety_async.client.options import LimitOptions, checked_key, checked_limits
from queuety_async.core.commands import control, signals, timers
from queuety_async.core.waiting.waits import Overdue
from queuety_async.definition.arguments import check_key, run_id
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.values import encode, encode_mapping, join

R = TypeVar("R")


async def submit(engine: Engine, workflow_id: int, command: Callable[..., R], *args: Any) -> R:
    """Commit a command about one run. A timeout that is overdue there is committed first."""
    checked, writer = run_id(workflow_id), engine.writer
    try:
        return await writer.call(checked, command, checked, *args)
    except Overdue:
        await writer.call(checked, timers.tick, checked, True)
    return await writer.call(checked, timers.in_time, command, checked, *args)


async def submit_once(
    engine: Engine, workflow_id: int, what: str, details: bytes | None, command: Callable[..., None], *args: Any
) -> None:
    """Like `submit`, but a handler that starts again does not repeat an equal call."""

    async def send(command: Callable[..., None]) -> None:
        await submit(engine, workflow_id, command, *args)

    if attempt := engine.executor.caller():
        await attempt.part(Replay).call(f"{what} of workflow {run_id(workflow_id)}", details, command, send)
    else:
        await send(command)


async def signal(
    engine: Engine,
    workflow_id: int,
    name: str,
    data: Any = None,
    *,
    idempotency_key: str | None = None,
    require_waiting: bool = False,
) -> None:
    """Send a signal. It is on disk on return, kept until a wait matches it, and consumed once.

    Raises `WorkflowNotFound`, `WorkflowFinished`, `InvalidPayload`, `NotWaiting` (with `require_waiting`),
    or `BudgetExceeded` if the transition it completes would breach; then nothing is stored. A repeated
    `idempotency_key` does nothing.
    """
    settings = engine.settings
    name = check_key(name, "signal name", settings.capacity)
    key = checked_key(idempotency_key, settings)
    encoded = _encoded(engine, data, f"signal {name!r}")
    details = encoded if key is None else None
    await submit_once(
        engine, workflow_id, f"a signal {name!r}", details, signals.send, name, encoded, key, require_waiting
    )


def _encoded(engine: Engine, data: Any, label: str) -> bytes:
    capacity = engine.settings.capacity
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        return join(encode_mapping(data, label, capacity))  # Key by key, so that an error names the key.
    return encode(data, label, capacity)


async def _answer(engine: Engine, workflow_id: int, outcome: str, data: Any, token: str | None) -> None:
    encoded = _encoded(engine, data, "the answer")
    await submit_once(engine, workflow_id, f"an answer ({outcome})", encoded, signals.answer, outcome, encoded, token)


async def approve_workflow(engine: Engine, workflow_id: int, data: Any = None, *, token: str | None = None) -> None:
    """Approve at the gate that is open now, or raise `NotWaiting`. `token` pins one visit to the gate."""
    await _answer(engine, workflow_id, "approved", data, token)


async def reject_workflow(engine: Engine, workflow_id: int, data: Any = None, *, token: str | None = None) -> None:
    """Reject at the gate that is open now, or raise `NotWaiting`. Rejecting an approval fails the run."""
    await _answer(engine, workflow_id, "rejected", data, token)


async def submit_workflow_input(
    engine: Engine, workflow_id: int, data: Any = None, *, token: str | None = None
) -> None:
    """Answer the input gate that is open now, or raise `NotWaiting`."""
    await _answer(engine, workflow_id, "submitted", data, token)


async def cancel_workflow(engine: Engine, workflow_id: int, *, cascade: bool = False) -> None:
    """Cancel the run, and with `cascade` all its descendants. On disk on return.

    Its handlers are cancelled, then its compensations and `on_cancel` run; `result` waits for those.
    """
    await submit_once(engine, workflow_id, "a cancel", to_json(cascade), control.cancel, cascade)


async def pause_workflow(engine: Engine, workflow_id: int) -> None:
    """Let the running step finish and start no other. Signals are kept, and a deadline still counts."""
    await submit_once(engine, workflow_id, "a pause", b"null", control.pause)


async def resume_workflow(engine: Engine, workflow_id: int) -> None:
    """Let a paused run go on."""
    await submit_once(engine, workflow_id, "a resume", b"null", control.resume)


async def retry_workflow(engine: Engine, /, workflow_id: int, **limits: Unpack[LimitOptions]) -> None:
    """Continue a failed run from the failed step, with fresh attempts and these limits, redoing nothing.

    The failed runs that it started and waits for are retried too. Handlers run with their present options.
    """
    checked = checked_limits(limits)
    await submit_once(engine, workflow_id, "a retry", to_json(checked), control.retry, checked)


async def set_limits(engine: Engine, /, workflow_id: int, **limits: Unpack[LimitOptions]) -> None:
    """Change a run's budgets from its next check on. `None` lifts a limit."""
    checked = checked_limits(limits)
    await submit_once(engine, workflow_id, "a change of limits", to_json(checked), control.set_limits, checked)
