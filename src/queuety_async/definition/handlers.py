"""The registry of handlers: the only user code a stored definition can reach."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeAlias, TypedDict

from queuety_async.definition.arguments import NAME, Backoff, Duration, build, check, only
from queuety_async.definition.callables import Function as Function
from queuety_async.definition.callables import code_behind, innermost, layers
from queuety_async.definition.models import Definition
from queuety_async.definition.parameters import Parameters
from queuety_async.definition.signature import Signature
from queuety_async.definition.steps import Call, Model, Then
from queuety_async.errors import HandlerConflict

Middleware: TypeAlias = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def middleware(ctx, call_next)`: returns `await call_next()`, or a result of its own.

If it has a method `blocking`, that gives a context manager to enter in the thread or process that runs a plain `def`.
"""

RetryOn: TypeAlias = type[BaseException] | Sequence[type[BaseException]] | Callable[[BaseException], bool]
"""Which exceptions are worth another attempt."""

_MARK = "__queuety_handler__"


class CallOptions(TypedDict, total=False):
    """Each overrides the handler's option of the same name, for this step."""

    cost_units: int | None
    max_attempts: int | None
    backoff: Backoff | None
    timeout: Duration | None
    queue: str | None
    concurrency_group: str | None
    concurrency_limit: int | None
    rate_limit: tuple[int, Duration] | None


_OPTIONS = tuple(CallOptions.__annotations__)


class Source:
    """Where a handler's code comes from."""

    def __init__(self, function: Function, callers: Sequence[CodeType]) -> None:
        """`callers` is the code that applied `@handler`, and the code that called that."""
        self.written = innermost(function)
        self.name: str = getattr(self.written or function, "__qualname__", type(function).__qualname__)
        self.file = os.path.realpath(self.written.__code__.co_filename) if self.written else "a built-in module"
        # A function written right there is its own code, whatever it calls. But not if that place is a decorator,
        # which has one parameter: then it only wraps what the decorator was given.
        is_own = self.written and any(self.written.__code__ in at.co_consts and at.co_argcount != 1 for at in callers)
        self.behind = code_behind(function, self.written if is_own else None)
        self.holds_values = "<locals>" in self.name or any(
            type(layer) is MethodType or not hasattr(layer, "__qualname__") for layer in layers(function)
        )
        """Whether it is a closure, a bound method, a partial or an object: the same code may act in another way."""

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def is_same_place(self, other: Source) -> bool:
        # Each cell of a notebook or a console is a file of its own, and they share one namespace.
        shared = self.written and other.written and self.written.__globals__ is other.written.__globals__
        return self.name == other.name and bool(self.file == other.file or shared)

    def shares_code(self, other: Source) -> bool:
        """False once the source was run again, as by a reload."""
        return bool(self.written and other.written and self.written.__code__ is other.written.__code__)


@dataclass(eq=False)
class Handler:
    function: Function
    call: Call
    step_name: str
    source: Source
    costed: bool
    """Whether `cost_units` was given. A reducer or a condition costs nothing otherwise."""
    aliases: tuple[str, ...]
    middleware: tuple[Middleware, ...]
    on_failure: Handler | None
    signature: Signature | Parameters
    retry_on: RetryOn | None = None
    workflow: Definition | None = None
    """Set if it is a workflow function."""
    modules: tuple[str, ...] = ()
    """With `process=True`, those that a child process imports to have it too."""
    transaction: Any = None
    """The SQLAlchemy sessionmaker in whose transaction it runs."""

    def use(self, **options: object) -> Call:
        """The call a step makes: the handler's options, overridden by those the step gives."""
        only(options, _OPTIONS, "step option")
        given = {name: value for name, value in options.items() if value is not None}
        inherited = [name for name in self.call.inherited if name not in given]
        return build(Call, "step option", **dict(self.call) | given | {"inherited": inherited}) if given else self.call

    @property
    def parameters(self) -> Parameters:
        """Of a task or a workflow function."""
        assert isinstance(self.signature, Parameters)
        return self.signature

    def use_free(self) -> Call:
        return self.call if self.costed else self.use(cost_units=0)

    @cached_property
    def job(self) -> Definition:
        return self.workflow or self.job_with(self.call)

    def job_with(self, call: Call) -> Definition:
        """The one-step workflow that runs this handler as a job."""
        return Definition(
            name=call.handler,
            form="job",
            returns=isinstance(self.signature, Parameters),
            steps=(Then(kind="then", name=self.step_name, call=call),),
            queue=call.queue or "default",
            on_failure=(self.on_failure.call,) if self.on_failure else (),
        )

    def check_current(self) -> None:
        """Refuse a closure that a later one displaced: the run would silently get the other's variables."""
        current = REGISTRY[self.call.handler]
        if not _is_same(current.function, self.function) and (
            self.source.holds_values or self.source.shares_code(current.source)
        ):
            raise HandlerConflict(
                f"Handler {self.call.handler!r} is a closure, method or object that a later one replaced. "
                "Give each its own name: @handler(name=...)."
            )


