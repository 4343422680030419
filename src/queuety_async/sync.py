"""`SyncQueuety`. Each of its lines gives one method of the async client its blocking type."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from queuety_async.app import Queuety
from queuety_async.client.admin.budgets import Budgets
from queuety_async.client.admin.health import Health, not_running
from queuety_async.client.admin.queues import Queues
from queuety_async.client.admin.schedules import Schedules
from queuety_async.client.admin.webhooks import Webhooks
from queuety_async.client.binding import factory
from queuety_async.client.blocking.methods import Blocking, BlockingArea, also_blocks, blocks
from queuety_async.client.blocking.portal import portal_for
from queuety_async.client.blocking.stream import SyncStream
from queuety_async.client.functions.sync_run import SyncRun, blocking_conflicts
from queuety_async.definition.arguments import Duration, run_id
from queuety_async.definition.builder import WorkflowBuilder
from queuety_async.definition.machine import MachineBuilder
from queuety_async.definition.tags import Key
from queuety_async.errors import IncompatibleDatabase, StoreUnavailable
from queuety_async.values import Capacity


class SyncBudgets(BlockingArea):
    set = also_blocks(Budgets.set)
    remove = also_blocks(Budgets.remove)
    add = also_blocks(Budgets.add)
    get = also_blocks(Budgets.get)
    list = also_blocks(Budgets.list)


class SyncQueues(BlockingArea):
    pause = also_blocks(Queues.pause)
    resume = also_blocks(Queues.resume)
    set_budget = also_blocks(Queues.set_budget)
    set_group_budget = also_blocks(Queues.set_group_budget)
    stats = also_blocks(Queues.stats)


class SyncSchedules(BlockingArea):
    add = also_blocks(Schedules.add)
    remove = also_blocks(Schedules.remove)
    pause = also_blocks(Schedules.pause)
    resume = also_blocks(Schedules.resume)
    trigger = also_blocks(Schedules.trigger)
    list = also_blocks(Schedules.list)


class SyncWebhooks(BlockingArea):
    add = also_blocks(Webhooks.add)
    rotate_secret = also_blocks(Webhooks.rotate_secret)
    enable = also_blocks(Webhooks.enable)
    remove = also_blocks(Webhooks.remove)
    list = also_blocks(Webhooks.list)


class SyncQueuety(Blocking):
    """A client with the calls of `Queuety`, blocking. It runs no handler, and the constructor does no I/O.

    It connects at its first call and needs no start or stop. Threads may share it, and a forked child may use it.
    The options are those of `Queuety`. Given a `Queuety` in place of a database, it makes its calls on that runtime,
    which must be started on the event loop of another thread.
    """

    workflow = factory(WorkflowBuilder)
    machine = factory(MachineBuilder)

    def __init__(
        self,
        database: str | os.PathLike[str] | Queuety = "queuety.db",
        *,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        capacity: Capacity | None = None,
        create: bool = True,
        encryption_keys: Sequence[str | bytes] | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "tracer_provider": tracer_provider,
            "meter_provider": meter_provider,
            "capacity": capacity,
            "create": create,
        }
        if isinstance(database, Queuety):
            if [*options.values()] != [None, None, None, True] or encryption_keys is not None:
                raise TypeError("A SyncQueuety that is given a Queuety has the options of that one.")
            self._runtime = database
        else:
            runtime = Queuety(database, worker=False, encryption_keys=encryption_keys, **options)
            if (where := runtime._settings.identity) and os.path.isabs(where):
                runtime.configure(database=Path(where))  # It may open again in another directory.
            self._runtime = portal_for(runtime, (where or object(), *options.values(), *runtime._keys.ids)).runtime

    @property
    def _settings(self) -> Any:
        return self._runtime._settings

    def _counterpart(self, runtime: Any) -> Any:
        return runtime

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with blocking_conflicts(self._runtime):
            return super()._call(name, *args, **kwargs)

    def close(self) -> None:
        """Give up its connections and its thread, as the program's exit does. A later call opens them again."""
        if portal := self._runtime._portal:
            portal.close(forget=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def find(self, key: Key) -> SyncRun[Any] | None:
        """The run with this idempotency key, or else the unfinished one with this `unique` name, or `None`."""
        found = self._call("find", key)
        return None if found is None else self.get_run(found)

    def health(self, *, timeout: Duration = 2) -> Health:
        """Say whether the database answers. One that cannot even be opened is reported too, not raised."""
        try:
            found: Health = self._call("health", timeout=timeout)
        except (StoreUnavailable, IncompatibleDatabase) as error:
            return not_running(error, worker=False)
        return found

    def get_run(self, workflow_id: int) -> SyncRun[Any]:
        """The `SyncRun` of an id. It reads nothing, so a wrong id shows at the first call."""
        return SyncRun(run_id(workflow_id), self._runtime)

    def stream(
        self, workflow_id: int, after: str | None = None, *, descendants: bool = False, events: bool = False
    ) -> SyncStream:
        """Iterate over what the run's handlers emit, as `Queuety.stream` does."""
        return self.get_run(workflow_id).stream(after, descendants=descendants, events=events)

    dispatch = blocks(Queuety.dispatch)
    dispatch_many = blocks(Queuety.dispatch_many)
    create_batch = blocks(Queuety.create_batch)
    batch_status = blocks(Queuety.batch_status)
    chain = blocks(Queuety.chain)
    machine_event = blocks(Queuety.machine_event)
    machine_status = blocks(Queuety.machine_status)

    result = blocks(Queuety.result)
    wait_for_status = blocks(Queuety.wait_for_status)
    workflow_status = blocks(Queuety.workflow_status)
    list_workflows = blocks(Queuety.list_workflows)
    count_workflows = blocks(Queuety.count_workflows)
    failure_groups = blocks(Queuety.failure_groups)
    workflow_names = blocks(Queuety.workflow_names)
    workflow_outline = blocks(Queuety.workflow_outline)
    open_gates = blocks(Queuety.open_gates)
    count_gated_workflows = blocks(Queuety.count_gated_workflows)
    count_open_gates = blocks(Queuety.count_open_gates)
    tree_costs = blocks(Queuety.tree_costs)
    workflow_children = blocks(Queuety.workflow_children)
    workflow_artifacts = blocks(Queuety.workflow_artifacts)
    workflow_artifact = blocks(Queuety.workflow_artifact)

    signal = blocks(Queuety.signal)
    approve_workflow = blocks(Queuety.approve_workflow)
    reject_workflow = blocks(Queuety.reject_workflow)
    submit_workflow_input = blocks(Queuety.submit_workflow_input)
    cancel_workflow = blocks(Queuety.cancel_workflow)
    pause_workflow = blocks(Queuety.pause_workflow)
    resume_workflow = blocks(Queuety.resume_workflow)
    retry_workflow = blocks(Queuety.retry_workflow)
    retry_workflows = blocks(Queuety.retry_workflows)
    cancel_workflows = blocks(Queuety.cancel_workflows)
    set_limits = blocks(Queuety.set_limits)

    workflow_timeline = blocks(Queuety.workflow_timeline)
    workflow_state_at = blocks(Queuety.workflow_state_at)
    recent_events = blocks(Queuety.recent_events)
    workflow_digest = blocks(Queuety.workflow_digest)
    workflow_output = blocks(Queuety.workflow_output)
    workflow_calls = blocks(Queuety.workflow_calls)
    state_excerpt = blocks(Queuety.state_excerpt)
    rewind_workflow = blocks(Queuety.rewind_workflow)
    fork_workflow = blocks(Queuety.fork_workflow)
    export_workflow = blocks(Queuety.export_workflow)
    replay_workflow = blocks(Queuety.replay_workflow)

    check_workflows = blocks(Queuety.check_workflows)
    workers = blocks(Queuety.workers)
    handler_activity = blocks(Queuety.handler_activity)
    usage = blocks(Queuety.usage)
    purge = blocks(Queuety.purge)
    delete_workflow = blocks(Queuety.delete_workflow)
    delete_workflows = blocks(Queuety.delete_workflows)
    scrub = blocks(Queuety.scrub)
    backup = blocks(Queuety.backup)
    reencrypt = blocks(Queuety.reencrypt)

    @property
    def budgets(self) -> SyncBudgets:
        return SyncBudgets(self._runtime, "budgets")

    @property
    def queues(self) -> SyncQueues:
        return SyncQueues(self._runtime, "queues")

    @property
    def schedules(self) -> SyncSchedules:
        return SyncSchedules(self._runtime, "schedules")

    @property
    def webhooks(self) -> SyncWebhooks:
        return SyncWebhooks(self._runtime, "webhooks")
