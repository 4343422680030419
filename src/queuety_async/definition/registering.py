"""`@handler`, and the checks that it shares with `@task` and `@workflow`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from queuety_async.definition.arguments import COUNT, NAME, Backoff, Duration, build, check, only
from queuety_async.definition.callables import Function
from queuety_async.definition.handlers import CallOptions, Handler, Middleware, RetryOn, Source, add, registered
from queuety_async.definition.parameters import Parameters
from queuety_async.definition.signature import Signature
from queuety_async.definition.steps import Call

F = TypeVar("F", bound=Function)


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
    process: bool = False,
) -> Callable[[F], F]: ...
def handler(function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
    """Register a function so that workflows and jobs can run it. It stays callable as written.

    A crash may run a handler again, but only one of its results is ever committed.

    `name` defaults to the function's `__qualname__`; `aliases` are former names that stored runs may
    still use. `concurrency_limit` bounds simultaneous calls across all processes, per `concurrency_group`
    if there is one; `rate_limit=(n, seconds)` bounds starts likewise. `on_failure` is a handler that runs
    when this one, dispatched as a job, has failed for good. With `retry_on`, any other exception fails at once.
    `process=True` runs a plain `def` in a child process, which a timeout or a cancel kills.
    """
    register = registrar("handler", Signature, **options)

    def decorate(target: F) -> F:
        register(target)
        return target

    return decorate if function is None else decorate(function)


def import_name(module: str, namespace: Mapping[str, Any]) -> str:
    """A script has the name of the module that importing it would give."""
    if module not in ("__main__", "__mp_main__"):
        return module
    spec, file = namespace.get("__spec__"), namespace.get("__file__")
    return spec.name if spec else inspect.getmodulename(file or "") or module


def _full_name(function: Any) -> str:
    return f"{import_name(function.__module__, getattr(function, '__globals__', {}))}.{function.__qualname__}"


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
    process: bool = False,
    transaction: Any = None,
    suffix: str = "",
    **options: Any,
) -> Callable[[Any], Handler]:
    """Check the options of the decorator that is calling, and return what registers its function."""
    own = ("middleware", "on_failure", "retry_on", "process", *(["transaction"] if label == "task" else []))
    only(options, ("name", "aliases", *CallOptions.__annotations__, *own), f"{label} option")
    takes_state = reading is Signature
    retry_on = checked_retry_on(retry_on)
    if isinstance(aliases, str):
        raise TypeError("aliases is a list of names, not one string.")
    if name is not None:
        check(NAME, name, "handler name")
    middleware = checked_middleware(middleware)
    if not isinstance(process, bool):
        raise TypeError(f"process is True or False, not {process!r}. Queuety(processes=...) says how many.")
    if cost_units is not None and (takes_state or cost_units):
        check(COUNT, cost_units, "handler cost_units (only a step may cost 0)")
    # Postponed annotations may name models that are local to the function applying the decorator.
    caller = sys._getframe(2)
    callers = [frame.f_code for frame in (caller, caller.f_back) if frame]
    scope = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
    applied_in = caller.f_globals.get("__name__", "")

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
        full_name = name or (named.__qualname__ if takes_state else _full_name(named))
        signature = reading(called, scope)
        return add(
            Handler(
                function=called,
                call=build(
                    Call,
                    f"{label} option",
                    handler=full_name + suffix,
                    cost_units=cost_units or int(takes_state),
                    inherited=tuple(CallOptions.__annotations__),
                    **options,
                ),
                step_name=name or named.__name__,
                source=Source(called, callers),
                costed=cost_units is not None,
                aliases=tuple(check(NAME, alias, "alias") + suffix for alias in aliases),
                middleware=tuple(middleware),
                on_failure=registered(on_failure, ("state", "error")) if on_failure else None,
                signature=signature,
                modules=_for_a_child(named, signature, applied_in) if process else (),
                transaction=None if transaction is None else _checked_maker(transaction, named, signature, process),
                retry_on=retry_on,
            )
        )

    return register


def _for_a_child(function: Any, signature: Signature | Parameters, applied_in: str) -> tuple[str, ...]:
    if signature.is_async or signature.streams:
        raise TypeError("process=True takes a plain def. Inside one, asyncio.run(...) runs async code.")
    if signature.wants_context:
        raise TypeError("A function with process=True has no Context. Remove its parameter ctx.")
    if "<locals>" in getattr(function, "__qualname__", ""):
        raise TypeError("A child process imports a function with process=True, so define it at the top of a module.")
    return tuple(dict.fromkeys(filter(None, (getattr(function, "__module__", None), applied_in))))


def checked_middleware(middleware: Any) -> tuple[Middleware, ...]:
    if not isinstance(middleware, Iterable) or not all(map(callable, listed := tuple(middleware))):
        raise TypeError("middleware is a list of `async def middleware(ctx, call_next)` functions.")
    return listed


def _checked_maker(maker: Any, function: Any, signature: Signature | Parameters, process: bool) -> Any:
    if not isinstance(signature, Parameters):
        raise TypeError("transaction= is an option of @task.")
    if process or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("transaction= takes a function that returns its result, and runs in the worker's own process.")
    form, wanted = ("an async def", "async_sessionmaker") if signature.is_async else ("a plain def", "sessionmaker")
    if wanted not in (kind.__name__ for kind in type(maker).__mro__):
        raise TypeError(f"For {form}, transaction= takes SQLAlchemy's {wanted}, not {type(maker).__name__}.")
    return maker


def checked_retry_on(rule: Any) -> RetryOn | None:
    """Classes come back as a tuple."""
    if inspect.iscoroutinefunction(rule):
        raise TypeError("The function for retry_on is not awaited. Make it a plain def.")
    if rule is None or (callable(rule) and not isinstance(rule, type)):
        return rule
    classes = tuple(rule) if isinstance(rule, list | tuple | set) else (rule,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError(f"retry_on is exception classes, or a function of the exception, not {rule!r:.80}.")
    return classes
