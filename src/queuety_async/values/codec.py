"""Storing and reading a value as its annotation says."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema, to_json
from typing_extensions import is_typeddict

from queuety_async.values import zones
from queuety_async.values.capacity import Capacity
from queuety_async.values.dumping import Typed
from queuety_async.values.encoding import encode
from queuety_async.values.hints import adapter_for, bare, is_model

_FOUND: ContextVar[dict[str, zones.Zoned]] = ContextVar("zones")
_BINARY: Any = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
_NOT_SCHEMAS = frozenset(
    {"config", "custom_error_context", "default", "expected", "members", "metadata", "serialization"}
)


class Codec:
    """One annotation's way to bytes and back. Raises `PydanticUserError` or `NameError` if there is none."""

    def __init__(self, annotation: Any, scope: Mapping[str, Any] | None = None, *, binary: bool = False) -> None:
        """With `binary`, `bytes` outside any model are stored in base64."""
        kind = get_origin(bare(annotation)) or bare(annotation)
        self._config: Any = _BINARY if binary and not (is_model(kind) or is_typeddict(kind)) else None
        self._adapter = adapter_for(annotation, scope, self._config)
        self._schema = _rewrite(self._adapter.core_schema, _keep_other_keys, "model")
        self._validator = SchemaValidator(self._schema, self._config)

    @cached_property
    def _zone_validator(self) -> SchemaValidator:
        # A model's own, prebuilt validator would pass over the changes inside it.
        return SchemaValidator(_rewrite(self._schema, _read_zones), self._config, _use_prebuilt=False)

    def encode(self, value: object, label: str, capacity: Capacity, key: str | None = None) -> bytes:
        """Encode with the annotation's serializers. Raises `InvalidPayload` unless the result can be decoded."""
        return encode(Typed(value, self._adapter), label, capacity, key)

    def without_defaults(self, value: object) -> bytes:
        """For comparing: the value as JSON, less the fields of its models that nobody set."""
        return to_json(
            _sorting_sets(self._adapter.dump_python(value, exclude_unset=True, warnings=False)),
            bytes_mode="base64",
            fallback=str,
        )

    def decode(self, encoded: bytes) -> Any:
        """Raises pydantic's `ValidationError` if the value does not fit."""
        if b"\t" not in encoded:
            return self._validator.validate_json(encoded, by_name=True)
        encoded, found = zones.read(encoded)
        token = _FOUND.set(found)
        try:
            return self._zone_validator.validate_json(encoded, by_name=True)
        finally:
            _FOUND.reset(token)


def _sorting_sets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorting_sets(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_sorting_sets, value), key=repr)
    return [*map(_sorting_sets, value)] if isinstance(value, list | tuple) else value


def explain(error: ValidationError) -> str:
    """The first few problems on one line, each with its field and without the offending value."""
    problems: dict[str, list[str]] = {}
    for problem in error.errors()[:4]:
        # Each member of a union reports under the name of its schema, which tells a caller nothing.
        field = ".".join(str(part) for part in problem["loc"] if not str(part).endswith("]"))
        message = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
        problems.setdefault(field, []).append(message.replace("valid tuple", "list").replace("Tuple", "List"))
    return "; ".join(
        field + ": " * bool(field) + ", or ".join([first, *(other.removeprefix("Input should be ") for other in rest)])
        for field, (first, *rest) in problems.items()
    )


def _rewrite(part: Any, change: Callable[[Any], Any], spared: str = "") -> Any:
    """A copy of a pydantic-core schema, with `change` applied to each schema in it outside the `spared` type."""
    if type(part) in (list, tuple):
        return type(part)(_rewrite(member, change, spared) for member in part)
    if type(part) is not dict or part.get("type") == spared:
        return part
    is_schema = isinstance(part.get("type"), str)
    copy = {
        key: each if is_schema and key in _NOT_SCHEMAS else _rewrite(each, change, spared) for key, each in part.items()
    }
    return change(copy) if is_schema else copy


def _keep_other_keys(schema: Any) -> Any:
    """A `TypedDict` is the dict that was stored, so one that is passed on must not have lost keys."""
    if schema["type"] == "typed-dict" and schema.get("extra_behavior") in (None, "ignore"):
        schema["extra_behavior"] = "allow"
    return schema


def _moment(text: object) -> object:
    if not isinstance(text, str) or text not in _FOUND.get():
        raise ValueError("it has no named zone")
    return _FOUND.get()[text].moment()


def _read_zones(schema: Any) -> Any:
    if schema["type"] in ("datetime", "time"):
        ref = schema.pop("ref", None)
        # A union, because a string that has passed through a function no longer counts as JSON to a strict model.
        choices = [core_schema.no_info_before_validator_function(_moment, schema), schema]
        return core_schema.union_schema([*choices], mode="left_to_right", ref=ref)
    if schema["type"] in ("any", "str"):
        ref = schema.pop("ref", None)
        return core_schema.no_info_after_validator_function(
            lambda value: zones.restore(value, _FOUND.get()), schema, ref=ref
        )
    return schema
