"""Definitions as data. They name handlers and hold no code, so they can be stored and hashed."""

from __future__ import annotations

import hashlib
import json
import string
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Json,
    JsonValue,
    StrictBool,
    TypeAdapter,
    field_validator,
    model_validator,
)

from queuety_async.definition.arguments import Count, Delays, Name, Period, Seconds, Units
from queuety_async.definition.enums import END, ForEachMode, Priority, WaitMode

_JSON_TEXT: TypeAdapter[object] = TypeAdapter(Json[JsonValue], config=ConfigDict(defer_build=True))


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Limits(Model):
    """A run's budgets. A limit of N allows exactly N."""

    max_transitions: Count | None = None
    max_for_each_items: Count | None = None
    max_state_bytes: Count | None = None
    max_cost_units: Count | None = None
    max_started_workflows: Count | None = None
    max_tree_cost_units: Count | None = None

    @cached_property
    def given(self) -> dict[str, int]:
        return self.model_dump(exclude_none=True)


class Call(Model):
    """One use of a handler, with the handler's options and the step's already combined."""

    handler: Name
    cost_units: Units = 1
    max_attempts: Count | None = None
    backoff: Delays = "exponential"
    timeout: Period | None = None
    queue: Name | None = None
    concurrency_group: Name | None = None
    concurrency_limit: Count | None = None
    rate_limit: tuple[Count, Period] | None = None

    @field_validator("concurrency_group")
    @classmethod
    def _names_only_keys(cls, group: str | None) -> str | None:
        fields = [field for _, field, _, _ in string.Formatter().parse(group or "") if field is not None]
        if not all(field.isidentifier() for field in fields):
            raise ValueError("it may only name state keys, as in 'tenant:{tenant}'")
        return group


class Step(Model):
    # `kind` has no default, because defaults are left out of the stored form.
    kind: str
    name: Name
    next: Name | None = None
    undo: Call | None = None
    undo_if_started: bool = False

    def targets(self) -> list[str | None]:
        """The steps this one names as places to jump to."""
        return [self.next]


class Then(Step):
    kind: Literal["then"]
    call: Call


class Parallel(Step):
    kind: Literal["parallel"]
    calls: tuple[Call, ...] = Field(min_length=1)


def _check_quorum(mode: str, quorum: object) -> None:
    if (mode == "quorum") != (quorum is not None):
        raise ValueError("mode 'quorum' needs quorum=, a number or a state key, and no other mode takes it")


class ForEach(Step):
    kind: Literal["for_each"]
    items_key: Name
    call: Call
    result_key: Name | None = None
    mode: ForEachMode = ForEachMode.ALL
    quorum: Count | Name | None = None
    reducer: Call | None = None
    concurrency: Count | None = None
    max_failures: Units | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_quorum(self.mode, self.quorum)
        if self.mode == "all" and self.max_failures:
            raise ValueError("mode 'all' tolerates no failure; use mode='settled' with max_failures")
        return self


class Repeat(Step):
    kind: Literal["repeat"]
    target: Name
    until: bool
    state_key: Name | None = None
    expected: str = "true"
    condition: Call | None = None
    max_iterations: Count | None = None
    on_exhausted: Name | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _JSON_TEXT.validate_python(self.expected)
        if (self.state_key is None) == (self.condition is None):
            raise ValueError("give either a state_key or a condition")
        if self.on_exhausted and not self.max_iterations:
            raise ValueError("on_exhausted needs max_iterations")
        return self

    def targets(self) -> list[str | None]:
        return [self.next, self.target, self.on_exhausted]


class Delay(Step):
    kind: Literal["delay"]
    seconds: Seconds


class Start(Step):
    kind: Literal["start"]
    items_key: Name
    workflow: Definition
    result_key: Name
    payload_key: Name
    inherit_state: StrictBool | tuple[Name, ...] = True
    group_key: Name | None = None


class Waiting(Step):
    result_key: Name | None = None
    timeout: Seconds | None = None
    on_timeout: Name | None = None

    @model_validator(mode="after")
    def _timed(self) -> Self:
        if self.on_timeout and self.timeout is None:
            raise ValueError("on_timeout needs a timeout")
        return self

    def targets(self) -> list[str | None]:
        return [self.next, self.on_timeout]


class Nested(Waiting):
    kind: Literal["nested"]
    workflow: Definition


