"""The ordinary parameters of a task or a workflow function: its arguments and result, to stored values and back."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property, lru_cache, partial
from inspect import Parameter
from string import Formatter
from typing import Any

from pydantic import PydanticUserError, ValidationError

from queuety_async.definition.callables import Function, always_passed, innermost, layers, signature_of
from queuety_async.definition.namespace import Namespace
from queuety_async.errors import InvalidPayload
from queuety_async.values import (
    Capacity,
    Codec,
    Encoded,
    decode,
    decode_mapping,
    encode,
    encode_mapping,
    explain,
    fingerprint,
    join,
    mentions_model,
    unset,
)
from queuety_async.values.sharing import SharedState, own_copy

_SIMPLE = (int, str, float, bool, type(None))
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Typed:
    """The way for one annotation's values."""

    def __init__(self, annotation: Any, label: str, scope: Mapping[str, Any] | None = None) -> None:
        self._label = label
        self._annotation = annotation
        self.has_models = mentions_model(annotation)
        try:
            self.codec = None if annotation in (Any, object) else Codec(annotation, scope, binary=True)
        except (NameError, PydanticUserError) as error:
            raise TypeError(
                f"{label[0].upper()}{label[1:]} cannot be stored as {inspect.formatannotation(annotation)}. "
                "Use a type that pydantic can read from JSON, or pass an id and look the object up in the task."
            ) from error

    def encode(self, value: object, capacity: Capacity) -> bytes:
        if self.codec is None or (type(value) is self._annotation and type(value) in _SIMPLE):
            return encode(value, self._label, capacity)
        return self.codec.encode(value, self._label, capacity)

    def decode(self, encoded: bytes) -> Any:
        try:
            return self.codec.decode(encoded) if self.codec else decode(encoded)
        except ValidationError as error:
            raise InvalidPayload(
                f"{self._label[0].upper()}{self._label[1:]} does not fit its annotation: {explain(error)}."
            ) from None


