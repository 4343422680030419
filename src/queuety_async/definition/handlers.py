"""The registry of handlers: the only user code a stored definition can reach."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeAlias, TypedDict, TypeVar, overload

from queuety_async.definition.arguments import COUNT, NAME, Backoff, Duration, build, check, only
from queuety_async.definition.callables import Function as Function
from queuety_async.definition.callables import code_behind, innermost, layers
from queuety_async.definition.models import Definition
from queuety_async.definition.parameters import Parameters
from queuety_async.definition.signature import Signature
from queuety_async.definition.steps import Call, Model, Then
from queuety_async.errors import HandlerConflict

Middleware: TypeAlias = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def middleware(ctx, call_next)`: returns `await call_next()`, or a result of its own."""

RetryOn: TypeAlias = type[BaseException] | Sequence[type[BaseException]] | Callable[[BaseException], bool]
"""Which exceptions are worth another attempt."""

F = TypeVar("F", bound=Function)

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

    def use(self, **options: object) -> Call:
        """The call a step makes: the handler's options, overridden by those the step gives."""
        only(options, _OPTIONS, "step option")
        given = {name: value for name, value in options.items() if value is not None}
        inherited = [name for name in self.call.inherited if name not in given]
        return build(Call, "step option", **dict(self.call) | given | {"inherited": inherited}) if given else self.call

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


def _register(new: Handler) -> Handler:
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


@overload
def handler(function: F, /) -> F: ...
@overload
def handler(
    *,
    name: str | None = None,
    aliases: Sequence[str] = (),
    cost_units: int | None = None,
    max_attempts: int | None = None,
    backoff: Backoff = "exponential",
    timeout: Duration | None = None,
    queue: str | None = None,
    concurrency_group: str | None = None,
    concurrency_limit: int | None = None,
    rate_limit: tuple[int, Duration] | None = None,
    middleware: Sequence[Middleware] = (),
    on_failure: Function | None = None,
    retry_on: RetryOn | None = None,
) -> Callable[[F], F]: ...
def handler(function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
    """Register a function so that workflows and jobs can run it. It stays callable as written.

    A crash may run a handler again, but only one of its results is ever committed.

    `name` defaults to the function's `__qualname__`; `aliases` are former names that stored runs may
    still use. `concurrency_limit` bounds simultaneous calls across all processes, per `concurrency_group`
    if there is one; `rate_limit=(n, seconds)` bounds starts likewise. `on_failure` is a handler that runs
    when this one, dispatched as a job, has failed for good. With `retry_on`, any other exception fails at once.
    """
    register = registrar("handler", Signature, **options)

    def decorate(target: F) -> F:
        register(target)
        return target

    return decorate if function is None else decorate(function)


def _import_name(function: Any) -> str:
    """A script has the name of the module that importing it would give."""
    module = function.__module__
    if module in ("__main__", "__mp_main__"):
        namespace = getattr(function, "__globals__", {})
        spec, file = namespace.get("__spec__"), namespace.get("__file__")
        module = spec.name if spec else inspect.getmodulename(file or "") or module
    return f"{module}.{function.__qualname__}"


def registrar(
    label: str,
    reading: type[Signature | Parameters],
    /,
    *,
    name: str | None = None,
    aliases: Sequence[str] = (),
    cost_units: int | None = None,
    middleware: Sequence[Middleware] = (),
    on_failure: Function | None = None,
    retry_on: RetryOn | None = None,
    suffix: str = "",
    **options: Any,
) -> Callable[[Any], Handler]:
    """Check the options of the decorator that is calling, and return what registers its function."""
    only(options, ("name", "aliases", *_OPTIONS, "middleware", "on_failure", "retry_on"), f"{label} option")
    takes_state = reading is Signature
    retry_on = checked_retry_on(retry_on)
    if isinstance(aliases, str):
        raise TypeError("aliases is a list of names, not one string.")
    if name is not None:
        check(NAME, name, "handler name")
    if callable(middleware) or not all(map(callable, middleware)):
        raise TypeError("middleware is a list of `async def middleware(ctx, call_next)` functions.")
    if cost_units is not None and (takes_state or cost_units):
        check(COUNT, cost_units, "handler cost_units (only a step may cost 0)")
    # Postponed annotations may name models that are local to the function applying the decorator.
    caller = sys._getframe(2)
    callers = [frame.f_code for frame in (caller, caller.f_back) if frame]
    scope = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)

    def register(target: Any) -> Handler:
        if isinstance(target, classmethod):
            raise TypeError("A classmethod has no class yet. Register it after the class: handler(Class.method).")
        called: Any = target.__func__ if isinstance(target, staticmethod) else target  # What the class hands out.
        if isinstance(called, type):
            raise TypeError(f"@{label} takes a function or a callable object, not the class {called.__name__}.")
        if not callable(called):
            raise TypeError(f"@{label} takes a function, not {target!r}. To name one, use @{label}(name=...).")
        named = inspect.unwrap(called)
        if name is None and (not hasattr(named, "__qualname__") or named.__name__ == "<lambda>"):
            what = "lambda" if hasattr(named, "__qualname__") else f"{type(named).__name__} object"
            raise ValueError(f"A {what} has no name of its own. Use {label}(name=...)(...).")
        full_name = name or (named.__qualname__ if takes_state else _import_name(named))
        return _register(
            Handler(
                function=called,
                call=build(
                    Call,
                    f"{label} option",
                    handler=full_name + suffix,
                    cost_units=cost_units or int(takes_state),
                    inherited=_OPTIONS,
                    **options,
                ),
                step_name=name or named.__name__,
                source=Source(called, callers),
                costed=cost_units is not None,
                aliases=tuple(check(NAME, alias, "alias") + suffix for alias in aliases),
                middleware=tuple(middleware),
                on_failure=registered(on_failure, ("state", "error")) if on_failure else None,
                signature=reading(called, scope),
                retry_on=retry_on,
            )
        )

    return register


def checked_retry_on(rule: Any) -> RetryOn | None:
    """Classes come back as a tuple."""
    if rule is None or (callable(rule) and not isinstance(rule, type)):
        return rule
    classes = tuple(rule) if isinstance(rule, list | tuple | set) else (rule,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError(f"retry_on is exception classes, or a function of the exception, not {rule!r:.80}.")
    return classes
