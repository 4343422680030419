"""The file that `export_workflow` writes, and what `replay_workflow` checks before it believes one."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Final, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from queuety_async.client.dispatching import start_runs
from queuety_async.client.history import timeline
from queuety_async.client.history.timeline import TimelineEvent
from queuety_async.client.runs.info import describe
from queuety_async.client.runs.inspecting import load
from queuety_async.client.runs.workers import workers
from queuety_async.core.commands.restarts import StartingPoint, begin_at
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin, Run
from queuety_async.core.model.spaces import GROUPS, LAPS, PRUNING, Space
from queuety_async.core.spending.limits import WEBHOOK_HANDLER
from queuety_async.core.steps import machine, wait_runs
from queuety_async.definition.arguments import Count, Name
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import REGISTRY
from queuety_async.definition.models import Definition, Limits
from queuety_async.definition.steps import Call, MachineState, Then
from queuety_async.definition.tags import checked_tags
from queuety_async.errors import InvalidPayload
from queuety_async.runtime.engine import Engine
from queuety_async.values import Capacity, decode_mapping, encode_mapping, explain, public, split, storable

FORMAT: Final = "queuety-async/workflow"
FORMAT_VERSION: Final = 1

_SPACES: dict[str, Space[Any]] = {"pruning": PRUNING, "laps": LAPS, "groups": GROUPS}
_REPORTED = {
    *("workflow_id", "name", "status", "definition_version", "definition_hash", "idempotency_key"),
    *("current_step", "current_step_name", "budget", "error", "priority", "parent_workflow_id"),
    *("created_at", "ended_at", "tags"),
}

_Counter = Annotated[int, Field(strict=True, ge=0, le=2**53)]


def _export(run: Run, events: Sequence[TimelineEvent]) -> dict[str, Any]:
    info = describe(run)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **info.model_dump(mode="json", include=_REPORTED),
        "queue": run.origin.queue,
        "max_attempts": run.origin.max_attempts,
        "definition": json.loads(run.definition.canonical),
        "state": info.state,
        **{field: decode_mapping(run.data.raw(space)) for field, space in _SPACES.items()},
        "acted": machine.is_at_rest(run.data),
        "timeline": [event.model_dump(mode="json") for event in events],
    }


def _check_shape(definition: Definition) -> None:
    """Refuse what no builder makes, because the engine relies on these shapes."""
    steps, form = definition.steps, definition.form
    if form == "batch" or any(step.kind == "batch" for step in steps):
        raise ValueError("a batch cannot be replayed; replay its jobs")
    if form == "function" or any(step.kind == "function" for step in steps):
        raise ValueError("an export does not hold a workflow function's record; fork the run instead")
    if form in ("job", "named_job") and not (len(steps) == 1 and isinstance(steps[0], Then)):
        raise ValueError(f"job {definition.name!r} must have exactly one step, of kind 'then'")
    if any(isinstance(step, MachineState) != (form == "machine") for step in steps):
        raise ValueError(f"{definition.name!r} mixes the states of a machine with the steps of a workflow")


class _Budget(Limits):
    model_config = ConfigDict(extra="ignore")

    transitions: _Counter = 0
    cost_units: _Counter = 0
    started_workflows: _Counter = 0
    tree_cost_units: _Counter | None = None


class Export(BaseModel):
    """The parts of the file that a replay uses."""

    model_config = ConfigDict(defer_build=True)

    definition: Definition
    definition_hash: str
    current_step: _Counter
    state: dict[str, Any]
    budget: _Budget
    priority: Priority
    queue: Name | None = None
    max_attempts: Count | None = None
    pruning: dict[str, _Counter] = {}
    laps: dict[Name, _Counter] = {}
    groups: dict[Name, list[Count]] = {}
    acted: bool = False
    tags: dict[str, str] = {}
    """So that erasing a customer by tag also finds the replays of their runs."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.definition.hash != self.definition_hash:
            raise ValueError(f"the definition was changed: its hash is {self.definition.hash}, not definition_hash")
        if self.current_step > len(self.definition.steps):
            raise ValueError(f"current_step is {self.current_step}, and there are {len(self.definition.steps)} steps")
        self.tags = checked_tags(self.tags)
        if unknown := self.laps.keys() - {step.name for step in self.definition.steps}:
            raise ValueError(f"laps names {min(unknown)!r}, which is no step")
        for part in self.definition.parts:
            if isinstance(part, Definition):
                _check_shape(part)
            elif isinstance(part, Call) and part.handler == WEBHOOK_HANDLER:
                raise ValueError("a webhook delivery cannot be replayed: it would sign whatever the file says")
        return self

    def require_handlers(self, known: Collection[str]) -> None:
        named = {part.handler for part in self.definition.parts if isinstance(part, Call)}
        if unknown := sorted(named.difference(known)):
            raise _refusal(
                f"no live worker has the handlers {', '.join(map(repr, unknown[:10]))}; start one that imports them"
            )

    def plan(self, capacity: Capacity) -> tuple[NewRun, StartingPoint]:
        # A state grown over many steps may be larger and deeper than any one payload.
        whole = capacity.model_copy(update={"value_bytes": capacity.state_bytes, "depth": wait_runs.DEEPEST})
        payload = encode_mapping(self.state, "the export's state", whole)
        # Someone may have deleted a key from the file's state, and pruning must not look for it.
        prunable = {"_", *public(payload), *("_" + flag for flag in self.definition.loop_flags)}
        self.pruning = {key: ordinal for key, ordinal in self.pruning.items() if key in prunable}
        limits = {name: getattr(self.budget, name) for name in Limits.model_fields}
        origin = Origin(self.priority, queue=self.queue, max_attempts=self.max_attempts, tags=self.tags or None)
        spaces = {space.name: split(getattr(self, field)) for field, space in _SPACES.items()}
        used = self.budget.model_dump(exclude_none=True)
        point = StartingPoint(self.current_step, spaces, acted=self.acted, paused=True, used=used)
        return NewRun(self.definition, payload, origin, limits), point