class Registered:
    """What `@task` and `@workflow` return."""

    _handler: Handler
    _definition: Definition
    _options: Mapping[str, Any]


REGISTRY: dict[str, Handler] = {}
"""Handlers by name and by alias."""


def _is_same(one: object, other: object) -> bool:
    # A proxy may claim to equal what it wraps, but each look-up of a method makes a new object.
    return one is other or (type(one) is type(other) is MethodType and one == other)


def _behind(function: object) -> Handler | None:
    if isinstance(function, Registered):
        return function._handler
    # functools.wraps copies the mark, and a bound method cannot carry one.
    marked = getattr(function, _MARK, None)
    if isinstance(marked, Handler) and _is_same(marked.function, function):
        return marked
    if type(function) is FunctionType:
        return None
    return next((candidate for candidate in REGISTRY.values() if _is_same(candidate.function, function)), None)


def is_handler(function: object) -> bool:
    """Whether `@handler` has registered this very callable."""
    return _behind(function) is not None


def registered(function: object, arguments: tuple[str, ...] = ("state",)) -> Handler:
    """The handler behind a decorated function, which is about to be given these arguments."""
    if found := _behind(function):
        if found.workflow:
            raise TypeError(
                f"{found.workflow.name} is a workflow function. Use run_workflow, or start_workflows for many."
            )
        if found.signature.required > len(arguments):
            raise TypeError(
                f"Handler {found.call.handler!r} needs {found.signature.required} arguments, "
                f"but here it gets ({', '.join(arguments)}), and ctx if it has a parameter of that name."
            )
        return found
    name = getattr(function, "__qualname__", None) or f"{function!r:.80}"
    if inspect.iscoroutine(function):
        raise TypeError(f"Pass the handler {name} itself, without calling it. Its input is the payload or the state.")
    if hasattr(function, "run_workflow"):
        raise TypeError(f"{name} is a workflow, not a handler. Use run_workflow, or start_workflows for many.")
    if inner := next(filter(None, map(_behind, layers(function))), None):
        raise TypeError(
            f"{name} wraps the handler {inner.call.handler!r}, which would run without it. Put @handler above any "
            "other decorator, or register the wrapper too: handler(name=...)(wrapper)."
        )
    raise TypeError(f"{name} is not a handler. Decorate it with @handler, above any other decorator.")


def named_job(name: str) -> Definition:
    """The job for a handler's name, whether or not this process has the handler."""
    if known := REGISTRY.get(check(NAME, name, "handler name")):
        return known.job
    step = Then(kind="then", name=name, call=Call(handler=name, cost_units=0))
    return Definition(name=name, form="named_job", steps=(step,))


def present_name(name: str) -> str:
    """What a handler, a task or a workflow function is called now, if this is one of its aliases."""
    known = REGISTRY.get(name)
    return name if known is None else known.workflow.name if known.workflow else known.call.handler


def present_call(call: Call) -> Call:
    """The call with its handler's present options, if this process has the handler."""
    known = REGISTRY.get(call.handler)
    return call.model_copy(update={name: getattr(known.call, name) for name in call.inherited}) if known else call


def _present(part: Any) -> Any:
    if isinstance(part, Call):
        return present_call(part)
    if isinstance(part, Model):
        return part.model_construct(**{name: _present(getattr(part, name)) for name in type(part).model_fields})
    return tuple(map(_present, part)) if isinstance(part, tuple) else part


def present_definition(definition: Definition) -> Definition:
    """The same steps, with the options that their handlers have now."""
    present: Definition = _present(definition)
    if present.hash == definition.hash:
        return definition
    known, step = REGISTRY.get(definition.name), present.steps[0]
    return known.job_with(step.call) if known and definition.form == "job" and isinstance(step, Then) else present


def add(new: Handler) -> Handler:
    if (same := _behind(new.function)) and same.call.handler != new.call.handler:
        raise HandlerConflict(
            f"{new.source.name} is already the handler {same.call.handler!r}, so it cannot also be "
            f"{new.call.handler!r}: a builder could not tell which is meant. Write a second function that calls it, "
            "give options to the step, as in then(..., cost_units=5), or list a former name in aliases=."
        )
    names = (new.call.handler, *new.aliases)
    for name in names:
        if not (old := REGISTRY.get(name)):
            continue
        if not old.source.is_same_place(new.source):
            raise HandlerConflict(
                f"Handler name {name!r} belongs to {old.source}, so "
                f"{new.source} cannot have it. Rename one: @handler(name=...)."
            )
        if old.source.shares_code(new.source) and (differing := old.source.behind ^ new.source.behind):
            listed = ", ".join(sorted(each for each, _ in differing))
            raise HandlerConflict(
                f"Handler name {name!r} would stand for different code ({listed}). "
                "Use functools.wraps in the decorator, or give each its own name: @handler(name=...)."
            )
    REGISTRY.update(dict.fromkeys(names, new))
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        setattr(new.function, _MARK, new)
    return new
