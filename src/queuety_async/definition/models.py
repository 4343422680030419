"""Definitions as data. They name handlers and hold no code, so they can be stored and hashed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    field_validator,
)

from queuety_async.definition.arguments import Count, Name, Period
from queuety_async.definition.enums import END, Priority
from queuety_async.definition.steps import (
    Batch,
    Call,
    Delay,
    ForEach,
    FunctionBody,
    Gate,
    MachineState,
    Model,
    Parallel,
    Repeat,
    Step,
    Then,
    WaitForRuns,
    WaitForSignals,
    Waiting,
)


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


class Start(Step):
    kind: Literal["start"]
    items_key: Name
    workflow: Definition
    result_key: Name
    payload_key: Name
    inherit_state: StrictBool | tuple[Name, ...] = True
    group_key: Name | None = None


class Nested(Waiting):
    kind: Literal["nested"]
    workflow: Definition


AnyStep = Annotated[
    Then
    | FunctionBody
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


def _parts(value: object) -> Iterator[BaseModel]:
    """Every model in a definition: itself, its steps and calls, and those of the workflows it starts."""
    if isinstance(value, BaseModel):
        yield value
        value = tuple(getattr(value, name) for name in type(value).model_fields)
    if isinstance(value, tuple):
        for member in value:
            yield from _parts(member)


class Definition(Model):
    """A whole workflow. A run keeps the one it was dispatched with."""

    name: Name
    steps: tuple[AnyStep, ...]
    version: Name | None = None
    form: Literal["workflow", "job", "named_job", "batch", "machine", "function"] = "workflow"
    """A `named_job` was dispatched by name without its handler; the worker that claims it adds the options."""
    returns: bool = False
    """It is a task or a function, whose result is only the value that it returns."""
    limits: Limits = Limits()
    counts_money: bool = False
    """A cap among its limits was given in `usd`."""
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
            for _, target in step.jumps(END):
                if target is not None and target not in names:
                    known = ", ".join(repr(other.name) for other in steps)
                    raise ValueError(f"step {step.name!r} jumps to unknown step {target!r}; steps are {known}")
        return steps

    @cached_property
    def stored(self) -> str:
        """Defaults are left out, so an option added by a later release changes no hash."""
        return self.model_dump_json(exclude_defaults=True)

    @cached_property
    def canonical(self) -> str:
        plain = json.loads(self.stored, object_hook=lambda part: {k: v for k, v in part.items() if k != "inherited"})
        return json.dumps(plain, sort_keys=True, separators=(",", ":"))

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.canonical.encode()).hexdigest()

    @cached_property
    def positions(self) -> dict[str, int]:
        """The index of each step by name. `END` is one past the last."""
        return {step.name: index for index, step in enumerate(self.steps)} | {END: len(self.steps)}

    @cached_property
    def hooks(self) -> list[tuple[str, Call]]:
        """In the order in which they run, each with its occasion."""
        groups = {"deadline": self.on_deadline, "failed": self.on_failure, "cancelled": self.on_cancel}
        return [(occasion, hook) for occasion, hooks in groups.items() for hook in hooks]

    @cached_property
    def depth(self) -> int:
        """How many levels of child workflows it has."""
        return max((step.workflow.depth + 1 for step in self.steps if isinstance(step, Nested | Start)), default=0)

    @cached_property
    def handler_queues(self) -> set[str | None]:
        """The queues that its handlers ask for. `None` stands for the run's own."""
        return {part.queue for part in self.parts if isinstance(part, Call)}

    @property
    def parts(self) -> Iterator[BaseModel]:
        return _parts(self)

    def step_name(self, index: int) -> str | None:
        return self.steps[index].name if index < len(self.steps) else None

    def edges(self) -> Iterator[tuple[int, int, str]]:
        """Each jump the definition declares: from, to and label. Index `len(steps)` is the end."""
        for index, step in enumerate(self.steps):
            jumps = step.jumps(self.step_name(index + 1) or END)
            yield from ((index, self.positions[target], label) for label, target in jumps if target)

    @cached_property
    def loop_flags(self) -> dict[str, set[int]]:
        """For each state key that a repeat step reads, the steps from which declared jumps lead to such a step."""
        flags: dict[str, set[int]] = {}
        for index, step in enumerate(self.steps):
            if isinstance(step, Repeat) and step.state_key:
                flags.setdefault(step.state_key, set()).add(index)
        jumps = [*self.edges()]
        for leading in flags.values():
            while more := {source for source, target, _ in jumps if target in leading} - leading:
                leading |= more
        return flags
