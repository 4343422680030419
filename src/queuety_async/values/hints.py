"""What an annotation means to pydantic."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Generic, NotRequired, Required

import typing_extensions
from pydantic import BaseModel, ConfigDict, TypeAdapter


def is_model(kind: object) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def mentions_model(annotation: object) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return is_model(origin) or any(map(mentions_model, typing.get_args(annotation)))


def bare(annotation: Any) -> Any:
    """The type under `Annotated`, `NewType` and `type` aliases."""
    if typing.get_origin(annotation) is Annotated:
        return bare(annotation.__origin__)
    if isinstance(annotation, typing.NewType):
        return bare(annotation.__supertype__)
    return bare(annotation.__value__) if type(annotation).__name__ == "TypeAliasType" else annotation


def adapter_for(
    annotation: Any, scope: Mapping[str, Any] | None = None, config: ConfigDict | None = None
) -> TypeAdapter[Any]:
    """Raises `PydanticUserError` or `NameError` if pydantic cannot read it. `scope` has names that are not global."""
    if sys.version_info < (3, 12):
        _admit_typed_dicts(annotation, dict(scope or {}), set())
    adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=config)
    adapter.rebuild(_types_namespace=scope or {})
    return adapter


def _admit_typed_dicts(annotation: Any, scope: dict[str, Any], seen: set[type]) -> None:
    """On Python 3.11 pydantic refuses `typing.TypedDict`. Point each one to a twin from `typing_extensions`."""
    annotation = bare(annotation)
    kind = typing.get_origin(annotation) or annotation
    inner = [*typing.get_args(annotation)]
    if (typing_extensions.is_typeddict(kind) or dataclasses.is_dataclass(kind)) and kind not in seen:
        seen.add(kind)
        with contextlib.suppress(NameError):  # Which pydantic reports.
            hints = typing.get_type_hints(kind, localns={**scope, kind.__name__: kind}, include_extras=True)
            inner += hints.values()
            if typing.is_typeddict(kind) and "__get_pydantic_core_schema__" not in vars(kind):
                _give_twin(kind, hints)
    for each in inner:
        _admit_typed_dicts(each, scope, seen)


def _give_twin(kind: Any, hints: dict[str, Any]) -> None:
    fields = {
        name: hint
        if typing.get_origin(hint) in (Required, NotRequired)
        else (Required if name in kind.__required_keys__ else NotRequired)[hint]
        for name, hint in hints.items()
    }
    body = {"__annotations__": fields, "__module__": kind.__module__}
    generic: Any = Generic
    parameters = getattr(kind, "__parameters__", ())
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    twin: Any = types.new_class(kind.__name__, bases, exec_body=lambda namespace: namespace.update(body))
    twin.__pydantic_config__ = getattr(kind, "__pydantic_config__", None)

    def schema(source: Any, handler: Any) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(twin[arguments] if arguments else twin)

    kind.__get_pydantic_core_schema__ = staticmethod(schema)