class Parameters:
    """It offers the runtime what `Signature` does for a handler."""

    wants_context = streams = False
    required = 0

    def __init__(self, function: Function, scope: Mapping[str, Any]) -> None:
        written = innermost(function)
        if inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written):
            raise TypeError("A generator has no result. Return a value, and stream with Context.current().emit(...).")
        self._name = getattr(function, "__name__", type(function).__name__)
        self._namespace = Namespace(written, scope)
        self._passed = lru_cache(partial(always_passed, written))
        self._signature = signature_of(function)
        self._parameters = [*self._signature.parameters.values()]
        self._has_models = False
        if self._parameters and self._parameters[0].name in ("self", "cls"):
            raise TypeError(
                "Nothing fills a method's first parameter. Register it once it is bound, or use a function."
            )
        self.is_async = any(map(inspect.iscoroutinefunction, layers(function)))
        self._rest = next((each.name for each in self._parameters if each.kind is Parameter.VAR_KEYWORD), None)
        self._names = [*self._signature.parameters]
        self._is_plain = all(each.kind is Parameter.POSITIONAL_OR_KEYWORD for each in self._parameters)
        self._types: dict[str, Typed] = {}
        """Filled as arguments are given: a parameter that keeps its default may have any type at all."""

    def _type(self, name: str) -> Typed:
        if typed := self._types.get(name):
            return typed
        parameter = self._signature.parameters.get(name) or self._signature.parameters[self._rest or name]
        annotation = self._namespace.resolve(parameter.annotation)
        if parameter.kind is Parameter.VAR_POSITIONAL and annotation is not Any:
            annotation = tuple[annotation, ...]  # type: ignore[valid-type]
        typed = self._types.get(parameter.name) or Typed(
            annotation, f"the argument {parameter.name!r} of {self._name}", self._namespace.locals
        )
        self._has_models |= typed.has_models
        return self._types.setdefault(parameter.name, typed)

    @cached_property
    def result(self) -> Typed:
        annotation = self._namespace.resolve(self._signature.return_annotation)
        never = str(annotation).endswith((".NoReturn", ".Never"))
        return Typed(Any if never else annotation, f"the result of {self._name}", self._namespace.locals)

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Raises `TypeError` for a call that does not fit."""
        if self._is_plain and not kwargs and len(args) == len(self._parameters):
            return dict(zip(self._names, args))  # noqa: B905  # A keyword would double its cost.
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}() {error}") from None
        rest = given.pop(self._rest, {}) if self._rest else {}
        if clashing := (rest.keys() & self._signature.parameters.keys()) - {self._rest}:
            raise TypeError(f"{self._name}() cannot store a keyword argument that is named {min(clashing)!r} too")
        return given | rest

    def encode(self, given: Mapping[str, object], capacity: Capacity) -> Encoded:
        return {name: self._type(name).encode(value, capacity) for name, value in given.items()}

    def digest(self, given: Mapping[str, object], encoded: Encoded) -> str:
        """Of arguments that have models, without the defaults that nobody set; else nothing."""
        if not self._has_models:
            return ""
        types = {name: typed.codec for name in given if (typed := self._type(name)).has_models and typed.codec}
        if not types:
            return ""
        return fingerprint(
            join(encoded | {name: codec.without_defaults(given[name]) for name, codec in types.items()})
        )[:32]

    def from_payload(self, payload: object, capacity: Capacity) -> Mapping[str, object]:
        """As `by_name`, for arguments that come as a payload."""
        if not (isinstance(payload, Mapping) and all(isinstance(name, str) for name in payload)):
            payload = decode_mapping(encode_mapping(payload, "the payload", capacity))
        self.refuse_unknown(payload.keys())
        for each in self._parameters:
            if each.default is Parameter.empty and each.kind not in _VARIADIC and each.name not in payload:
                raise TypeError(f"{self._name}() missing a required argument: {each.name!r}")
        return payload

    def refuse_unknown(self, names: AbstractSet[str]) -> None:
        """Older code must not run a call without an argument that newer code gave it."""
        if not self._rest and (unknown := names - self._signature.parameters.keys()):
            raise TypeError(f"{self._name}() got an unexpected keyword argument {min(unknown)!r}")

    def with_defaults_for(self, template: str | None, arguments: Encoded, capacity: Capacity) -> Encoded:
        """Adds the defaults that a concurrency group names, which are needed before any worker has the call."""
        if not template:
            return arguments
        named = {name for _, name, _, _ in Formatter().parse(template)} - arguments.keys()
        left = (each for each in self._parameters if each.name in named and each.default is not Parameter.empty)
        return arguments | self.encode({each.name: each.default for each in left}, capacity)

    def bind(
        self, state: Mapping[str, bytes], extra: Sequence[bytes] = (), context: object = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """Parameters are filled by name. An item, an index or an error goes to the first that are then left."""
        given = state
        if extra:
            left = (each.name for each in self._parameters if each.name not in state)
            state = {**state, **dict(zip(left, extra, strict=False))}
        if self._is_plain and [*state] == self._names and type(given) is not SharedState:
            return [self._type(name).decode(value) for name, value in state.items()], {}
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter in self._parameters:
            name, kind = parameter.name, parameter.kind
            if kind is Parameter.VAR_KEYWORD:
                others = [key for key in state if key == name or key not in self._signature.parameters]
                kwargs |= {key: self._type(key).decode(state[key]) for key in others}
                continue
            if name in given:
                value = own_copy(given, (self, name), name, partial(self._type(name).decode, given[name]))
            elif name in state:
                value = self._type(name).decode(state[name])
            elif (value := () if kind is Parameter.VAR_POSITIONAL else parameter.default) is Parameter.empty:
                raise InvalidPayload(f"Nothing fills the parameter {name!r} of {self._name}. Give it a default.")
            if kind is Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args += value if kind is Parameter.VAR_POSITIONAL else [value]
        return args, kwargs

    def settle(self, value: object, output: Encoded, state: Mapping[str, bytes]) -> list[str]:
        defaults = unset(value, self._passed)
        for key in state.keys() & defaults:
            output.pop(key, None)
        return [key for key in defaults if key in output]
