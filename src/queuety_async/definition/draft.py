"""What every builder shares: an immutable draft that becomes a definition on first use, and its options."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypedDict, Unpack

from pydantic import BaseModel

from queuety_async.definition.arguments import COUNT, NAME, PERIOD, Duration, build, check, total_seconds
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import Function, Handler, registered
from queuety_async.definition.models import Definition
from queuety_async.definition.money import Money
from queuety_async.definition.steps import Step
from queuety_async.definition.tags import Key, key_text


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Payload: TypeAlias = Mapping[str, Any] | BaseModel | _Dataclass | None


class DispatchOptions(TypedDict, total=False):
    """How and when a run starts.

    `limits` overrides budgets. `queue` and `max_attempts` override those of every step. `delay` or `at`
    (an aware datetime) and `after` (runs that must complete) hold back the first step. While a run with
    the same `unique` name is unfinished, its id is returned instead; `True` names it by target, payload and tags.
    The run and its descendants draw on all the named `budgets`, have the `tags`, and take turns with other
    runs by `fairness_key`. `debounce` makes one run of many calls.
    """

    limits: Mapping[str, int | None] | None
    queue: str | None
    priority: Priority | str | None
    delay: Duration | None
    at: datetime | None
    max_attempts: int | None
    unique: bool | Key
    after: int | Sequence[int] | None
    budgets: Sequence[str] | None
    tags: Mapping[str, Key] | None
    fairness_key: Key | None
    debounce: Debounce | None


@dataclass(frozen=True, eq=False, repr=False)
class Draft:
    name: str
    _dispatch: Callable[..., Coroutine[Any, Any, int]]
    _steps: tuple[tuple[Step, bool], ...] = ()
    """Each step, and whether the user chose its name."""
    _options: Mapping[str, Any] = field(default_factory=dict)
    _handlers: frozenset[Handler] = frozenset()
    dispatch_key: str | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self._steps)} steps>"

    def _add(
        self,
        model: type[Step],
        default_name: str,
        name: str | None,
        handlers: Iterable[Handler] = (),
        **fields: Any,
    ) -> Self:
        step = build(model, f"step {default_name!r}", name=default_name if name is None else name, **fields)
        steps = (*self._steps, (step, name is not None))
        return dataclasses.replace(self, _steps=steps, _handlers=self._handlers.union(handlers))

    def _amend_last(self, method: str, handlers: Iterable[Handler], **fields: Any) -> Self:
        if not self._steps:
            raise ValueError(f"{method}() applies to the step before it, and there is none.")
        step, named = self._steps[-1]
        steps = (*self._steps[:-1], (build(type(step), method, **{**dict(step), **fields}), named))
        return dataclasses.replace(self, _steps=steps, _handlers=self._handlers.union(handlers))

    def _set(self, handlers: Iterable[Handler] = (), **options: Any) -> Self:
        options = {**self._options, **options}
        return dataclasses.replace(self, _options=options, _handlers=self._handlers.union(handlers))

    def version(self, version: str) -> Self:
        """Label the definition. The label is part of its hash and is shown in each run's status."""
        return self._set(version=check(NAME, version, "version"))

    def idempotency_key(self, key: Key) -> Self:
        """Make dispatching with a used key return the first run's id. Keys are shared by all workflows."""
        return dataclasses.replace(self, dispatch_key=key_text(key))

    @cached_property
    def definition(self) -> Definition:
        """The finished definition. Raises `ValueError` for a mistake that spans steps."""
        taken = {step.name for step, named in self._steps if named}
        numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        steps = []
        for step, named in self._steps:
            if not named and step.name in taken:
                candidates = (f"{step.name}_{number}" for number in numbers[step.name])
                step = step.model_copy(update={"name": next(c for c in candidates if c not in taken)})
            taken.add(step.name)
            steps.append(step)
        return build(Definition, f"workflow {self.name!r}", name=self.name, steps=steps, **self._options)

    def checked_definition(self) -> Definition:
        """The definition, once it is certain that its handlers are still the functions it was given."""
        for used in self._handlers:
            used.check_current()
        return self.definition

    def dispatch(
        self,
        payload: Payload = None,
        *,
        idempotency_key: Key | None = None,
        connection: Any = None,
        **options: Unpack[DispatchOptions],
    ) -> Coroutine[Any, Any, int]:
        """Start a run, as `Queuety.dispatch` does, and return its id. The run is on disk once this is awaited."""
        self.checked_definition()
        return self._dispatch(self, payload, idempotency_key=idempotency_key, connection=connection, **options)

    def _limit(self, name: str, value: int) -> Self:
        self = self._set(counts_money=True) if isinstance(value, Money) else self
        return self._set(limits={**self._options.get("limits", {}), name: check(COUNT, value, name)})

    def _hook(self, name: str, function: Function) -> Self:
        hook = registered(function, ("state", "error"))
        return self._set([hook], **{name: (*self._options.get(name, ()), hook.call)})

    def max_transitions(self, limit: int) -> Self:
        """Bound the finished steps. A whole fan-out is one; failed attempts are none."""
        return self._limit("max_transitions", limit)

    def max_for_each_items(self, limit: int) -> Self:
        """Bound the items of any one `for_each`."""
        return self._limit("max_for_each_items", limit)

    def max_state_bytes(self, limit: int) -> Self:
        """Bound the public state, measured as compact UTF-8 JSON after pruning."""
        return self._limit("max_state_bytes", limit)

    def max_cost_units(self, limit: int) -> Self:
        """Bound this run's own cost. Work that cannot be paid for never starts."""
        return self._limit("max_cost_units", limit)

    def max_started_workflows(self, limit: int) -> Self:
        """Bound the runs that `start_workflows` and `start_agents` start."""
        return self._limit("max_started_workflows", limit)

    def max_tree_cost_units(self, limit: int) -> Self:
        """Bound the cost of this run and all its descendants together, across processes."""
        return self._limit("max_tree_cost_units", limit)

    def prune_state_after(self, steps: int = 2) -> Self:
        """Keep only the payload's keys, private keys, and the keys that the last `steps` steps wrote."""
        return self._set(prune_after=check(COUNT, steps, "prune_state_after"))

    def max_attempts(self, attempts: int) -> Self:
        """The attempts of each step for which neither the step nor its handler gives a number."""
        return self._set(max_attempts=check(COUNT, attempts, "max_attempts"))

    def on_queue(self, queue: str) -> Self:
        """The queue of each step whose handler names none."""
        return self._set(queue=check(NAME, queue, "queue"))

    def with_priority(self, priority: Priority | str) -> Self:
        """How this workflow's steps rank when work waits for a slot."""
        return self._set(priority=Priority(priority))

    def must_complete_within(
        self, seconds: Duration = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Fail the run (`DeadlineExceeded`) this long after it starts, even if it is waiting or paused."""
        return self._set(deadline=check(PERIOD, total_seconds(seconds, minutes, hours, days), "deadline"))

    def on_deadline(self, handler: Function) -> Self:
        """Run `handler(state)`, durably, when the deadline fails the run."""
        return self._hook("on_deadline", handler)

    def on_failure(self, handler: Function) -> Self:
        """Run `handler(state, error)`, durably, whenever the run fails."""
        return self._hook("on_failure", handler)

    def on_cancel(self, handler: Function) -> Self:
        """Run `handler(state)`, durably, after a cancelled run's compensations."""
        return self._hook("on_cancel", handler)

    def compensate_with(self, handler: Function, *, if_started: bool = False) -> Self:
        """Undo the step before this call if the run is cancelled: `handler` gets the state that step left.

        With `if_started`, it also runs for a visit that began and never finished.
        """
        if self._steps and self._steps[-1][0].undo:
            raise ValueError(f"Step {self._steps[-1][0].name!r} already has a compensation. Do both in one handler.")
        undo = registered(handler)
        return self._amend_last("compensate_with", [undo], undo=undo.call, undo_if_started=if_started)

    def compensate_on_failure(self) -> Self:
        """Compensate as soon as the run fails. Such a run cannot be retried."""
        return self._set(compensate_on_failure=True)
