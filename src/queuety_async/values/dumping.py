"""Turning what is not a JSON value into one. A model becomes the JSON that it reads back."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import typing
from array import array
from collections import UserList, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Set, ValuesView
from datetime import date, datetime, time
from enum import Enum
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter, ValidationError
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import to_json, to_jsonable_python

from queuety_async.values.fields import CLASSES_KEPT, layout
from queuety_async.values.hints import adapter_for, is_model
from queuety_async.values.sizing import SAME_KEYS, SCALARS, check_model, is_unordered, set_order
from queuety_async.values.zones import Zoned, with_zone

_LISTS = (list, tuple, Set, deque, ValuesView, range, array, UserList)
_BYTES = (bytes, bytearray, memoryview)
_ALWAYS_FIT = SCALARS - {float}
_NO_BYTES = "bytes are not JSON; encode them as text, use a Base64Bytes field or keep them in an artifact"


@dataclasses.dataclass
class Typed:
    """A value to be dumped as an annotation says."""

    value: object
    adapter: TypeAdapter[Any]


def _refuse_unfit(value: object) -> None:
    if hasattr(value, "get_secret_value"):
        raise TypeError(f"{type(value).__name__} is a secret; pass secrets to handlers through deps")
    if isinstance(value, _BYTES):
        raise TypeError(_NO_BYTES)
    if isinstance(value, Awaitable):
        raise TypeError("it is an awaitable; an `await` is missing")
    if isinstance(value, Iterator):
        raise TypeError("an iterator is not JSON; make it a list")


def plain(value: Any, most: int) -> object:
    """One step towards JSON's types. Raises `TypeError` or `ValueError` for what has no faithful form."""
    _refuse_unfit(value)
    kind: Any = type(value)
    if isinstance(value, BaseModel):
        return _dump(value, kind.model_dump, kind.model_validate_json, most)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime | time):
        return with_zone(value.isoformat(), value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, _LISTS):
        if len(value) > most:
            raise OverflowError
        return list(value)
    if kind is Typed:
        return _dump_typed(value.value, value.adapter, most)
    if hasattr(kind, "__dataclass_fields__"):
        adapter = _adapter(kind)
        return _dump(value, adapter.dump_python, adapter.validate_json, most) if adapter else _attributes(value)
    if isinstance(value, ZoneInfo) and value.key:
        return value.key
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        return _from_numpy(value, most)
    return to_jsonable_python(value)


def _from_numpy(value: Any, most: int) -> object:
    if value.size > most:
        raise OverflowError
    if value.dtype.kind == "M":  # `tolist` would turn the finer units into bare numbers.
        if (value != value).any():
            raise ValueError("NaT is not JSON")
        return value.astype(str).tolist()
    if value.dtype.kind not in "biufUTO" or value.dtype.char == "g":
        raise TypeError(f"numpy's {value.dtype} has no exact form in JSON")
    return value.tolist()


