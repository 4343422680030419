"""A model's fields as keys of a state: where each is written and read, and which of them a step has set."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from queuety_async.values.stored import Encoded, decode

CLASSES_KEPT = 1024


class Keys(NamedTuple):
    name: str
    dumped: str
    """Where pydantic writes the field, by alias."""
    read: tuple[AliasPath, ...]
    """Where it looks for the field, in order."""
    stored: str
    """The first of those places that is a plain key."""


def _keys(name: str, field: FieldInfo, by_alias: bool) -> Keys:
    alias = field.validation_alias if by_alias else None
    choices = [*alias.choices] if isinstance(alias, AliasChoices) else [alias] if alias else []
    paths = [AliasPath(choice) if isinstance(choice, str) else choice for choice in [*choices, name]]
    return Keys(
        name,
        field.serialization_alias or name,
        tuple(paths),
        next(str(path.path[0]) for path in paths if len(path.path) == 1),
    )


@functools.lru_cache(CLASSES_KEPT)
def layout(kind: Any) -> tuple[Keys, ...]:
    """The keys of each field of a model or dataclass."""
    fields: dict[str, FieldInfo] | None = getattr(kind, "__pydantic_fields__", None)
    if fields is None:
        return tuple(_keys(field.name, FieldInfo(), False) for field in dataclasses.fields(kind))
    config = kind.model_config if issubclass(kind, BaseModel) else kind.__pydantic_config__
    return tuple(_keys(name, field, config.get("validate_by_alias", True)) for name, field in fields.items())


def keys_read(kind: Any) -> list[str] | None:
    """The only state keys a model can look at, if that is certain. The others need not be parsed."""
    if not issubclass(kind, BaseModel) or issubclass(kind, RootModel) or kind.__pydantic_custom_init__:
        return None
    if kind.model_config.get("extra") in ("allow", "forbid") or kind.__pydantic_decorators__.model_validators:
        return None
    return [*{str(path.path[0]): None for keys in layout(kind) for path in keys.read}]


@functools.lru_cache(CLASSES_KEPT)
def _aliased(kind: Any) -> list[tuple[Keys, list[str]]]:
    """Each field that goes by several keys, with those that `model_dump` may write and no other field reads."""
    found = []
    for keys in layout(kind):
        if len(keys.read) > 1 or keys.dumped != keys.name:
            taken = {path.path[0] for other in layout(kind) if other is not keys for path in other.read}
            found.append((keys, [key for key in dict.fromkeys((keys.name, keys.dumped)) if key not in taken]))
    return found


def disagreement(kind: Any, state: Mapping[str, bytes]) -> str | None:
    """Why the model cannot be read, if the state has two values for one field. Either might be the newer."""
    for keys, written in _aliased(kind):
        for path in keys.read:
            source = str(path.path[0])
            others = [key for key in written if key != source and key in state]
            if source not in state:
                continue
            if not others:
                break
            value = path.search_dict_for_path({source: decode(state[source])})
            if value is PydanticUndefined:
                continue
            if other := next((key for key in others if decode(state[key]) != value), None):
                return (
                    f"The state has different values under {source!r} and {other!r}, which both stand for the field "
                    f"{keys.name!r} of {kind.__name__}. Return the model itself and not its model_dump(), "
                    "or rename the field if the keys are unrelated."
                )
            break
    return None


def keep_in_step(kind: Any, output: Encoded, state: Mapping[str, bytes], defaults: list[str]) -> None:
    """If the output is a whole model of this kind, write each field under all the keys that the state has for it."""
    if not _aliased(kind) or not all({keys.name, keys.dumped, keys.stored} & output.keys() for keys in layout(kind)):
        return
    for keys, written in _aliased(kind):
        names = [str(path.path[0]) for path in keys.read[:-1] if len(path.path) == 1] + written
        if keys.stored in defaults:
            if any(key in state for key in names):
                output.pop(keys.stored, None)
        elif given := next((key for key in names if key in output), None):
            output.update({key: output[given] for key in names if key in state and key not in output})


def _is_default(model: BaseModel, name: str) -> bool:
    if name in model.model_fields_set:
        return False
    field, value = type(model).__pydantic_fields__[name], getattr(model, name, None)
    if field.default_factory or field.validate_default or model.model_config.get("validate_default"):
        # Another call may give another default, as `uuid4` does. But these cannot have been changed in place.
        if isinstance(value, BaseModel) and all(_is_default(value, inner) for inner in type(value).__pydantic_fields__):
            return True
        if isinstance(value, Hashable) and not isinstance(value, tuple | BaseModel):
            return True
    default = field.get_default(call_default_factory=True, validated_data=vars(model))
    try:
        return bool(value == default)
    except ValueError:  # An array's comparison has no one answer.
        return False


def _equals_default(value: object, field: dataclasses.Field[Any]) -> bool:
    source: Any = field.default if isinstance(field.default, FieldInfo) else field
    default = source.default
    if callable(source.default_factory) and not getattr(source, "default_factory_takes_validated_data", False):
        default = source.default_factory()
    try:
        return type(value) is type(default) and bool(value == default)
    except ValueError:  # An array's comparison has no one answer.
        return False


def unset(value: Any, passed: Callable[[Any], Collection[str]]) -> list[str]:
    """The keys of the fields that only hold their defaults.

    A dataclass keeps no record of what was set, so `passed` names the fields that its class was surely given.
    """
    kind: Any = type(value)
    if isinstance(value, RootModel):
        return unset(value.root, passed)
    if isinstance(value, BaseModel):
        return [keys.stored for keys in layout(kind) if _is_default(value, keys.name)]
    if not dataclasses.is_dataclass(value):
        return []
    same = {field.name for field in dataclasses.fields(value) if _equals_default(getattr(value, field.name), field)}
    return [keys.stored for keys in layout(kind) if keys.name in same and keys.name not in passed(kind)]
