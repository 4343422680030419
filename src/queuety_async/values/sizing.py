"""Measuring a value before it is encoded. One that repeats an object can be tiny in memory and gigabytes as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import pickle
from collections.abc import Callable, ItemsView, KeysView, Set
from typing import Any, NoReturn

from pydantic import BaseModel

from queuety_async.values.zones import Zoned

_PICKLE_RATIO, _PICKLE_FRAME = 3, 16
"""A pickle takes at most this many times the bytes of JSON, and this many more."""
_ROOM_FOR_MODELS = 2**20
SCALARS = frozenset({str, int, float, bool, type(None)})
SAME_KEYS = "two of its keys are the same as JSON strings, as 1 and '1' are"


class _Gauge:
    """A file that keeps nothing, and raises once too much is written to it."""

    __slots__ = ("room",)
    room: int

    def write(self, data: bytes) -> None:
        self.room -= len(data)
        if self.room < 0:
            raise OverflowError


class _BuiltInsOnly(pickle.Pickler):
    __slots__ = ()

    def reducer_override(self, value: object) -> NoReturn:
        raise ValueError


class _Fields(pickle.Pickler):
    __slots__ = ()

    def reducer_override(self, value: object) -> Any:
        if value is tuple:  # Which the reductions below name.
            return NotImplemented
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return tuple, ([getattr(value, field.name, None) for field in dataclasses.fields(value)],)
        if not isinstance(value, BaseModel):
            return tuple, ()
        fields = type(value).__pydantic_fields__
        kept = [item for name, item in vars(value).items() if name in fields and not fields[name].exclude]
        return tuple, (kept, value.__pydantic_extra__)


def _stream(kind: type[pickle.Pickler], value: object, most: int) -> None:
    """pickle is the one fast encoder that streams. Without its memo, it writes an object as often as JSON would."""
    gauge = _Gauge()
    gauge.room = _PICKLE_RATIO * most + _PICKLE_FRAME
    pickler = kind(gauge, 4)
    pickler.fast = True
    pickler.dump(value)


def check_model(model: object, most: int) -> None:
    """Raise `OverflowError` before dumping copies out what the fields repeat. Only roughly, as serializers may vary."""
    is_closed = isinstance(model, BaseModel) and not model.__pydantic_extra__
    if is_closed and SCALARS.issuperset(map(type, vars(model).values())):
        return
    with contextlib.suppress(ValueError, RecursionError):  # A cycle, which dumping names.
        _stream(_Fields, model, max(most, _ROOM_FOR_MODELS))


def check_built_in(value: object, most: int) -> None:
    """Raise `OverflowError` if the value is plainly past `most` bytes, and `ValueError` if it needs converting."""
    if type(value) is str:
        if len(value) > most:
            raise OverflowError
    elif type(value) not in SCALARS:
        _stream(_BuiltInsOnly, value, most)


def is_unordered(value: object) -> bool:
    return isinstance(value, Set) and not isinstance(value, KeysView | ItemsView)


def set_order(member: object) -> tuple[int, Any]:
    """Where a set's member goes, so that equal sets are stored alike under any hash seed."""
    if isinstance(member, int | float):
        return 0, member
    return (1, member) if isinstance(member, str) else (2, json.dumps(member, sort_keys=True))


def converted(value: object, most: int, convert: Callable[[object, int], object]) -> object:
    """The value in JSON's types, or `OverflowError` if it is plainly past `most` bytes. Each object is visited once."""
    # The originals are kept too, so that no id is used twice.
    seen: dict[int, tuple[object, tuple[object, int] | None]] = {}

    def visit(value: Any) -> tuple[object, int]:
        if isinstance(value, str):
            return value.tagged() if type(value) is Zoned else value, len(value) + 2
        if isinstance(value, int):
            return value, value.bit_length() // 4
        if value is None or isinstance(value, float):
            return value, 3
        if known := seen.get(id(value)):
            if known[1] is None:
                raise ValueError("it contains itself")
            return known[1]
        seen[id(value)] = value, None
        if isinstance(value, dict):
            members, size = visit_all(value.values())
            keys = [key if type(key) in SCALARS else visit_key(key) for key in value]
            size += sum([len(key) for key in keys if isinstance(key, str)])
            mapping = dict(zip(keys, members, strict=True))
            if len(mapping) < len(keys):
                raise ValueError(SAME_KEYS)
            result: tuple[object, int] = mapping, size
        elif is_unordered(value):
            members, size = visit_all(value)
            result = sorted(members, key=set_order), size
        else:
            result = visit_all(value) if isinstance(value, list | tuple) else visit(convert(value, most))
        seen[id(value)] = value, result
        return result

    def visit_key(key: object) -> object:
        simple = visit(key)[0]
        if isinstance(simple, list | dict):
            raise TypeError(f"a {type(key).__name__} cannot be a key in JSON")
        return simple

    def visit_all(values: Any) -> tuple[list[object], int]:
        members, total = [], 1
        for member, size in map(visit, values):
            members.append(member)
            total += size + 1
            if total > most:
                raise OverflowError
        return members, total

    try:
        return visit(value)[0]
    finally:
        seen.clear()  # These functions form a cycle, which would keep it until the next collection.