def _attributes(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _is_annotated(hint: object) -> bool:
    return typing.get_origin(hint) is Annotated or any(map(_is_annotated, typing.get_args(hint)))


@functools.lru_cache(CLASSES_KEPT)
def _adapter(kind: Any) -> TypeAdapter[Any] | None:
    """Only for a dataclass that says something to pydantic. Any other is stored as its attributes are."""
    try:
        if is_pydantic_dataclass(kind) or any(
            map(_is_annotated, typing.get_type_hints(kind, include_extras=True).values())
        ):
            return adapter_for(kind)
    except (NameError, PydanticUserError):
        pass  # Then pydantic cannot read it back either.
    return None


def _dump_typed(value: object, adapter: TypeAdapter[Any], most: int) -> object:
    dumped = _dump(value, adapter.dump_python, adapter.validate_json, most)
    try:
        adapter.validate_json(to_json(dumped), by_name=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([*map(str, first["loc"]), first["msg"]])) from None
    return dumped


def _dump(model: object, method: Callable[..., object], read: Callable[..., object], most: int) -> object:
    check_model(model, most)
    dump = functools.partial(method, by_alias=True, round_trip=True, polymorphic_serialization=True, warnings=False)

    def as_json(include: set[str] | None = None) -> tuple[object, bool]:
        """The dump, and whether only reading it back can show that it is faithful."""
        try:
            doubtful = _screen(dump(model, include=include))
        except RecursionError:
            raise ValueError("it contains itself, or nests too deeply") from None
        except TypeError as error:
            if "unhashable" not in str(error):  # Python mode cannot dump a set of models.
                raise
            doubtful = True
        try:
            return dump(model, include=include, mode="json", fallback=lambda value: plain(value, most)), doubtful
        except UnicodeDecodeError:
            raise TypeError(_NO_BYTES) from None

    try:
        dumped, doubtful = as_json()
    except (TypeError, ValueError) as error:
        raise ValueError(_blame(model, as_json, "") or str(error)) from None
    dumped = _arrange(model, dumped)
    if doubtful:
        with contextlib.suppress(TypeError, ValueError):
            again = read(to_json(dumped), by_name=True)
            if again == model or dump(again) == dump(model):
                return dumped
        cause = f"it would not read back the same ({_NO_BYTES})"
        raise ValueError(_blame(model, as_json, cause) or cause)
    return dumped


def _screen(value: object) -> bool:
    """Refuse, in a Python-mode dump, what JSON mode would mask, merge, exhaust or turn into null. True for bytes."""
    members: Any = ()
    if isinstance(value, _BYTES):
        return True
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("NaN and infinity are not JSON")
    elif isinstance(value, Mapping):
        members = value.values()
        if not {str}.issuperset(map(type, value)):
            _screen_keys(value)
            members = [*value, *members]
    elif isinstance(value, _LISTS):
        members = value
    else:
        _refuse_unfit(value)
    return True in [_screen(member) for member in members if type(member) not in _ALWAYS_FIT]


def _screen_keys(mapping: Mapping[Any, Any]) -> None:
    for key in mapping:
        if isinstance(key, _LISTS):
            raise TypeError(f"a {type(key).__name__} cannot be a key in JSON")
    if len(to_jsonable_python(dict.fromkeys(mapping), serialize_unknown=True)) < len(mapping):
        raise ValueError(SAME_KEYS)


def _blame(model: object, dump: Callable[[set[str]], tuple[object, bool]], doubt: str) -> str | None:
    """The first field that cannot be dumped, or that is in doubt, and why."""
    if isinstance(model, RootModel) or not is_model(type(model)):
        return None
    for name in dict(model) if isinstance(model, BaseModel) else _attributes(model):
        try:
            cause = doubt if dump({name})[1] else ""
        except (TypeError, ValueError) as error:
            cause = str(error)
        if cause:
            return f"field {name!r} of {type(model).__name__}: {cause}"
    return None


def _arrange(value: Any, dumped: Any) -> Any:
    """Finish pydantic's dump: each field under the key that its model reads, sets in order, and times with zones."""
    if type(value) in SCALARS:
        return dumped
    if isinstance(value, RootModel):
        return _arrange(value.root, dumped)
    if isinstance(dumped, str):
        if isinstance(value, datetime | time):
            return with_zone(dumped, value)
        return value if type(value) is Zoned and value == dumped else dumped
    if isinstance(dumped, list) and isinstance(value, _LISTS):
        if len(value) == len(dumped) and not SCALARS.issuperset(map(type, value)):
            dumped = [*map(_arrange, value, dumped)]
        return sorted(dumped, key=set_order) if is_unordered(value) else dumped
    if not isinstance(dumped, dict):
        return dumped
    kind: Any = type(value)
    if is_model(kind):
        members, names = dict(getattr(value, "__pydantic_extra__", None) or {}), {}
        for keys in layout(kind):
            members[keys.dumped], names[keys.dumped] = getattr(value, keys.name, None), keys.stored
        return {names.get(key, key): _arrange(members.get(key), each) for key, each in dumped.items()}
    if not isinstance(value, Mapping):
        return dumped
    if len(value) != len(dumped) or value.keys() == dumped.keys():
        return {key: _arrange(value.get(key), each) for key, each in dumped.items()}
    pairs = zip(value.items(), dumped.items(), strict=True)
    return {_arrange(key, text): _arrange(member, each) for (key, member), (text, each) in pairs}
