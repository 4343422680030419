"""What a kind of step must provide. Each kind is one module in `steps/`, reached only through here."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Generic

from typing_extensions import TypeVar

from queuety_async.core.model import lanes
from queuety_async.core.model.errors import RunError
from queuety_async.core.model.events import Attempted
from queuety_async.core.model.functions import CALLS, OPERATIONS
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import Wait
from queuety_async.definition.handlers import present_call
from queuety_async.definition.steps import Call, Step

S = TypeVar("S", bound=Step)
W = TypeVar("W", bound=Wait, default=Wait)

KINDS: dict[str, Kind[Any, Any]] = {}


class Kind(Generic[S, W]):
    """`S` is the step's model, and `W` the wait that it opens, if any.

    Any method may raise `Failure`. Only `begin` and `poke` may raise `Missing`, before changing anything.
    """

    def __init_subclass__(cls, *, kind: str) -> None:
        KINDS[kind] = cls()

    def begin(self, tx: Tx, run: Run, step: S) -> None:
        """Start a visit, or pick one up again after `retry_workflow`: add tasks, open a wait, or complete."""
        raise NotImplementedError

    def call(self, step: S, task: Task) -> Call:
        """Which handler the task runs."""
        raise NotImplementedError

    def state(self, run: Run, task: Task) -> Mapping[str, bytes]:
        """What the handler gets first, or a task as its arguments."""
        return run.state

    def arguments(self, run: Run, step: S, task: Task) -> tuple[bytes, ...]:
        """What the handler gets after the state, encoded."""
        return ()

    def result(self, tx: Tx, run: Run, step: S, task: Task, output: Any) -> None:
        """A task succeeded. `output` is one encoded value for a `for_each` branch, a condition or a
        guard, and otherwise a mapping of them."""
        raise NotImplementedError

    def failure(self, tx: Tx, run: Run, step: S, task: Task, failure: Failure) -> None:
        """A task failed for good."""
        raise failure

    def spawn(self, tx: Tx, run: Run, step: S) -> Task | None:
        """Add the next task of a step that makes them as they are needed."""
        return None

    def follower(self, tx: Tx, run: Run, task: Task) -> Task | None:
        """A task of the role `call` has been claimed for the first time. Add the one that waited behind it."""
        return None

    def stopped(self, tx: Tx, run: Run, task: Task) -> None:
        """The handler of a revoked task of the role `call` has stopped."""

    def heard(self, tx: Tx, run: Run, target: Run) -> None:
        """A run that a function's body has waited for has finished."""

    def poke(self, tx: Tx, run: Run, step: S, wait: W) -> None:
        """Something the step waits for may have happened."""

    def expire(self, tx: Tx, run: Run, step: S, wait: W) -> None:
        """The wait's time is up."""
        raise NotImplementedError

    def abandon(self, tx: Tx, run: Run) -> None:
        """The run, whose first step is of this kind, is ending without completing. Its hooks are listed next."""


def current(run: Run) -> tuple[Kind[Any, Any], Any]:
    step = run.definition.steps[run.step]
    return KINDS[step.kind], step


_stored_call = functools.lru_cache(maxsize=1024)(Call.model_validate_json)


def call_of(run: Run, task: Task) -> Call:
    if task.call:
        call = _stored_call(run.data.spaces[CALLS.name][task.call])
        return present_call(call) if run.retried else call
    if task.role == "hook":
        return run.definition.hooks[task.index][1]
    step = run.definition.steps[task.step]
    return (task.role == "undo" and step.undo) or KINDS[step.kind].call(step, task)


def queue_of(run: Run, call: Call) -> str:
    if run.definition.form == "named_job" and not run.origin.queue:
        return lanes.ANY_QUEUE
    return run.origin.queue or call.queue or run.definition.queue


def queue_of_failure(run: Run, error: RunError) -> str:
    """That of the call whose failure has just failed the run, or else the run's own."""
    for event in reversed(run.events):
        if type(event) is Attempted and event.role != "turn" and event.error and event.error.message in error.message:
            operation = run.data.get(OPERATIONS, str(event.branch))
            task = Task(0, event.role, event.step, event.visit, event.branch or 0)
            task.call = operation.call if operation else ""
            if task.call or event.role in ("step", "branch", "reducer"):
                return queue_of(run, call_of(run, task)) or run.queue
    return run.queue
