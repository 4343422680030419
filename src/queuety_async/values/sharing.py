"""Decoding a long list once for all the branches of a fan-out, while each still gets a copy of its own.

A branch's copy begins with the shared items in it, and replaces each with its own as it is read. Anything but reading
a few by index decodes the whole list after all.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, SupportsIndex

LARGE: Final = 4096
"""Bytes. Anything smaller is decoded faster than it is copied."""
_READ_SINGLY = 16
_NEEDING_ALL = (
    "__add__ __delitem__ __iadd__ __imul__ __iter__ __mul__ __reversed__ __rmul__ __setitem__ "
    "append clear copy extend insert pop remove reverse sort"
)


class SharedState(dict[str, bytes]):
    """A state, with what has been decoded from it."""

    def __init__(self, state: Mapping[str, bytes]) -> None:
        super().__init__(state)
        self.decoded: dict[object, tuple[Any, dict[str | None, list[Any]]]] = {}


class _OwnList(list[Any]):
    __slots__ = ("_decode", "_read")

    def __init__(self, shared: Iterable[Any] = (), decode: Callable[[], list[Any]] | None = None) -> None:
        super().__init__(shared)
        self._decode = decode
        self._read: dict[int, Any] = {}

    def own_all(self) -> None:
        if decode := self._decode:
            items = decode()
            for index, item in self._read.items():
                items[index] = item
            list.__setitem__(self, slice(None), items)
            self._decode = None

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        found = super().__getitem__(index)
        if self._decode is None:
            return found
        places = range(len(self))
        wanted = places[index] if isinstance(index, slice) else [places[index]]
        if len(wanted) + len(self._read) > _READ_SINGLY:
            self.own_all()
            wanted = []
        for place in wanted:
            if place not in self._read:
                self._read[place] = copy.deepcopy(super().__getitem__(place))
                list.__setitem__(self, place, self._read[place])
        return super().__getitem__(index)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + [*self]  # noqa: RUF005 (it must refuse what a list would)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, ([*self],)


def _owning_all(name: str) -> Callable[..., Any]:
    def method(self: _OwnList, *args: Any, **kwargs: Any) -> Any:
        self.own_all()
        return getattr(list, name)(self, *args, **kwargs)

    return method


for _name in _NEEDING_ALL.split():
    setattr(_OwnList, _name, _owning_all(_name))


def _part(value: Any, key: str | None) -> Any:
    return value if key is None else value.get(key) if isinstance(value, dict) else getattr(value, key, None)


def _is_same_each_time(value: Any) -> bool:
    """A field that nobody set may be filled with a new id or the time."""
    fields = [*getattr(value, "__dataclass_fields__", {}).items(), *getattr(type(value), "model_fields", {}).items()]
    given = getattr(value, "model_fields_set", ())
    factories = [field.default_factory for name, field in fields if name not in given]
    private = getattr(value, "__pydantic_private__", None)
    return not private and all(each in (list, dict, set) or not callable(each) for each in factories)


def own_copy(state: Mapping[str, bytes], reader: object, keys: str | Iterable[str], decode: Callable[[], Any]) -> Any:
    """What `decode` gives, which is the value of one key, or an object with an attribute for each of several."""
    if not isinstance(state, SharedState):
        return decode()
    if (known := state.decoded.get(reader)) is None:
        value = decode()
        large = [key for key in ([keys] if isinstance(keys, str) else keys) if len(state.get(key, b"")) >= LARGE]
        lists = {part: _part(value, part) for part in ([None] * len(large) if isinstance(keys, str) else large)}
        worth_it = lists and all(type(each) is list for each in lists.values()) and _is_same_each_time(value)
        state.decoded[reader] = known = (value, lists) if worth_it else (None, {})
        if not worth_it:
            return value
    value, lists = known
    if not lists:
        return decode()
    again = functools.cache(decode)
    own = {id(shared): _OwnList(shared, functools.partial(_part_of, again, key)) for key, shared in lists.items()}
    try:
        copy.deepcopy([shared[:1] for shared in lists.values()])
        return copy.deepcopy(value, own)
    except Exception:  # Not every type that pydantic can make can be copied.
        state.decoded[reader] = None, {}
        return decode()


def _part_of(decode: Callable[[], Any], key: str | None) -> Any:
    return _part(decode(), key)
