"""Signals, human gates, and control of a run. Each call gives its verdict at once, from any process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from pydantic_core import to_json

from queuety_async.client import transactions
from queuety_async.client.options import LimitOptions, checked_key, checked_limits
from queuety_async.client.runs.inspecting import load
from queuety_async.client.runs.workers import workers
from queuety_async.core.commands import control, posting, signals, timers
from queuety_async.core.model.functions import MISFITS
from queuety_async.core.model.run import Run
from queuety_async.core.steps.function.turns import step_of
from queuety_async.core.waiting.waits import Overdue
from queuety_async.definition.arguments import NAME, check, check_key, run_id
from queuety_async.definition.handlers import REGISTRY, Registered
from queuety_async.definition.tags import Key
from queuety_async.errors import InvalidPayload, InvalidTransition
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.functions.bodies import differences
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.values import Capacity, encode, encode_mapping, join

R = TypeVar("R")

_TO_JUDGE = 5.0


async def submit(engine: Engine, workflow_id: int, command: Callable[..., R], *args: Any) -> R:
    """Commit a command about one run. A timeout that is overdue there is committed first."""
    checked, writer = run_id(workflow_id), engine.writer
    try:
        return await writer.call(checked, command, checked, *args)
    except Overdue:
        await writer.call(checked, timers.tick, checked, True)
    return await writer.call(checked, timers.in_time, command, checked, *args)


async def submit_once(
    engine: Engine, workflow_id: int, what: str, details: bytes | None, command: Callable[..., R], *args: Any
) -> R:
    """Like `submit`, but a handler that starts again does not repeat an equal call."""

    async def send(command: Callable[..., R]) -> R:
        return await submit(engine, workflow_id, command, *args)

    if attempt := engine.executor.caller():
        return await attempt.part(Replay).call(f"{what} of workflow {run_id(workflow_id)}", details, command, send)
    return await send(command)


async def signal(
    engine: Engine,
    workflow_id: int,
    name: str,
    data: Any = None,
    *,
    idempotency_key: Key | None = None,
    require_waiting: bool = False,
    connection: Any = None,
) -> None:
    """Send a signal. It is on disk on return, kept until a wait matches it, and consumed once.

    Raises `WorkflowNotFound`, `WorkflowFinished`, `InvalidPayload`, `NotWaiting` (with `require_waiting`),
    or `BudgetExceeded` if the transition it completes would breach; then nothing is stored. A repeated
    `idempotency_key` does nothing.

    With a `connection` that is in a transaction, the signal commits or rolls back with that. A worker judges it after
    the commit, and logs a refusal instead.
    """
    settings = engine.settings
    name = check_key(name, "signal name", settings.capacity)
    key = checked_key(idempotency_key, settings)
    sent = encoded(data, f"signal {name!r}", settings.capacity)
    if connection is not None:
        async with transactions.session_of(engine, connection) as session:
            if session:
                target = run_id(workflow_id)
                key = key or transactions.handlers_key(engine, f"a signal {name!r} of workflow {target}", sent)
                await transactions.commit(engine, session, posting.signal, target, name, sent, key, require_waiting)
                return
    details = sent if key is None else None
    await submit_once(
        engine, workflow_id, f"a signal {name!r}", details, signals.send, name, sent, key, require_waiting
    )


def encoded(data: Any, label: str, capacity: Capacity) -> bytes:
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        return join(encode_mapping(data, label, capacity))  # Key by key, so that an error names the key.
    return encode(data, label, capacity)


async def _answer(engine: Engine, workflow_id: int, outcome: str, data: Any, token: str | None) -> None:
    sent = encoded(data, "the answer", engine.settings.capacity)
    gate = await submit_once(engine, workflow_id, f"an answer ({outcome})", sent, signals.answer, outcome, sent, token)
    if gate and outcome == "submitted" and (reason := await _refusal(engine, run_id(workflow_id), gate)):
        raise InvalidPayload(f"The input was refused, and the gate is still open. {reason}")


async def _refusal(engine: Engine, workflow_id: int, gate: str) -> str:
    """Only the body knows the type of its input. If none can judge it soon, the input stays stored for one."""

    def look(run: Run) -> str | None:
        judged = not run.body or run.body.over or run.body.stalled or run.paused or not run.body.waking
        return (run.data.get(MISFITS, gate) or "") if judged else None

    with contextlib.suppress(TimeoutError):
        return await engine.until(workflow_id, look, _TO_JUDGE if await workers(engine) else 0)
    return ""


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


async def cancel_workflow(engine: Engine, workflow_id: int, *, cascade: bool = False, force: bool = False) -> None:
    """Cancel the run, and with `cascade` all its descendants. On disk on return.

    Its handlers are cancelled, then its compensations and `on_cancel` run; `result` waits for those. A workflow
    function gets `CancelledError` and cleans up; with `force` none of its code runs, which ends one that is stalled.
    """
    await submit_once(engine, workflow_id, "a cancel", to_json(cascade), control.cancel, cascade, force)


async def pause_workflow(engine: Engine, workflow_id: int) -> None:
    """Let the running step finish and start no other. Signals are kept, and a deadline still counts."""
    await submit_once(engine, workflow_id, "a pause", b"null", control.pause)


async def resume_workflow(engine: Engine, workflow_id: int) -> None:
    """Let a paused run go on."""
    await submit_once(engine, workflow_id, "a resume", b"null", control.resume)


async def retry_workflow(
    engine: Engine,
    /,
    workflow_id: int,
    *,
    accept_changes: Sequence[Registered | str] = (),
    after_cleanup: bool = False,
    dry_run: bool = False,
    **limits: Unpack[LimitOptions],
) -> list[str] | None:
    """Continue a failed run from the failed step or call, with fresh attempts and these limits, redoing nothing.

    The failed runs that it started and waits for are retried too. Handlers run with their present options.

    A workflow function that began calls after it failed is refused, unless `after_cleanup`. For one that has failed
    or not ended, `accept_changes` names the tasks whose recorded calls stand although their arguments now differ.
    `dry_run` changes nothing, and returns the differences between the record and this process's code.
    """
    checked = checked_limits(limits)
    if isinstance(accept_changes, str | Registered):
        raise TypeError("accept_changes is a list of tasks, as in accept_changes=[write].")
    names = [
        each._definition.name if isinstance(each, Registered) else check(NAME, each, "task") for each in accept_changes
    ]
    if dry_run:
        run = await load(engine, workflow_id)
        if not run.body or step_of(run).call.handler not in REGISTRY:
            raise InvalidTransition(
                f"A dry run replays a workflow function, and this process has none for run {run.id}."
            )
        accepted, mismatch = await differences(run, engine.settings, dict.fromkeys(names, run.body.operations))
        return [*accepted, *filter(None, [mismatch])]
    await submit_once(engine, workflow_id, "a retry", to_json(checked), control.retry, checked, names, after_cleanup)
    return None


async def set_limits(engine: Engine, /, workflow_id: int, **limits: Unpack[LimitOptions]) -> None:
    """Change a run's budgets from its next check on. `None` lifts a limit."""
    checked = checked_limits(limits)
    await submit_once(engine, workflow_id, "a change of limits", to_json(checked), control.set_limits, checked)
