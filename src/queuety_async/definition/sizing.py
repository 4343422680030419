"""Measuring a value before it is encoded. One that repeats an object can be tiny in memory and gigabytes as JSON."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

_PICKLE_RATIO, _PICKLE_FRAME = 3, 16
"""A pickle takes at most this many times the bytes of JSON, and this many more."""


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


def check_built_in(value: object, most: int) -> None:
    """Raise `OverflowError` if the value is plainly past `most` bytes, and `ValueError` if it needs converting."""
    if type(value) is str:
        if len(value) > most:
            raise OverflowError
    elif value is not None and type(value) not in (bool, float):
        gauge = _Gauge()
        gauge.room = _PICKLE_RATIO * most + _PICKLE_FRAME
        # The one fast encoder that streams. Without its memo, it writes an object as often as JSON would.
        pickler = _BuiltInsOnly(gauge, 4)
        pickler.fast = True
        pickler.dump(value)


def converted(value: object, most: int, convert: Callable[[object], object]) -> object:
    """The value in JSON's types, or `OverflowError` if it is plainly past `most` bytes. Each object is visited once."""
    # The originals are kept too, so that no id is used twice.
    seen: dict[int, tuple[object, tuple[object, int] | None]] = {}

    def visit(value: Any) -> tuple[object, int]:
        if isinstance(value, str):
            return value, len(value) + 2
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
            size += sum([len(key) for key in value if isinstance(key, str)])
            result: tuple[object, int] = dict(zip(value, members, strict=True)), size
        else:
            result = visit_all(value) if isinstance(value, list | tuple) else visit(convert(value))
        seen[id(value)] = value, result
        return result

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
        seen.clear()  # The two functions form a cycle, which would keep it until the next collection.
