"""Exceptions as stored values: describing one, and making it again without importing or unpickling anything."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, NoReturn, cast

import msgspec
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from queuety_async.definition.handlers import REGISTRY
from queuety_async.definition.registering import import_name
from queuety_async.errors import InvalidPayload, RetryAfter
from queuety_async.values import Capacity, decode, encode, storable

_SMALL = Capacity(value_bytes=65_536)
_CAUSES_NAMED = 5


class _Stored(msgspec.Struct, array_like=True):
    classes: list[str]
    """Its class and that one's bases, nearest first."""
    message: str
    args: list[Any]
    attributes: dict[str, Any]
    members: list[_Stored]


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error itself, or all that a group holds."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def causes(error: BaseException | None, *, context: bool = False) -> list[BaseException]:
    """The error, its members and what they were raised `from`; with `context`, also what they were raised during."""
    found = {} if error is None else {id(error): error}
    queue = [*found.values()]
    for each in queue:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (*members, each.__cause__, each.__context__ if context else None):
            if other is not None and id(other) not in found:
                found[id(other)] = other
                queue.append(other)
    return queue


def put_off_by(error: BaseException) -> BaseException | None:
    """If this is a `RetryAfter` raised in the very `except` block that caught a failure, that failure."""
    caught = error.__context__
    if not (isinstance(error, RetryAfter) and caught and caught.__traceback__):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return caught if frames[-1:] == [caught.__traceback__.tb_frame] else None


def message_of(error: BaseException) -> str:
    """Safe to store. That of a group names its members."""
    try:
        if not isinstance(error, BaseExceptionGroup):
            return storable(str(error))
        named = [*dict.fromkeys(f"{type(each).__name__}: {message_of(each):.500}" for each in leaves(error))]
        more = f"; and {len(named) - _CAUSES_NAMED} more" if len(named) > _CAUSES_NAMED else ""
        return storable(f"{error.message}: {'; '.join(named[:_CAUSES_NAMED])}{more}")
    except Exception:
        return "(the exception could not be printed)"


def class_name(kind: type) -> str:
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return f"{import_name(kind.__module__, namespace)}:{kind.__qualname__}"


def _as_json(value: object) -> list[Any]:
    """The value in a list, which is empty if it cannot be stored."""
    try:
        return [decode(encode(value, "", _SMALL))]
    except InvalidPayload:
        return []


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    """Attributes that `vars` lacks. Those of most built-in classes hold whole objects of the program's."""
    bases = (base for base in kind.__mro__ if base is OSError or base.__module__ != "builtins")
    return {name: each for base in bases for name, each in vars(base).items() if type(each) is MemberDescriptorType}


def _describe(error: BaseException) -> _Stored:
    values = {name: getattr(error, name) for name in _slots(type(error)) if hasattr(error, name)} | vars(error)
    attributes = {name: kept for name, value in values.items() for kept in _as_json(value)}
    args = [each for value in error.args for each in _as_json(value) or [storable(repr(value))]]
    if isinstance(error, ValidationError):
        args = [error.title, [[each["type"], each["msg"], each["loc"]] for each in error.errors()]]
    members = [*map(_describe, error.exceptions)] if isinstance(error, BaseExceptionGroup) else []
    classes = [class_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    return _Stored(classes, message_of(error), args, attributes, members)


def store(error: BaseException) -> bytes:
    return msgspec.json.encode(_describe(error))


class _Rebuilt:
    """Mixed into the original class, whose own methods may need what was not recorded."""

    _queuety_message = ""

    def __str__(self) -> str:
        return self._queuety_message

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This {type(self).__name__} was replayed, and its attribute {name!r} was not recorded.")


@functools.lru_cache(maxsize=256)
def _subclass(kind: type[BaseException], also: type[Exception]) -> Any:
    bases = (_Rebuilt, also) if issubclass(also, kind) else (_Rebuilt, kind, also)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def _loaded(kind: type[BaseException] = BaseException) -> Iterator[type[BaseException]]:
    yield kind
    for each in kind.__subclasses__():
        if not issubclass(each, _Rebuilt):
            yield from _loaded(each)


def _instance(kind: Any, stored: _Stored, known: dict[str, Any]) -> Exception:
    error: Any
    if issubclass(kind, BaseExceptionGroup):
        error = ExceptionGroup.__new__(kind, stored.args[0], [_rebuild(each, known) for each in stored.members])
    elif issubclass(kind, ValidationError):
        title, problems = stored.args
        details = [InitErrorDetails(type=PydanticCustomError(a, b), loc=tuple(c), input=None) for a, b, c in problems]
        error = kind.from_exception_data(title, details)
    else:
        # The class's own constructor may take other arguments than its `args`, or have effects.
        built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        error = built_in.__new__(kind, *stored.args)
        with contextlib.suppress(TypeError):
            built_in.__init__(error, *stored.args)
    vars(error).update(stored.attributes, _queuety_message=stored.message)
    for name, slot in _slots(kind).items():
        if name in stored.attributes:
            with contextlib.suppress(AttributeError, TypeError):  # A class written in C may refuse.
                slot.__set__(error, stored.attributes[name])
    return cast(Exception, error)


def _rebuild(stored: _Stored, known: dict[str, Any], also: Any = Exception) -> Exception:
    for name in stored.classes:
        with contextlib.suppress(Exception):  # The class is not loaded here, or cannot be made: try its base.
            return _instance(_subclass(known[name], also), stored, known)
    return cast(Exception, also(stored.message))


def loaded_classes() -> dict[str, Any]:
    """A class that has moved along with a task is also found in the module that the task's alias names."""
    known = {class_name(kind): kind for kind in _loaded()}
    moves = {
        (alias.rpartition(".")[0], getattr(handler.function, "__module__", None))
        for handler in REGISTRY.values()
        for alias in (each.partition("@")[0] for each in handler.aliases)
    }
    moved = {
        f"{old}:{kind.__qualname__}": kind for old, new in moves for kind in known.values() if kind.__module__ == new
    }
    return moved | known


def rebuild(stored: bytes | str, known: dict[str, Any] | None = None, also: type[Exception] = Exception) -> Exception:
    """An instance of `also` and of the original class, or of its nearest base that this process can make."""
    return _rebuild(msgspec.json.decode(stored, type=_Stored), known or loaded_classes(), also)
