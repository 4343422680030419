"""The kinds of step as data, and the calls they make. The two that hold a whole workflow are in `models`."""

from __future__ import annotations

import string
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Json,
    JsonValue,
    TypeAdapter,
    field_validator,
    model_validator,
)

from queuety_async.definition.arguments import Count, Delays, Name, Period, Seconds, Units
from queuety_async.definition.enums import END, ForEachMode, WaitMode

_JSON_TEXT: TypeAdapter[object] = TypeAdapter(Json[JsonValue], config=ConfigDict(defer_build=True))


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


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
    retry_on: tuple[str, ...] | None = None
    """The names of exception classes, in place of the handler's own rule."""
    inherited: tuple[str, ...] = ()
    """The options that are the handler's, which a retry takes from it afresh. It is no part of a definition's hash."""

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

    def jumps(self, following: str) -> list[tuple[str, str | None]]:
        """Each label with the step it leads to, if one is set. `following` is the step listed after this one."""
        return [("", self.next or following)]


class Then(Step):
    kind: Literal["then"]
    call: Call


class FunctionBody(Step):
    kind: Literal["function"]
    call: Call
    """Its handler is the function's name and version."""
    max_operations: Count = 100_000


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

    def jumps(self, following: str) -> list[tuple[str, str | None]]:
        return [*super().jumps(following), ("repeat", self.target), ("exhausted", self.on_exhausted)]


class Delay(Step):
    kind: Literal["delay"]
    seconds: Seconds


class Waiting(Step):
    result_key: Name | None = None
    timeout: Seconds | None = None
    on_timeout: Name | None = None

    @model_validator(mode="after")
    def _timed(self) -> Self:
        if self.on_timeout and self.timeout is None:
            raise ValueError("on_timeout needs a timeout")
        return self

    def jumps(self, following: str) -> list[tuple[str, str | None]]:
        return [*super().jumps(following), ("timeout", self.on_timeout)]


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
    """Waits for the jobs of a batch and stores their counts."""

    kind: Literal["batch"]
    allow_failures: bool = False
    on_failures: Name | None = None

    def jumps(self, following: str) -> list[tuple[str, str | None]]:
        return [*super().jumps(following), ("failures", self.on_failures)]


class Edge(Model):
    event: Name
    target: Name
    guard: Call | None = None


class MachineState(Step):
    kind: Literal["state"]
    action: Call | None = None
    edges: tuple[Edge, ...] = ()
    terminal: Literal["completed", "failed", "cancelled"] | None = None

    def jumps(self, following: str) -> list[tuple[str, str | None]]:
        ending = [(self.terminal, END)] if self.terminal else []
        return [*((edge.event, edge.target) for edge in self.edges), *ending]
