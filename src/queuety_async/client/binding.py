"""How a call of `Queuety` finds its engine: on an instance, on the class, or in the thread of a handler."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
from collections.abc import Callable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from queuety_async.definition.arguments import NAME, check
from queuety_async.definition.draft import Draft
from queuety_async.errors import NonRetryable, NotDurable, NotRunning
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.functions.loop import BodyLoop
from queuety_async.runtime.handlers.attempt import CURRENT
from queuety_async.runtime.handlers.concurrency import IN_THREAD
from queuety_async.runtime.handlers.threads import from_here
from queuety_async.runtime.handlers.unpaid import costs_nothing

P = ParamSpec("P")
R = TypeVar("R")
D = TypeVar("D", bound=Draft)

STARTED: dict[object, Engine] = {}
"""The runtimes that class-level calls choose from."""


def usable(engine: Engine | None) -> Engine:
    """A runtime's engine, if it can be called from here and now."""
    if engine is None or engine.closed:
        if engine and engine.writer.halted:
            raise engine.writer.halted.with_traceback(None)
        raise NotRunning("This Queuety is not started. Use `async with q:`, `await q.start()` or its lifespan.")
    if engine.pid != os.getpid():
        raise NotRunning("This Queuety was started before a fork. Start one in each process, after forking.")
    if engine.loop is not asyncio.get_running_loop():
        if isinstance(asyncio.get_running_loop(), BodyLoop):
            raise NotDurable(
                "A workflow function cannot call the runtime, because it is replayed. Use a task's or a workflow's "
                "own dispatch and the methods of its Run, or move that line into a @task."
            )
        raise NotRunning("This Queuety runs on another event loop. Call it there: asyncio.run_coroutine_threadsafe.")
    return engine


def current_runtime() -> Any:
    """The runtime running the current handler, else the only started one."""
    if (attempt := CURRENT.get()) is not None:
        return attempt.process.owner
    live = [runtime for runtime, engine in STARTED.copy().items() if not engine.closed]
    if len(live) == 1:
        return live[0]
    if live:
        raise NotRunning(
            f"{len(live)} Queuety runtimes are started, so call this on the one you mean: q.dispatch(...)."
        )
    raise NotRunning(
        "No Queuety runtime is started. Wrap the program in `async with Queuety(...):` or use its lifespan."
    )


def in_any_handler(method: Callable[P, R]) -> Callable[P, R]:
    """For an async method, whose coroutine a plain `def` handler could only drop."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        result: Any = method(*args, **kwargs)
        if IN_THREAD.get() and (attempt := CURRENT.get()) and inspect.iscoroutine(result):
            result = from_here(attempt.process.loop, result)
        return cast(R, result)

    return call


class also_on_class(Generic[P, R]):
    """A method that, looked up on the class, uses `current_runtime()` at the time of the call.

    In the thread of a plain `def` handler, the call itself waits and returns the result, as those of `ctx` do.
    """

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self._method = in_any_handler(method)

        @functools.wraps(method)
        def on_current(_: object, /, *args: P.args, **kwargs: P.kwargs) -> R:
            result: R = getattr(current_runtime(), method.__name__)(*args, **kwargs)
            return result

        self._on_current = on_current

    def __get__(self, instance: object, owner: type) -> Callable[P, R]:
        return MethodType(self._on_current, owner) if instance is None else MethodType(self._method, instance)


def delegate(function: Callable[Concatenate[Engine, P], R]) -> also_on_class[P, R]:
    """A function of an engine as a method of its runtime."""
    call: Callable[..., Any] = function

    def plain(runtime: Any, /, *args: Any, **kwargs: Any) -> Any:
        if IN_THREAD.get() and not asyncio._get_running_loop():
            raise NonRetryable(f"A plain def runs in a thread, where {call.__name__} cannot work. Make it `async def`.")
        return call(usable(runtime._started), *args, **kwargs)

    # The engine is looked up once awaited: another thread may make the coroutine, for `run_coroutine_threadsafe`.
    async def awaited(runtime: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await call(usable(runtime._started), *args, **kwargs)

    method: Any = costs_nothing(awaited) if inspect.iscoroutinefunction(function) else plain
    return also_on_class(functools.wraps(function)(method))


class factory(Generic[D]):
    """Begins a builder. One made on an instance dispatches there; one made on the class, to `current_runtime()`."""

    def __init__(self, builder: type[D]) -> None:
        self._builder = builder

    def __get__(self, instance: Any, owner: type) -> Callable[[str], D]:
        def dispatch(*args: Any, **options: Any) -> Any:
            return (current_runtime() if instance is None else instance).dispatch(*args, **options)

        def begin(name: str) -> D:
            return self._builder(check(NAME, name, "name"), dispatch)

        return begin


class Area:
    """A group of methods under one attribute of a runtime, such as `q.queues`."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime

    @property
    def _engine(self) -> Engine:
        return usable(self._runtime._started)
