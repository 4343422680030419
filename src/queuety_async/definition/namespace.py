"""Evaluating a function's annotations, including names that its module imports only for type checkers."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import logging
import typing
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

log = logging.getLogger("queuety_async")


class Namespace:
    def __init__(self, function: FunctionType | None, scope: Mapping[str, Any]) -> None:
        """`scope` holds the local variables where the function was defined."""
        self._function = function
        self._globals = function.__globals__ if function else {}
        # Only types, so that a handler does not keep every local variable alive.
        self.locals = {name: value for name, value in scope.items() if _is_type(value)}
        self.locals |= {parameter.__name__: parameter for parameter in getattr(function, "__type_params__", ())}

    def _evaluate(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, self._globals, self.locals, include_extras=True)["value"]

    def peek(self, annotation: Any) -> Any:
        """The annotation's value, or `Any` if that cannot be told while its module is still being imported."""
        try:
            return self._evaluate(annotation)
        except (AttributeError, NameError, SyntaxError, TypeError):
            return Any

    def resolve(self, annotation: Any) -> Any:
        """The annotation's value. A name that exists nowhere at run time stands for `Any`."""
        while True:
            try:
                return self._evaluate(annotation)
            except NameError as error:
                if not error.name or error.name in self.locals:
                    return Any
                self.locals[error.name] = self._imported(error.name)
            except (AttributeError, SyntaxError, TypeError) as error:
                log.warning(
                    "The annotation %r cannot be evaluated, so its value arrives as JSON: %s", annotation, error
                )
                return Any

    def _imported(self, name: str) -> Any:
        """Carry out the import of this name that the module's source has under `if TYPE_CHECKING`."""
        file = self._function.__code__.co_filename if self._function else ""
        with contextlib.suppress(ImportError, SyntaxError):
            for block in ast.walk(ast.parse("".join(linecache.getlines(file, self._globals)))):
                if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
                    for line in block.body:
                        if isinstance(line, ast.Import | ast.ImportFrom):
                            line.names = [
                                each for each in line.names if (each.asname or each.name).split(".")[0] == name
                            ]
                            if line.names:
                                found: dict[str, Any] = {}
                                exec(compile(ast.Module([line], []), file, "exec"), self._globals, found)
                                return found[name]
        log.warning("%r, in an annotation in %s, does not exist at run time, so its value arrives as JSON.", name, file)
        return Any


def _is_type(value: object) -> bool:
    kind = type(value)
    return (
        issubclass(kind, type) or kind.__module__ in ("typing", "typing_extensions", "types") or inspect.ismodule(value)
    )
