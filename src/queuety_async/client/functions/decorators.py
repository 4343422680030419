"""`@task` and `@workflow`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from queuety_async.client.functions.targets import Pending, Task, Workflow
from queuety_async.client.options import LimitOptions, checked_limits
from queuety_async.definition.arguments import NAME, Duration, build, check, only
from queuety_async.definition.callables import Function
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import (
    REGISTRY,
    CallOptions,
    Middleware,
    RetryOn,
    registered,
)
from queuety_async.definition.models import Definition, Limits
from queuety_async.definition.money import any_money
from queuety_async.definition.parameters import Parameters
from queuety_async.definition.registering import registrar
from queuety_async.definition.steps import Call, FunctionBody
from queuety_async.errors import HandlerConflict

P = ParamSpec("P")
V = TypeVar("V")


class TaskOptions(CallOptions, total=False):
    """Those of `@handler`, and `transaction`."""

    name: str | None
    aliases: Sequence[str]
    middleware: Sequence[Middleware]
    on_failure: Function | None
    retry_on: RetryOn | None
    process: bool
    transaction: Any


class WorkflowOptions(LimitOptions, total=False):
    """The builder's limits and options. `max_attempts` and `queue` hold for tasks that have none of their own."""

    name: str | None
    version: str | None
    aliases: Sequence[str]
    queue: str
    priority: Priority | str
    max_attempts: int
    must_complete_within: Duration | None
    on_deadline: Function | None
    on_failure: Function | None
    on_cancel: Function | None
    max_operations: int


class _TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, V]], /) -> Task[P, Pending[V], V]: ...
    @overload
    def __call__(self, function: Callable[P, V], /) -> Task[P, V, V]: ...


@overload
def task(function: Callable[P, Coroutine[Any, Any, V]], /) -> Task[P, Pending[V], V]: ...
@overload
def task(function: Callable[P, V], /) -> Task[P, V, V]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> _TaskDecorator: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a function with ordinary parameters a job, and a durable call in workflow functions.

    Its arguments and result are stored as their annotations say. A crash may run it again, but only one of its results
    is ever committed. It takes the options of `@handler`; its name defaults to `module.qualname`, and its cost to 0.

    With a SQLAlchemy sessionmaker as `transaction`, what it writes through `Context.current().session` is committed
    exactly once, together with its result.
    """
    register = registrar("task", Parameters, **options)

    def decorate(target: Any) -> Any:
        return Task(register(target))

    return decorate if function is None else decorate(function)


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, V]], /) -> Workflow[P, V]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Callable[[Callable[P, Coroutine[Any, Any, V]]], Workflow[P, V]]: ...
def workflow(function: Any = None, /, **options: Any) -> Any:
    """Make an `async def` a workflow that survives crashes. Its body decides, and the tasks that it awaits do.

    The body is replayed from the run's record whenever its coroutine is not in memory, so it must do no I/O and take
    times and random values from `durable`. A run is replayed only by the `version` that began it.
    """
    only(options, WorkflowOptions.__annotations__, "workflow option")
    given = {name: value for name, value in options.items() if value is not None}
    name, version, aliases = (given.pop(each, None) for each in ("name", "version", "aliases"))
    suffix = "@" + ("" if version is None else check(NAME, version, "version"))
    register = registrar("workflow", Parameters, name=name, aliases=aliases or (), suffix=suffix)
    limits = checked_limits({each: given.pop(each) for each in Limits.model_fields if each in given})
    length = {"max_operations": given.pop("max_operations")} if "max_operations" in given else {}
    given["deadline"] = given.pop("must_complete_within", None)
    for hook in given.keys() & {"on_deadline", "on_failure", "on_cancel"}:
        given[hook] = [registered(given[hook], ("state", "error")).use_free()]

    def decorate(target: Any) -> Any:
        if not any(map(inspect.iscoroutinefunction, (target, inspect.unwrap(target)))):
            raise TypeError("@workflow takes an `async def`. For a function that does the work itself, use @task.")
        handler = register(target)
        full_name = handler.call.handler.removesuffix(suffix)
        body = build(
            FunctionBody,
            "workflow option",
            kind="function",
            name=handler.step_name,
            call=Call(handler=handler.call.handler, cost_units=0),
            **length,
        )
        handler.workflow = build(
            Definition,
            "workflow option",
            name=full_name,
            form="function",
            returns=True,
            version=version,
            steps=[body],
            limits=limits,
            counts_money=any_money(limits.values()),
            **given,
        )
        for each in (full_name, *(aliases or ())):
            if (old := REGISTRY.get(each)) and not old.workflow:
                raise HandlerConflict(f"The name {each!r} belongs to {old.source}. Rename one: @workflow(name=...).")
            REGISTRY[each] = handler  # A dispatch by name gets the version that was registered last.
        return Workflow(handler)

    return decorate if function is None else decorate(function)
