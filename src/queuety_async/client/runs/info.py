"""A run's status, as callers see it."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from queuety_async.client.model import Model, moment
from queuety_async.core import damage
from queuety_async.core.damage import DamagedRun
from queuety_async.core.lifecycle import cleanup
from queuety_async.core.model.functions import AWAITING
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import CLEANUP_FAILURES, OUTPUTS, PROGRESS, REQUESTS
from queuety_async.core.model.waits import BodyRuns, RunsWait, SignalWait, Wait
from queuety_async.core.spending import budgets
from queuety_async.core.steps import for_each, wait_signals
from queuety_async.core.waiting import dependencies
from queuety_async.definition.enums import Priority, WaitMode, WorkflowStatus
from queuety_async.errors import DamagedData, ErrorInfo
from queuety_async.values import decode, decode_mapping, public


class WorkflowInfo(Model):
    """A run at one commit."""

    workflow_id: int
    name: str
    status: WorkflowStatus
    state: dict[str, Any]
    """The public state."""
    current_step: int
    """An index; `total_steps` once completed."""
    current_step_name: str | None
    total_steps: int
    definition_version: str | None
    definition_hash: str
    idempotency_key: str | None
    budget: dict[str, int]
    """The limits that are set, and `transitions`, `cost_units`, `started_workflows`, `public_state_bytes`."""
    wait_type: Literal["signal", "workflow", "timer"] | None = None
    wait_mode: WaitMode | None = None
    waiting_for: list[str] = Field(default_factory=list)
    wait_details: dict[str, Any] | None = None
    """`matched`, `remaining`, `failed`, `since` and `until`; at a gate also `gate`, `request` and `gates`."""
    wait_token: str | None = None
    """Pins an answer to this visit of a gate."""
    error: ErrorInfo | None = None
    parent_workflow_id: int | None = None
    queue: str
    priority: Priority
    fairness_key: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    progress: dict[str, Any] | None = None
    """What a handler last passed to `ctx.progress`, or the counts of a fan-out under way."""
    cleanup_pending: int = 0
    """Compensations and hooks that have yet to run."""
    cleanup_failures: list[ErrorInfo] = Field(default_factory=list)
    created_at: datetime
    updated_at: datetime
    ended_at: datetime | None = None
    deadline_at: datetime | None = None
    stalled_reason: str | None = None
    """Why a run that has work to do is not getting it done, or what is damaged in a run that cannot be read."""


def error_of(run: Run) -> ErrorInfo | None:
    return ErrorInfo(**run.error.described()) if run.error else None


def _gate(run: Run, wait: Wait) -> dict[str, Any]:
    return {
        "gate": wait.gate,
        "token": wait.token,
        "request": decode(run.data.get(REQUESTS, wait.token) or b"null"),
    }


def _wait_fields(run: Run) -> dict[str, Any]:
    gates = [wait for wait in run.waits if wait.gate]
    wait = (gates or run.waits)[0]
    names = [*wait.names]
    matched: list[str] = []
    failed: list[str] = []
    if isinstance(wait, BodyRuns):
        names = [*run.data.raw(AWAITING)]
    elif isinstance(wait, RunsWait):
        names = [str(target) for target in dependencies.targets(run)]
        for target, ending in dependencies.outcomes(run).items():
            (matched if ending.how == "completed" else failed).append(str(target))
    elif isinstance(wait, SignalWait):
        matched = [*wait_signals.kept(run)]
    over = {*matched, *failed}
    times = {
        name: at.isoformat() if (at := moment(time)) else None
        for name, time in (("since", wait.since), ("until", wait.until))
    }
    details: dict[str, Any] = {
        "matched": matched,
        "remaining": [name for name in names if name not in over],
        "failed": failed,
        **times,
    }
    counted = wait if isinstance(wait, RunsWait | SignalWait) else None
    if counted and counted.mode == "quorum":
        details["quorum"] = counted.needed
    if gates:
        details |= _gate(run, wait) | {"gates": [_gate(run, each) for each in gates]}
    return {
        "wait_type": wait.type,
        "wait_mode": counted and counted.mode,
        "waiting_for": names,
        "wait_details": details,
        "wait_token": wait.token,
    }


def _progress(run: Run) -> Any:
    if run.fan:
        failed = len(run.data.raw(for_each.ERRORS))
        return {"done": len(run.data.raw(OUTPUTS)) + failed, "total": run.fan.total, "failed": failed}
    return decode(run.data.get(PROGRESS, "") or b"null")


def describe(run: Run) -> WorkflowInfo:
    if isinstance(run, DamagedRun):
        return _describe_damaged(run, run.reason, run.row.definition)
    try:
        with damage.reading(run.id, "data"):  # Values are decoded only now.
            return _describe(run)
    except DamagedData as error:
        return _describe_damaged(run, str(error), run.definition.hash)


def _describe_damaged(run: Run, reason: str, definition_hash: str) -> WorkflowInfo:
    blank = Run(id=run.id, definition=run.definition, origin=run.origin, parent=run.parent, created_at=run.created_at)
    blank.updated_at, blank.ended_at = run.updated_at, run.ended_at
    known = {"status": WorkflowStatus(run.status), "definition_hash": definition_hash}
    return _describe(blank).model_copy(update=known | {"current_step_name": None, "stalled_reason": reason})


def _with_budgets(run: Run, fields: dict[str, Any]) -> dict[str, Any]:
    names = [name for task in run.ready if (name := task.awaited_budget)] if run.origin.budgets else ()
    return fields | {"waiting_for": [*fields.get("waiting_for", ()), *dict.fromkeys(names)]} if names else fields


def _describe(run: Run) -> WorkflowInfo:
    definition = run.definition
    return WorkflowInfo(
        workflow_id=run.id,
        name=definition.name,
        status=WorkflowStatus(run.status),
        state=decode_mapping(public(run.state)),
        current_step=run.step,
        current_step_name=definition.step_name(run.step),
        total_steps=len(definition.steps),
        definition_version=definition.version,
        definition_hash=definition.hash,
        idempotency_key=run.origin.key,
        budget=budgets.report(run),
        error=error_of(run),
        parent_workflow_id=run.parent,
        queue=run.queue,
        priority=run.origin.priority,
        tags=run.tags,
        fairness_key=run.origin.fairness_key,
        stalled_reason=run.body.stalled if run.body else None,
        progress=_progress(run),
        cleanup_pending=cleanup.pending(run),
        cleanup_failures=[*map(ErrorInfo.model_validate, run.data.all(CLEANUP_FAILURES).values())],
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        updated_at=datetime.fromtimestamp(run.updated_at, UTC),
        ended_at=moment(run.ended_at),
        deadline_at=moment(run.deadline),
        **_with_budgets(run, _wait_fields(run) if run.waits else {}),
    )
