"""`Queuety`: the runtime's options and lifecycle. Its other methods are functions in `client`."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Self

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from queuety_async.client import dispatching, finding, jobs, machines
from queuety_async.client.admin import activity, maintenance, reencrypting
from queuety_async.client.admin import budgets as budgeting
from queuety_async.client.admin.health import Health, look_at
from queuety_async.client.admin.queues import Queues
from queuety_async.client.admin.schedules import Schedules
from queuety_async.client.admin.webhooks import Webhooks
from queuety_async.client.binding import STARTED, also_on_class, delegate, factory, usable
from queuety_async.client.blocking.portal import Portal
from queuety_async.client.functions import checking, run
from queuety_async.client.history import calls, digest, exports, output, recent, restarts, timeline
from queuety_async.client.runs import artifacts, bulk, costs, deleting, inspecting, outline, steering, workers
from queuety_async.client.streams import reader
from queuety_async.definition.arguments import COUNT, NAME, PERIOD, SECONDS, Duration, check
from queuety_async.definition.builder import WorkflowBuilder
from queuety_async.definition.handlers import Middleware
from queuety_async.definition.machine import MachineBuilder
from queuety_async.definition.registering import checked_middleware
from queuety_async.errors import AlreadyStarted
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.child import refuse_while_importing
from queuety_async.runtime.settings import Settings
from queuety_async.store.interface import Store
from queuety_async.store.urls import create_store, identity
from queuety_async.values import Capacity
from queuety_async.values.keyring import Keyring


def _checked_worker(worker: bool) -> bool:
    if not isinstance(worker, bool):
        raise TypeError(f"worker is True or False, not {worker!r}.")
    return worker


def _checked_queues(queues: Iterable[str] | None) -> frozenset[str] | None:
    if isinstance(queues, str):
        raise TypeError(f"queues is a list of names, as in queues=[{queues!r}].")
    return None if queues is None else frozenset(check(NAME, queue, "queue") for queue in queues)


class Queuety:
    """A durable workflow runtime inside this asyncio program. The constructor does no I/O.

    - `database`: a path, `":memory:"`, `sqlite:///path` or `postgresql://...`.
    - `worker`: `False` makes a client, which runs no handler.
    - `concurrency`: how many handlers run at once here. `queues`: which queues they come from (default: all).
    - `deps`: handed to handlers as `ctx.deps`.
    - `lease`: on PostgreSQL, how long a silent worker keeps its claims.
    - `shutdown_grace`: how long `stop` lets running handlers finish.
    - `retention`: delete runs this long after they end (default: never). A mapping such as
      `{"completed": ..., "failed": ...}` sets it for each outcome, and keeps the runs of any other.
    - `capacity`: size limits. `create`: whether a database without our tables gets them.
    - `encryption_keys`: the first encrypts what is stored, and any decrypts (default: `$QUEUETY_ENCRYPTION_KEYS`).
    - `middleware`: wraps every attempt here, outside the handler's own.
    - `processes`: how many functions with `process=True` run at once (default: the number of cores).
      `process_memory`: on Linux, the bytes that each may allocate.
    """

    workflow = factory(WorkflowBuilder)
    """`Queuety.workflow(name)` begins a definition. It needs no runtime."""
    machine = factory(MachineBuilder)
    """`Queuety.machine(name)` begins the definition of a state machine. It needs no runtime."""

    _portal: Portal | None = None
    """Set if this is the client inside a `SyncQueuety`."""
    _for_tests = False

    def __init__(
        self,
        database: str | os.PathLike[str] = "queuety.db",
        *,
        worker: bool = True,
        concurrency: int = 100,
        queues: Iterable[str] | None = None,
        deps: Any = None,
        lease: Duration = 15,
        shutdown_grace: Duration = 10,
        retention: maintenance.Ages | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        capacity: Capacity | None = None,
        create: bool = True,
        encryption_keys: Sequence[str | bytes] | None = None,
        middleware: Sequence[Middleware] = (),
        processes: int | None = None,
        process_memory: int | None = None,
    ) -> None:
        if not isinstance(capacity, Capacity | None):
            raise TypeError("capacity is a Capacity, as in capacity=Capacity(value_bytes=...).")
        self._started: Engine | None = None
        self._database = database
        self._keys = Keyring.chosen(encryption_keys)
        self._settings = Settings(
            worker=_checked_worker(worker),
            concurrency=check(COUNT, concurrency, "concurrency"),
            queues=_checked_queues(queues),
            deps=deps,
            lease=check(PERIOD, lease, "lease"),
            shutdown_grace=check(SECONDS, shutdown_grace, "shutdown_grace"),
            retention=None if retention is None else maintenance.checked_ages(retention, "retention"),
            capacity=capacity or Capacity(),
            create=create,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
            middleware=checked_middleware(middleware),
            processes=None if processes is None else check(COUNT, processes, "processes"),
            process_memory=None if process_memory is None else check(COUNT, process_memory, "process_memory"),
        )
        self._settings.identity = identity(database)  # A bad URL or a missing extra is known now.

    def configure(
        self,
        *,
        database: str | os.PathLike[str] | None = None,
        worker: bool | None = None,
        concurrency: int | None = None,
        queues: Iterable[str] | None = None,
    ) -> None:
        """Change options of a runtime that is not started, as `queuety work` does. `None` leaves one as it is."""
        if self._started and not self._started.closed:
            raise AlreadyStarted("This Queuety is already started. Configure it first.")
        settings = self._settings
        if database is not None:
            settings.identity, self._database = identity(database), database
        if worker is not None:
            settings.worker = _checked_worker(worker)
        if concurrency is not None:
            settings.concurrency = check(COUNT, concurrency, "concurrency")
        if queues is not None:
            settings.queues = _checked_queues(queues)

    @property
    def _engine(self) -> Engine:
        return usable(self._started)

    def _make_store(self) -> Store:
        return create_store(self._database, self._settings.lease)

    async def start(self) -> None:
        """Open and migrate the database, and resume unfinished runs. A stopped runtime can be started again."""
        if self._started and not self._started.closed:
            raise AlreadyStarted("This Queuety is already started.")
        refuse_while_importing()
        store = self._make_store()
        store.keys = copy.copy(self._keys)
        self._settings.follow(store.now)
        engine = self._started = Engine(self._settings, store, self)
        try:
            await engine.started()
        except BaseException:
            self._started = None
            raise
        if not self._portal:
            STARTED[self] = engine

    async def stop(self) -> None:
        """Start nothing new, give handlers `shutdown_grace`, and hand back the rest without using an attempt.

        It returns within `shutdown_grace` and 8 seconds, whatever the handlers or the database do.
        """
        if self._started and not self._started.closed:
            try:
                await self._engine.stop()
            finally:
                STARTED.pop(self, None)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=q.lifespan)` or Starlette."""
        async with self:
            yield

    async def cleanup_ctx(self, app: object = None) -> AsyncIterator[None]:
        """For aiohttp: `app.cleanup_ctx.append(q.cleanup_ctx)`."""
        async with self:
            yield

    @also_on_class
    async def health(self, *, timeout: Duration = 2) -> Health:
        """Say whether the database answers, the event loop is live and work is being claimed, within `timeout`.

        It writes nothing, and reports a fault instead of raising it, also that the runtime is not started.
        """
        return await look_at(self._started, timeout, worker=self._settings.worker)

    dispatch = delegate(dispatching.dispatch)
    dispatch_many = delegate(dispatching.dispatch_many)
    create_batch = delegate(jobs.create_batch)
    batch_status = delegate(jobs.batch_status)
    chain = delegate(jobs.chain)
    machine_event = delegate(machines.machine_event)
    machine_status = delegate(machines.machine_status)

    result = delegate(inspecting.result)
    get_run = delegate(run.get_run)
    _returned = delegate(inspecting.returned)
    _published = delegate(inspecting.published)
    wait_for_status = delegate(inspecting.wait_for_status)
    workflow_status = delegate(inspecting.workflow_status)
    list_workflows = delegate(inspecting.list_workflows)
    count_workflows = delegate(inspecting.count_workflows)
    failure_groups = delegate(finding.failure_groups)
    find = delegate(finding.find)
    workflow_names = delegate(inspecting.workflow_names)
    workflow_outline = delegate(outline.workflow_outline)
    open_gates = delegate(outline.open_gates)
    count_gated_workflows = delegate(outline.count_gated_workflows)
    count_open_gates = delegate(outline.count_open_gates)
    tree_costs = delegate(costs.tree_costs)
    workflow_children = delegate(inspecting.workflow_children)
    workflow_artifacts = delegate(artifacts.workflow_artifacts)
    workflow_artifact = delegate(artifacts.workflow_artifact)
    stream = delegate(reader.stream)

    signal = delegate(steering.signal)
    approve_workflow = delegate(steering.approve_workflow)
    reject_workflow = delegate(steering.reject_workflow)
    submit_workflow_input = delegate(steering.submit_workflow_input)
    cancel_workflow = delegate(steering.cancel_workflow)
    pause_workflow = delegate(steering.pause_workflow)
    resume_workflow = delegate(steering.resume_workflow)
    retry_workflow = delegate(steering.retry_workflow)
    retry_workflows = delegate(bulk.retry_workflows)
    cancel_workflows = delegate(bulk.cancel_workflows)
    set_limits = delegate(steering.set_limits)

    workflow_timeline = delegate(timeline.workflow_timeline)
    workflow_state_at = delegate(timeline.workflow_state_at)
    recent_events = delegate(recent.recent_events)
    workflow_digest = delegate(digest.workflow_digest)
    workflow_output = delegate(output.workflow_output)
    workflow_calls = delegate(calls.workflow_calls)
    state_excerpt = delegate(recent.state_excerpt)
    rewind_workflow = delegate(restarts.rewind_workflow)
    fork_workflow = delegate(restarts.fork_workflow)
    export_workflow = delegate(exports.export_workflow)
    replay_workflow = delegate(exports.replay_workflow)

    check_workflows = delegate(checking.check_workflows)
    workers = delegate(workers.workers)
    handler_activity = delegate(activity.handler_activity)
    usage = delegate(budgeting.usage)
    purge = delegate(maintenance.purge)
    delete_workflow = delegate(deleting.delete_workflow)
    delete_workflows = delegate(deleting.delete_workflows)
    scrub = delegate(maintenance.scrub)
    backup = delegate(maintenance.backup)
    reencrypt = delegate(reencrypting.reencrypt)

    @property
    def budgets(self) -> budgeting.Budgets:
        """Named budgets, such as one for each tenant, that runs draw on with `dispatch(budgets=[...])`."""
        return budgeting.Budgets(self)

    @property
    def queues(self) -> Queues:
        """Pause queues, give them cost budgets, and see how much work they hold."""
        return Queues(self)

    @property
    def schedules(self) -> Schedules:
        """Start runs by a cron expression or at an interval."""
        return Schedules(self)

    @property
    def webhooks(self) -> Webhooks:
        """Signed HTTP messages on run events: `add`, `remove` and `list`."""
        return Webhooks(self)