class WaitForRuns(Waiting):
    kind: Literal["wait_runs"]
    workflows: tuple[Count, ...] | Name | None = None
    group_key: Name | None = None
    single: bool = False
    mode: WaitMode = WaitMode.ALL
    quorum: Count | Name | None = None
    cancel_remaining: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_quorum(self.mode, self.quorum)
        if (self.workflows is None) == (self.group_key is None):
            raise ValueError("name the workflows to wait for: an id, a list of ids or a state key")
        if self.single and isinstance(self.workflows, tuple) and len(self.workflows) != 1:
            raise ValueError("it takes one id; use wait_for_workflows for a list")
        return self


class WaitForSignals(Waiting):
    kind: Literal["wait_signals"]
    signals: tuple[Name, ...] = Field(min_length=1)
    single: bool = False
    mode: WaitMode = WaitMode.ALL
    quorum: Count | Name | None = None
    match_payload: str | None = None
    correlation_key: Name | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_quorum(self.mode, self.quorum)
        _JSON_TEXT.validate_python(self.match_payload or "null")
        if self.mode == "settled":
            raise ValueError("signals cannot fail, so mode 'settled' does not apply; use 'all'")
        if len(set(self.signals)) < len(self.signals):
            raise ValueError("a signal is listed twice")
        if isinstance(self.quorum, int) and self.quorum > len(self.signals):
            raise ValueError(f"a quorum of {self.quorum} is out of reach with {len(self.signals)} signals")
        return self


class Gate(Waiting):
    kind: Literal["gate"]
    gate: Literal["approval", "decision", "input"]


class Batch(Step):
    """Waits for the jobs of a batch and stores their tally."""

    kind: Literal["batch"]
    allow_failures: bool = False
    on_failures: Name | None = None

    def targets(self) -> list[str | None]:
        return [self.next, self.on_failures]


class Edge(Model):
    event: Name
    target: Name
    guard: Call | None = None


class MachineState(Step):
    kind: Literal["state"]
    action: Call | None = None
    edges: tuple[Edge, ...] = ()
    terminal: Literal["completed", "failed", "cancelled"] | None = None

    def targets(self) -> list[str | None]:
        return [edge.target for edge in self.edges]


AnyStep = Annotated[
    Then
    | Parallel
    | ForEach
    | Repeat
    | Delay
    | Start
    | Nested
    | WaitForRuns
    | WaitForSignals
    | Gate
    | Batch
    | MachineState,
    Field(discriminator="kind"),
]


class Definition(Model):
    """A whole workflow. A run keeps the one it was dispatched with."""

    name: Name
    steps: tuple[AnyStep, ...]
    version: Name | None = None
    form: Literal["workflow", "job", "named_job", "batch", "machine"] = "workflow"
    """A `named_job` was dispatched by name without its handler; the worker that claims it adds the options."""
    limits: Limits = Limits()
    prune_after: Count | None = None
    max_attempts: Count = 3
    queue: Name = "default"
    priority: Priority = Priority.NORMAL
    deadline: Period | None = None
    on_deadline: tuple[Call, ...] = ()
    on_failure: tuple[Call, ...] = ()
    on_cancel: tuple[Call, ...] = ()
    compensate_on_failure: bool = False

    @field_validator("steps")
    @classmethod
    def _connected(cls, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if not steps:
            raise ValueError("there are no steps; add one with .then(handler)")
        names = {END}
        for step in steps:
            if step.name in names:
                raise ValueError(f"duplicate step name {step.name!r}")
            names.add(step.name)
        for step in steps:
            for target in step.targets():
                if target is not None and target not in names:
                    known = ", ".join(repr(other.name) for other in steps)
                    raise ValueError(f"step {step.name!r} jumps to unknown step {target!r}; steps are {known}")
        return steps

    @cached_property
    def canonical(self) -> str:
        """The stored form. Defaults are left out, so an option added by a later release changes no hash."""
        plain = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(plain, sort_keys=True, separators=(",", ":"))

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.canonical.encode()).hexdigest()

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of each step by name. `END` is one past the last."""
        return {step.name: index for index, step in enumerate(self.steps)} | {END: len(self.steps)}

    @cached_property
    def depth(self) -> int:
        """How many levels of child workflows it has."""
        return max((step.workflow.depth + 1 for step in self.steps if isinstance(step, Nested | Start)), default=0)

    def step_name(self, index: int) -> str | None:
        return self.steps[index].name if index < len(self.steps) else None
