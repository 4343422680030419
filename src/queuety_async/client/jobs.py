"""Batches and chains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeAlias

from queuety_async.client.dispatching import prepare_runs, start_runs
from queuety_async.client.model import Model, moment
from queuety_async.client.options import Target, checked_budgets, checked_fairness_key, checked_key, prepare_run
from queuety_async.client.runs.info import error_of
from queuety_async.client.runs.inspecting import load
from queuety_async.core.commands import dispatch
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin
from queuety_async.core.steps import batch
from queuety_async.definition.arguments import NAME, build, check
from queuety_async.definition.draft import DispatchOptions, Payload
from queuety_async.definition.enums import END, Priority, WorkflowStatus
from queuety_async.definition.handlers import Function, registered
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Batch, Call, Then
from queuety_async.definition.tags import Key, checked_tags
from queuety_async.errors import ErrorInfo
from queuety_async.runtime.engine import Engine

Job: TypeAlias = Target | tuple[Target, Payload]


class BatchInfo(Model):
    """A batch at one commit."""

    batch_id: int
    name: str
    status: WorkflowStatus
    total: int
    pending: int
    completed: int
    failed: int
    cancelled: int
    progress: float
    """The share of its jobs that have ended, from 0 to 1."""
    job_ids: list[int]
    failed_job_ids: list[int]
    error: ErrorInfo | None
    created_at: datetime
    ended_at: datetime | None
    """Set once its callbacks have run too."""


def _callback(function: Function) -> Call:
    handler = registered(function)
    handler.check_current()
    return handler.call


def _batch_definition(name: str, allow_failures: bool, **callbacks: Function | None) -> Definition:
    calls = {role: _callback(function) for role, function in callbacks.items() if function is not None}
    waiting = Batch(
        kind="batch",
        name=batch.JOBS,
        allow_failures=allow_failures,
        next=next((role for role in calls if role != "catch"), END),
        on_failures="catch" if "catch" in calls else None,
    )
    return build(
        Definition,
        "batch",
        name=name,
        form="batch",
        steps=[waiting, *(Then(kind="then", name=role, call=call) for role, call in calls.items())],
        on_failure=[call for role, call in calls.items() if role != "then"],
        on_cancel=[call for role, call in calls.items() if role == "finally_"],
    )


async def _prepare_jobs(engine: Engine, jobs: Iterable[Job], options: DispatchOptions) -> list[NewRun]:
    settings = engine.settings
    if isinstance(jobs, str | Mapping) or not isinstance(jobs, Iterable):
        raise TypeError("jobs is a list in which each job is a handler or (handler, payload).")

    def new_job(job: Job) -> NewRun:
        if isinstance(job, tuple | list) and len(job) != 2:
            raise TypeError(f"A job is a handler or (handler, payload), not {len(job)} values.")
        target, payload = job if isinstance(job, tuple | list) else (job, None)
        new = prepare_run(settings, target, payload, options)
        if new.origin.key is not None:
            raise ValueError("A job in a batch or chain has no idempotency key of its own. Give one to the call.")
        if new.debounce:
            raise ValueError("A batch or chain needs a run for each job, so it cannot debounce one. Use dispatch_many.")
        return new

    return await prepare_runs(engine, jobs, new_job)


async def create_batch(
    engine: Engine,
    jobs: Iterable[Job],
    *,
    name: str | None = None,
    then: Function | None = None,
    catch: Function | None = None,
    finally_: Function | None = None,
    allow_failures: bool = False,
    idempotency_key: Key | None = None,
    queue: str | None = None,
    priority: Priority | str | None = None,
    budgets: Sequence[str] | None = None,
    tags: Mapping[str, Key] | None = None,
    fairness_key: Key | None = None,
) -> int:
    """Start jobs side by side and return the id of the batch, itself a run. All are on disk on return.

    A job that fails or is cancelled cancels the rest, runs `catch` and fails the batch. With `allow_failures`
    the rest go on, and `catch` runs before `then` once all have ended. `finally_` always runs last. The
    callbacks are handlers whose state is the batch's counts of jobs; like any handler, a crash may repeat one.
    """
    name = "batch" if name is None else name
    definition = _batch_definition(name, allow_failures, catch=catch, then=then, finally_=finally_)
    key = checked_key(idempotency_key, engine.settings)
    options = DispatchOptions(queue=queue, priority=priority, budgets=budgets, tags=tags, fairness_key=fairness_key)
    new_runs = await _prepare_jobs(engine, jobs, options)
    queue = None if queue is None else check(NAME, queue, "queue")
    head = NewRun(
        definition,
        {},
        Origin(
            Priority(priority or Priority.NORMAL),
            key,
            queue=queue,
            budgets=checked_budgets(budgets),
            tags=checked_tags(tags) or None,
            fairness_key=checked_fairness_key(fairness_key),
        ),
    )
    return (await start_runs(engine, [head, *new_runs], command=dispatch.create_batch))[0]


async def batch_status(engine: Engine, batch_id: int) -> BatchInfo:
    """How far a batch has come. Raises `WorkflowNotFound`."""
    run = await load(engine, batch_id)
    if run.definition.form != "batch":
        raise ValueError(f"Workflow {batch_id} is not a batch. Use workflow_status.")
    counts = batch.progress(run)
    ended = counts["completed"] + counts["failed"] + counts["cancelled"]
    return BatchInfo(
        **counts,
        name=run.definition.name,
        status=WorkflowStatus(run.status),
        pending=counts["total"] - ended,
        progress=ended / counts["total"] if counts["total"] else 1.0,
        error=error_of(run),
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        ended_at=moment(run.ended_at),
    )


async def chain(
    engine: Engine,
    jobs: Iterable[Job],
    *,
    idempotency_key: Key | None = None,
    queue: str | None = None,
    priority: Priority | str | None = None,
    budgets: Sequence[str] | None = None,
    tags: Mapping[str, Key] | None = None,
    fairness_key: Key | None = None,
) -> int:
    """Run jobs one after another and return the id of the last. All are on disk on return.

    Once one fails or is cancelled, those after it fail with `DependencyFailed` and never start.
    """
    key = checked_key(idempotency_key, engine.settings)
    options = DispatchOptions(queue=queue, priority=priority, budgets=budgets, tags=tags, fairness_key=fairness_key)
    new_runs = await _prepare_jobs(engine, jobs, options)
    if not new_runs:
        raise ValueError("A chain needs at least one job.")
    new_runs[-1].origin.key = key
    return (await start_runs(engine, new_runs, command=dispatch.create_chain))[0]
