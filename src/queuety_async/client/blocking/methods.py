"""How an async method becomes a blocking one."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, cast

from typing_extensions import TypeVar

from queuety_async.client.binding import Area
from queuety_async.client.blocking import calls

P = ParamSpec("P")
R = TypeVar("R")

_WAITS = ("result", "value", "wait_for_status")
_TAKE_MANY = ("dispatch_many", "create_batch", "chain")


class Blocking:
    """Stands for an object of the async client. An async method that is not declared here blocks all the same."""

    _runtime: Any
    _written = "q"
    """What the async object is called in a message."""

    def _counterpart(self, runtime: Any) -> Any:
        raise NotImplementedError

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        calls.refuse_on_loop(f"{self._written}.{name}")
        runtime = self._runtime or calls.default_runtime()
        if name in _TAKE_MANY:
            most = runtime._settings.capacity.items + 1
            args = tuple(_listed(each, most) for each in args)
            kwargs |= {key: _listed(kwargs[key], most) for key in kwargs.keys() & {"target", "payloads", "jobs"}}
        if name in _WAITS:
            timeout = kwargs.pop("timeout", None)
            return calls.wait(runtime, lambda q, left: self._begin(q, name, args, kwargs | {"timeout": left}), timeout)
        return calls.call(runtime, lambda q: self._begin(q, name, args, kwargs))

    def _begin(self, runtime: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        return cast(Awaitable[Any], getattr(self._counterpart(runtime), name)(*args, **kwargs))

    if not TYPE_CHECKING:  # Or a misspelt name would pass a type check.

        def __getattr__(self, name):
            if name.startswith("_") or name in ("start", "stop", "configure", "lifespan", "cleanup_ctx"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            found = getattr(self._counterpart(self._runtime), name)
            if isinstance(found, Area):
                return BlockingArea(self._runtime, name)
            is_async = callable(found) and inspect.iscoroutinefunction(inspect.unwrap(found))
            return functools.partial(self._call, name) if is_async else found


def _listed(value: object, most: int) -> object:
    """A generator or a query set may use the caller's database connection, so it is read on the caller's thread."""
    lazy = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | list | tuple)
    return [*itertools.islice(cast(Iterable[Any], value), most)] if lazy else value


class _Method(Generic[P, R]):
    def __init__(self, original: Callable[..., Any]) -> None:
        name = original.__name__

        def method(owner: Blocking, /, *args: Any, **kwargs: Any) -> Any:
            return owner._call(name, *args, **kwargs)

        method.__name__, method.__doc__ = name, original.__doc__
        self._method = method

    def __get__(self, instance: object, owner: type) -> Callable[P, R]:
        return cast(Callable[P, R], self._method.__get__(instance, owner))


def blocks(method: Callable[P, Coroutine[Any, Any, R]]) -> _Method[P, R]:
    """Declares a method of `Queuety`, with its types."""
    return _Method(method)


def also_blocks(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> _Method[P, R]:
    """Declares a method of an area or of `Run`, with its types."""
    return _Method(method)


class BlockingArea(Blocking):
    def __init__(self, runtime: Any, name: str) -> None:
        self._runtime, self._name, self._written = runtime, name, f"q.{name}"

    def _counterpart(self, runtime: Any) -> Any:
        return getattr(runtime, self._name)
