"""What a handler's parameters ask for, and turning stored values into its arguments."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError, RootModel

from queuety_async.definition.callables import (
    POSITIONAL,
    Function,
    always_passed,
    innermost,
    layers,
    parameters,
    values_of,
)
from queuety_async.definition.namespace import Namespace
from queuety_async.definition.state import State
from queuety_async.errors import NonRetryable
from queuety_async.values import (
    Codec,
    Encoded,
    bare,
    decode,
    disagreement,
    is_model,
    join,
    keep_in_step,
    keys_read,
    unset,
)
from queuety_async.values.sharing import own_copy

_MOST_ARGUMENTS = 3


def _alternatives(annotation: Any) -> list[Any]:
    annotation = bare(annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(annotation) for each in _alternatives(member)]
    return [annotation]


def _is_open(annotation: Any) -> bool:
    """Whether it asks for no particular type."""
    return (
        annotation in (Any, object)
        or isinstance(annotation, typing.TypeVar)
        or getattr(annotation, "_is_protocol", False)
    )


def _is_plain_state(annotation: Any) -> bool:
    kind = typing.get_origin(annotation) or annotation
    is_mapping = kind in (dict, Mapping, State) and all(
        each is str or _is_open(each) for each in typing.get_args(annotation)[:1]
    )
    return _is_open(annotation) or (is_mapping and all(map(_is_open, typing.get_args(annotation)[1:])))


def _can_be_state(annotation: Any) -> bool:
    kind = typing.get_origin(annotation) or annotation
    if _is_open(kind) or not isinstance(kind, type):
        return kind is not typing.Literal
    if issubclass(kind, RootModel):
        return any(map(_can_be_state, _alternatives(kind.model_fields["root"].annotation)))
    reads_keys = hasattr(kind, "_fields") or hasattr(kind, "__get_pydantic_core_schema__")
    return issubclass(kind, Mapping) or is_model(kind) or (reads_keys and not issubclass(kind, str | int | float))


class Signature:
    """Raises `TypeError` for a callable that could never be called as a handler is."""

    def __init__(self, function: Function, scope: Mapping[str, Any]) -> None:
        self._namespace = Namespace(innermost(function), scope)
        self._passed = lru_cache(partial(always_passed, innermost(function)))
        given = parameters(function, self._namespace.peek)
        names = [parameter.name for parameter in given if parameter.kind in POSITIONAL]
        self._parameters = values_of(given)
        self.required = sum(parameter.default is Parameter.empty for parameter in self._parameters)
        if rest := next((parameter for parameter in given if parameter.kind is Parameter.VAR_POSITIONAL), None):
            self._parameters += [rest] * (_MOST_ARGUMENTS - len(self._parameters))
        self._codecs: dict[int, Codec] = {}
        """Filled as arguments are given: a parameter that keeps its default may have any type at all."""
        self._context_at = names.index("ctx") if "ctx" in names else None
        self.wants_context = any(parameter.name == "ctx" for parameter in given)

        chain = layers(function)
        written = [layer for layer in chain if type(layer) is types.FunctionType]
        # A plain wrapper most likely returns what the function inside it does. An async one decides for itself.
        decisive = next(
            (each for each in written if inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)), None
        )
        self.streams = inspect.isasyncgenfunction(decisive)
        self.is_async = inspect.iscoroutinefunction(function) or (decisive is not None and decisive is written[0])
        if written and inspect.isgeneratorfunction(written[0]):
            raise TypeError(
                "Calling a plain generator runs none of its body. Make it `async def` to stream what it yields."
            )
        self._check(given)
        if any(hasattr(type(layer), "cache_info") for layer in chain) and (decisive or self._takes_mapping()):
            raise TypeError(
                "A cache cannot hold a handler's state or coroutine. Cache a function that the handler calls."
            )

    def _takes_mapping(self) -> bool:
        return any(_is_plain_state(self._namespace.peek(first.annotation)) for first in self._parameters[:1])

    def _check(self, given: list[Parameter]) -> None:
        for parameter in given:
            if (
                parameter.kind is Parameter.KEYWORD_ONLY
                and parameter.default is Parameter.empty
                and parameter.name != "ctx"
            ):
                raise TypeError(
                    f"Nothing fills the handler's parameter {parameter.name!r}. Give it a default, or use ctx.deps."
                )
        for first in self._parameters[:1]:
            if first.name in ("self", "cls"):
                raise TypeError(
                    f"Nothing fills the method's parameter {first.name!r}. Register it once it is bound, outside the "
                    "class: handler(service.method) or handler(Class.method). Or make it a staticmethod."
                )
            self._check_state(first, self._namespace.peek(first.annotation), TypeError)

    @staticmethod
    def _check_state(first: Parameter, annotation: Any, error: type[Exception]) -> None:
        if not any(map(_can_be_state, _alternatives(annotation))):
            raise error(
                f"A handler's first parameter gets the whole state, so {first.name!r} cannot be "
                f"{inspect.formatannotation(annotation)}. Take `state` and read state[{first.name!r}], "
                "or annotate it with a model that has these fields."
            )

    @cached_property
    def _annotations(self) -> list[Any]:
        """Resolved at the first call, when what is defined further down the module exists."""
        return [self._namespace.resolve(parameter.annotation) for parameter in self._parameters]

    @cached_property
    def _state_models(self) -> list[Any]:
        return [each for first in self._annotations[:1] for each in _alternatives(first) if is_model(each)]

    @cached_property
    def _keys(self) -> list[str] | None:
        return keys_read(self._annotations[0]) if is_model(self._annotations[0]) else None

    @cached_property
    def _typed(self) -> list[int]:
        """The positions whose annotations ask for more than JSON."""
        asks_nothing = [_is_plain_state, *[_is_open] * len(self._annotations)]
        return [
            position
            for position, annotation in enumerate(self._annotations)
            if (typing.get_origin(annotation) is typing.Annotated and bare(annotation) is not State)
            or not any(map(asks_nothing[position], _alternatives(annotation)))
        ]

    def _codec(self, position: int) -> Codec:
        if position not in self._codecs:
            parameter, annotation = self._parameters[position], self._annotations[position]
            if position == 0:
                self._check_state(parameter, annotation, NonRetryable)
            try:
                self._codecs[position] = Codec(annotation, self._namespace.locals)
            except (NameError, PydanticUserError) as error:
                raise NonRetryable(
                    f"The handler's parameter {parameter.name!r} cannot be read as "
                    f"{inspect.formatannotation(annotation)}. Use a type that pydantic can read from JSON, or none."
                ) from error
        return self._codecs[position]

    def _read_state(self, state: Mapping[str, bytes]) -> Any:
        return own_copy(state, self, self._keys or state, partial(self._decode_state, state))

    def _decode_state(self, state: Mapping[str, bytes]) -> Any:
        codec, keys = self._codec(0), self._keys
        for model in self._state_models:
            if problem := disagreement(model, state):
                raise NonRetryable(problem)
        return codec.decode(join(state if keys is None else {key: state[key] for key in keys if key in state}))

    def bind(
        self, state: Mapping[str, bytes], extra: Sequence[bytes], context: object
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of one call. Raises pydantic's `ValidationError` if a value does not fit its annotation."""
        typed = self._typed
        arguments: list[Any] = []
        if self._parameters:
            arguments.append(self._read_state(state) if 0 in typed else State(state))
            for position, value in enumerate(extra[: len(self._parameters) - 1], 1):
                arguments.append(self._codec(position).decode(value) if position in typed else decode(value))
        if not self.wants_context:
            return arguments, {}
        if self._context_at is None or self._context_at > len(arguments):
            return arguments, {"ctx": context}
        arguments.insert(self._context_at, context)
        return arguments, {}

    def settle(self, value: object, output: Encoded, state: Mapping[str, bytes]) -> list[str]:
        """Fit the encoded `output` of a returned value to the state that it is merged into.

        Returns the keys left in it that only hold defaults, and so must give way to another branch's values.
        """
        defaults = []
        # A dataclass that was read from the state began with the state's values, not with its defaults.
        if type(value) is not dict and not (dataclasses.is_dataclass(value) and type(value) in self._state_models):
            defaults = unset(value, self._passed)
        for model in self._state_models:
            keep_in_step(model, output, state, defaults)
        for key in defaults:
            if key in state:
                output.pop(key, None)
        return [key for key in defaults if key in output]
