"""What a handler's parameters ask for, and turning stored values into its arguments."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, TypeAdapter

from queuety_async.definition.state import State
from queuety_async.values import decode, is_model, join

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MOST_ARGUMENTS = 3


def _mentions_model(annotation: object) -> bool:
    is_class = isinstance(annotation, type) and not typing.get_origin(annotation)
    return (is_class and is_model(typing.cast(type, annotation))) or any(
        map(_mentions_model, typing.get_args(annotation))
    )


def _keys_read(annotation: Any) -> list[str] | None:
    """The only state keys a model can look at, if that is certain. The others need not be parsed."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)) or annotation.__pydantic_root_model__:
        return None
    aliases = [field.validation_alias or name for name, field in annotation.model_fields.items()]
    keys = [alias for alias in aliases if isinstance(alias, str)]
    curious = (
        annotation.model_config.get("extra") in ("allow", "forbid")
        or annotation.__pydantic_decorators__.model_validators
    )
    return None if curious or len(keys) < len(aliases) else [*keys, *annotation.model_fields]


class Signature:
    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty and name != "ctx":
                raise TypeError(f"Nothing fills the handler's parameter {name!r}. Give it a default, or use ctx.deps.")
        positional = [parameter for parameter in parameters.values() if parameter.kind in _POSITIONAL]
        names = [parameter.name for parameter in positional]
        self._parameters = [parameter for parameter in positional if parameter.name != "ctx"]
        self.globals = inspect.unwrap(function).__globals__
        self._scope = {name: value for name, value in scope.items() if _mentions_model(value)}
        self._context_at = names.index("ctx") if "ctx" in names else None
        variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
        self._accepted = _MOST_ARGUMENTS if variadic else len(self._parameters)
        self.required = sum(parameter.default is parameter.empty for parameter in self._parameters)
        self.wants_context = "ctx" in parameters
        self.streams = inspect.isasyncgenfunction(function) or inspect.isasyncgenfunction(inspect.unwrap(function))
        self.is_async = inspect.iscoroutinefunction(function) or self.streams

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        # One at a time, so that a name imported only for type checkers does not hide a model beside it.
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return typing.get_type_hints(holder, self.globals, self._scope, include_extras=True)["value"]
        except NameError:
            return None

    @cached_property
    def _models(self) -> dict[int, tuple[TypeAdapter[Any], list[str] | None]]:
        """Resolved at the first call, when models defined further down the module exist."""
        annotations = map(self._annotation, self._parameters)
        return {
            position: (TypeAdapter(annotation), _keys_read(annotation))
            for position, annotation in enumerate(annotations)
            if _mentions_model(annotation)
        }

    def bind(
        self, state: Mapping[str, bytes], extra: Sequence[bytes], context: object
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of one call. Raises pydantic's `ValidationError` if a value does not fit its model."""
        arguments: list[Any] = [State(state), *map(decode, extra)] if extra else [State(state)]
        del arguments[self._accepted :]
        for position, (adapter, keys) in self._models.items():
            if position == 0:
                read = state if keys is None else {key: state[key] for key in keys if key in state}
                arguments[0] = adapter.validate_json(join(read), by_name=True)
            elif position < len(arguments):
                arguments[position] = adapter.validate_json(extra[position - 1], by_name=True)
        if not self.wants_context:
            return arguments, {}
        if self._context_at is None or self._context_at > len(arguments):
            return arguments, {"ctx": context}
        arguments.insert(self._context_at, context)
        return arguments, {}
