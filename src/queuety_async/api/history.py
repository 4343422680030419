"""A run's past, and starting again from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from queuety_async.api import exports, past, timeline
from queuety_async.api.base import also_on_class
from queuety_async.api.dispatching import Dispatching
from queuety_async.api.inspecting import Inspecting
from queuety_async.api.steering import Steering
from queuety_async.api.timeline import TimelineEvent
from queuety_async.core import flow, restarts
from queuety_async.core.data import STATE
from queuety_async.core.dispatch import Order
from queuety_async.core.events import fields
from queuety_async.core.run import Run
from queuety_async.definition.arguments import COUNT, UNITS, check
from queuety_async.definition.draft import Payload
from queuety_async.definition.handlers import REGISTRY
from queuety_async.definition.models import Limits
from queuety_async.errors import InvalidTransition
from queuety_async.values import decode_mapping, encode_mapping, fingerprint, join, public


def _refuse_batch(run: Run, action: str) -> None:
    if run.definition.form == "batch":
        raise InvalidTransition(f"Workflow {run.id} is a batch, which cannot be {action}. Its jobs can.")


class History(Dispatching, Inspecting, Steering):
    @also_on_class
    async def workflow_timeline(
        self, workflow_id: int, *, after: str | None = None, limit: int | None = None
    ) -> list[TimelineEvent]:
        """Every attempt, transition, wait, signal and charge of the run, oldest first, without private keys.

        To read in pages or to follow a live run, pass the last event's `cursor` as `after`.
        """
        position = timeline.position_of(after)
        most = None if limit is None else check(COUNT, limit, "limit")
        return await timeline.read(self._engine.reader, await self._load(workflow_id, data=False), position, most)

    @also_on_class
    async def workflow_state_at(self, workflow_id: int, transition: int) -> dict[str, Any]:
        """The public state just after a transition. Transition 0 is the dispatch."""
        check(UNITS, transition, "transition")
        run = await self._load(workflow_id, data=False)
        if transition > run.transitions:
            raise ValueError(f"Workflow {run.id} has made {run.transitions} transitions, so there is no {transition}.")

        def is_wanted(_: past.Position, event: past.Event) -> bool:
            return not transition or (event[0] == "step" and fields(event)["transition"] == transition)

        data = await past.data_after(self._engine.reader, run, is_wanted)
        if data is None:
            raise ValueError(f"Workflow {run.id} was replayed after transition {transition}; 0 is its first state.")
        return decode_mapping(public(data.spaces[STATE]))

    @also_on_class
    async def rewind_workflow(self, workflow_id: int, to_step: str | int) -> None:
        """Run a step again, by name or index, with the state the run had when it last entered it. On disk on return.

        Whatever the run is doing is cancelled; a paused run stays paused. Nothing is refunded or compensated,
        and consumed signals stay consumed. A cancelled or compensated run raises `WorkflowFinished`.
        """
        run = await self._load(workflow_id, data=False)
        _refuse_batch(run, "rewound")
        step = past.step_index(run, to_step)
        data = await past.data_on_entering(self._engine.reader, run, step)
        await self._steer(run.id, f"a rewind to step {step}", b"null", restarts.rewind, step, data)

    @also_on_class
    async def fork_workflow(self, workflow_id: int, *, at_step: str | int | None = None, state: Payload = None) -> int:
        """Start a copy of the run and return its id. It is on disk on return, and the original is left alone.

        The copy begins at `at_step` with the state the run had when it last entered that step (default: its
        present step and state), and `state` merged over that. It has the same limits with nothing yet used,
        stays under the tree caps of the run's ancestors, and has no idempotency key.
        """
        overrides = encode_mapping(state, "the state", self._engine.settings.capacity)
        run = await self._load(workflow_id)
        _refuse_batch(run, "forked")
        step, data = run.step, run.data
        if at_step is not None:
            step = past.step_index(run, at_step)
            data = await past.data_on_entering(self._engine.reader, run, step)
        order = Order(
            run.definition,
            data.spaces[STATE] | overrides,
            dataclasses.replace(run.origin, key=None, unique=None),
            {name: run.limits.get(name) for name in Limits.model_fields},
            [int(target) for target in run.data.space(flow.AFTER)],
        )
        outset = restarts.Outset(step, restarts.carried(data), acted=at_step is None and restarts.acted(data))
        what = f"a fork of workflow {run.id} at {at_step!r} with {fingerprint(join(overrides))}"
        return (await self._place([order], None, partial(restarts.begin_at, outset), what))[0]

    @also_on_class
    async def export_workflow(self, workflow_id: int) -> dict[str, Any]:
        """The run at one commit as plain JSON data: its definition, version, hash, key, public state and timeline."""
        run = await self._load(workflow_id)
        return exports.export(run, await timeline.read(self._engine.reader, run, timeline.position_of(None), None))

    @also_on_class
    async def replay_workflow(self, data: Mapping[str, Any] | str | bytes) -> int:
        """Recreate an exported run, paused at its step, and return its id. It is on disk on return.

        `data` is an export or its file's content, and is not trusted: `InvalidPayload` gives the cause if it is
        damaged, or if it names a handler that none of the live workers has. The new run has the export's state
        and used budget, a timeline of its own, and no idempotency key.
        """
        export = exports.parse(data)
        if workers := await self.workers():
            export.require_handlers({*REGISTRY, *(name for worker in workers for name in worker.handlers)})
        order, outset = export.plan(self._engine.settings.capacity)
        return (await self._place([order], command=partial(restarts.begin_at, outset)))[0]