def _refusal(cause: str) -> InvalidPayload:
    return InvalidPayload(f"Cannot replay this export: {storable(cause, 1000)}.")


def _parse(data: Mapping[str, Any] | str | bytes) -> Export:
    """Check an export, or the text or bytes of its file. Raises `InvalidPayload` with the cause."""
    try:
        document = json.loads(data) if isinstance(data, str | bytes) else data
    except (ValueError, RecursionError) as error:
        raise _refusal(f"it is not JSON ({error})") from None
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise _refusal(f'it has no "format": "{FORMAT}", so export_workflow did not write it')
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise _refusal(f"its format_version is {version!r:.40} and this release reads {FORMAT_VERSION}")
    try:
        export = Export.model_validate(document)
        # As every process will read it from the database.
        Definition.model_validate_json(export.definition.canonical)
    except ValidationError as error:
        raise _refusal(explain(error)) from None
    except (ValueError, RecursionError) as error:
        raise _refusal(str(error)) from None
    return export


async def export_workflow(engine: Engine, workflow_id: int) -> dict[str, Any]:
    """The run at one commit as plain JSON data: its definition, version, hash, key, public state and timeline."""
    run = await load(engine, workflow_id)
    return _export(run, await timeline.read(engine.reader, run, timeline.position_of(None), None))


async def replay_workflow(engine: Engine, data: Mapping[str, Any] | str | bytes) -> int:
    """Recreate an exported run, paused at its step, and return its id. It is on disk on return.

    `data` is an export or its file's content, and is not trusted: `InvalidPayload` gives the cause if it is
    damaged, or if it names a handler that none of the live workers has. The new run has the export's state,
    tags and used budget, a timeline of its own, and no idempotency key.
    """
    export = _parse(data)
    if live := await workers(engine):
        export.require_handlers({*REGISTRY, *(name for worker in live for name in worker.handlers)})
    new, point = export.plan(engine.settings.capacity)
    return (await start_runs(engine, [new], command=partial(begin_at, point)))[0]
