"""Turning what is not a JSON value into one. A model becomes the JSON that it reads back."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import typing
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, KeysView, Mapping, ValuesView
from datetime import date, time
from enum import Enum
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, PydanticUserError, RootModel, TypeAdapter
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from queuety_async.values.sizing import SAME_KEYS, SCALARS, check_model, converted

_LISTS = (list, tuple, set, frozenset, deque, KeysView, ValuesView)
_ALWAYS_FIT = SCALARS - {float}
_CLASSES_KEPT = 1024


def _refuse_unfit(value: object) -> None:
    if hasattr(value, "get_secret_value"):
        raise TypeError(f"{type(value).__name__} is a secret; pass secrets to handlers through deps")
    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError("bytes are not JSON; encode them as text or keep them in an artifact")
    if isinstance(value, Awaitable):
        raise TypeError("it is an awaitable; an `await` is missing")
    if isinstance(value, Iterator):
        raise TypeError("an iterator is not JSON; make it a list")


def plain(value: Any, most: int) -> object:
    """One step towards JSON's types. Raises `TypeError` or `ValueError` for what has no faithful form."""
    _refuse_unfit(value)
    kind: Any = type(value)
    if isinstance(value, BaseModel):
        return _dump(value, value.model_dump, most)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(typing.cast("list[object]", converted([*value], most, plain)), key=_order)
    if isinstance(value, _LISTS):
        return list(value)
    if hasattr(kind, "__dataclass_fields__"):
        adapter = _adapter(kind)
        return _dump(value, functools.partial(adapter.dump_python, value), most) if adapter else _attributes(value)
    return to_jsonable_python(value)


def _order(member: object) -> tuple[int, Any]:
    """Where a set's member goes, so that equal sets are stored alike under any hash seed."""
    if isinstance(member, int | float):
        return 0, member
    return (1, member) if isinstance(member, str) else (2, json.dumps(member, sort_keys=True))


def _attributes(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _is_annotated(hint: object) -> bool:
    return typing.get_origin(hint) is Annotated or any(map(_is_annotated, typing.get_args(hint)))


@functools.lru_cache(_CLASSES_KEPT)
def _adapter(kind: Any) -> TypeAdapter[Any] | None:
    """Only for a dataclass that says something to pydantic. Any other is stored as its attributes are."""
    try:
        if is_pydantic_dataclass(kind) or any(
            map(_is_annotated, typing.get_type_hints(kind, include_extras=True).values())
        ):
            return TypeAdapter(kind)
    except (NameError, PydanticUserError):
        pass  # Then pydantic cannot read it back either.
    return None


def _dump(model: object, method: Callable[..., object], most: int) -> object:
    check_model(model, most)
    dump = functools.partial(method, by_alias=True, round_trip=True, polymorphic_serialization=True, warnings=False)

    def as_json(include: set[str] | None = None) -> object:
        try:
            _screen(dump(include=include))
        except RecursionError:
            raise ValueError("it contains itself, or nests too deeply") from None
        return dump(include=include, mode="json", fallback=lambda value: plain(value, most))

    try:
        dumped = as_json()
    except (TypeError, ValueError) as error:
        raise ValueError(_blame(model, as_json) or str(error)) from None
    _arrange(model, dumped)
    return dumped


def _screen(value: object) -> None:
    """Refuse, in a Python-mode dump, what JSON mode would mask, decode, merge, exhaust or turn into null."""
    members: Any = ()
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("NaN and infinity are not JSON")
    elif isinstance(value, Mapping):
        members = value.values()
        if not {str}.issuperset(map(type, value)):
            _screen_keys(value)
    elif isinstance(value, _LISTS):
        members = value
    else:
        _refuse_unfit(value)
    for member in members:
        if type(member) not in _ALWAYS_FIT:
            _screen(member)


def _screen_keys(mapping: Mapping[Any, Any]) -> None:
    for key in mapping:
        if isinstance(key, _LISTS):
            raise TypeError(f"a {type(key).__name__} cannot be a key in JSON")
        _screen(key)
    if len(to_jsonable_python(dict.fromkeys(mapping), serialize_unknown=True)) < len(mapping):
        raise ValueError(SAME_KEYS)


def _blame(model: object, dump: Callable[[set[str]], object]) -> str | None:
    """The first field that cannot be dumped, and why."""
    if isinstance(model, RootModel):
        return None
    for name in dict(model) if isinstance(model, BaseModel) else _attributes(model):
        try:
            dump({name})
        except (TypeError, ValueError) as error:
            return f"field {name!r} of {type(model).__name__}: {error}"
    return None


def _key_read(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)


@functools.lru_cache(_CLASSES_KEPT)
def _layout(kind: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The key that pydantic writes each field under; and for those that it reads under another, that one."""
    fields: dict[str, FieldInfo] | None = getattr(kind, "__pydantic_fields__", None)
    if fields is None:
        return {field.name: field.name for field in dataclasses.fields(kind)}, {}
    config = kind.model_config if issubclass(kind, BaseModel) else kind.__pydantic_config__
    by_alias = config.get("validate_by_alias", True)
    written = {name: field.serialization_alias or name for name, field in fields.items() if not field.exclude}
    read = {key: _key_read(name, fields[name]) if by_alias else name for name, key in written.items()}
    return written, {key: other for key, other in read.items() if key != other}


def _arrange(value: Any, dumped: object) -> None:
    """Move each field of each model in the dump to the key that the model reads it from, and sort each set."""
    kind: Any = type(value)
    if isinstance(value, RootModel):
        _arrange(value.root, dumped)
    elif isinstance(value, BaseModel) or hasattr(kind, "__dataclass_fields__"):
        if isinstance(dumped, dict):
            written, moved = _layout(kind)
            for name, key in written.items():
                if isinstance(dumped.get(key), dict | list):
                    _arrange(getattr(value, name, None), dumped[key])
            for key, extra in (getattr(value, "__pydantic_extra__", None) or {}).items():
                _arrange(extra, dumped.get(key))
            if moved:
                renamed = {moved.get(key, key): member for key, member in dumped.items()}
                dumped.clear()
                dumped.update(renamed)
    elif isinstance(value, Mapping) and isinstance(dumped, dict):
        _arrange(value.values(), [*dumped.values()])
    elif isinstance(value, _LISTS) and isinstance(dumped, list):
        if not SCALARS.issuperset(map(type, dumped)):
            for member, its_dump in zip(value, dumped, strict=False):
                _arrange(member, its_dump)
        if isinstance(value, set | frozenset):
            dumped.sort(key=_order)
