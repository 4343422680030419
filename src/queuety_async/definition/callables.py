"""Looking into any callable: the parameters it is called with, and the code behind it."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any, TypeAlias

from queuety_async.values import mentions_model

Function: TypeAlias = Callable[..., Any]

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
_MOST_LAYERS = 100

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations may name what is imported only for type checkers, or defined further down.
    signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


def _entered(function: Any) -> Any:
    """What a call really runs first, if that is another callable."""
    if isinstance(function, functools.partial):
        return function.func
    if type(function) is MethodType:  # Not `isinstance`, which mocks and proxies deceive.
        return function.__func__
    call = inspect.getattr_static(type(function), "__call__", None)
    return call if type(call) is FunctionType else None


def layers(function: Any) -> list[Any]:
    """The callable, then each one that it is known to call, down to the function that the user wrote."""
    found: list[Any] = []
    while function is not None and len(found) < _MOST_LAYERS:
        found.append(function)
        entered = _entered(function)
        wrapped = None if type(function) is MethodType else getattr(function, "__wrapped__", None)
        if wrapped is not None and entered is not None:
            found.append(entered)
        function = entered if wrapped is None else wrapped
    return found


def innermost(function: Function) -> FunctionType | None:
    return next((layer for layer in reversed(layers(function)) if type(layer) is FunctionType), None)


def code_behind(function: Function, closed: object) -> set[tuple[str, str]]:
    """The name and file of each function that it wraps or holds. This sees through a decorator that lacks `wraps`.

    What `closed` holds is left out.
    """
    seen: dict[int, Any] = {}
    waiting: list[Any] = [function]
    while waiting:
        for layer in layers(waiting.pop()):
            if id(layer) not in seen:
                seen[id(layer)] = layer
                if layer is not closed:
                    waiting += [held for held in _held(layer) if callable(held) and not isinstance(held, type)]
    functions = [layer for layer in seen.values() if type(layer) is FunctionType]
    return {(each.__code__.co_qualname, each.__globals__.get("__file__", "")) for each in functions}


def _held(layer: Any) -> Iterator[object]:
    if type(layer) is FunctionType:
        yield from layer.__defaults__ or ()
        yield from (layer.__kwdefaults__ or {}).values()
        for cell in layer.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
    elif isinstance(layer, functools.partial):
        yield from (*layer.args, *layer.keywords.values())
    elif type(layer) is not MethodType:
        yield from (held for held in getattr(layer, "__dict__", {}).values() if type(held) is FunctionType)


def parameters(function: Any, resolve: Callable[[Any], Any]) -> list[Parameter]:
    """The parameters that a caller must satisfy. `resolve` evaluates an annotation.

    `inspect.signature` alone reports those of the wrapped function, even where a wrapper takes others.
    """
    if type(function) is MethodType:
        return _without(parameters(function.__func__, resolve), 1, {})
    if isinstance(function, functools.partial):
        return _without(parameters(function.func, resolve), len(function.args), function.keywords)
    if isinstance(stated := getattr(function, "__signature__", None), inspect.Signature):
        return [*stated.parameters.values()]
    if call := _entered(function):
        own = _without(parameters(call, resolve), 1, {})
    else:
        try:
            own = [*signature_of(function, follow_wrapped=False).parameters.values()]
        except (TypeError, ValueError):
            own = _ANYTHING
    wrapped = getattr(function, "__wrapped__", None)
    return own if wrapped is None else _through(own, parameters(wrapped, resolve), resolve)


def _without(given: list[Parameter], count: int, keywords: dict[str, Any]) -> list[Parameter]:
    """What is left once the first `count` parameters, and these keywords, are filled."""
    left, by_name_only = [], False
    for index, parameter in enumerate(given):
        if parameter.name in keywords:
            by_name_only = by_name_only or parameter.kind in POSITIONAL
        elif parameter.kind in POSITIONAL:
            if index >= count:
                left.append(parameter.replace(kind=Parameter.KEYWORD_ONLY) if by_name_only else parameter)
        elif not (by_name_only and parameter.kind is Parameter.VAR_POSITIONAL):
            left.append(parameter)
    return left


def values_of(given: list[Parameter]) -> list[Parameter]:
    """The parameters that take stored values."""
    return [parameter for parameter in given if parameter.kind in POSITIONAL and parameter.name != "ctx"]


def _through(own: list[Parameter], inner: list[Parameter], resolve: Callable[[Any], Any]) -> list[Parameter]:
    """A wrapper's own parameters, then those of the wrapped function that `*args` and `**kwargs` stand for."""
    kinds, names = (
        {parameter.kind for parameter in own},
        {parameter.name for parameter in own if parameter.kind not in _VARIADIC},
    )
    # A parameter that the wrapper only renames still asks for its model.
    aligned = len(values_of(own)) == len(values_of(inner)) or Parameter.VAR_POSITIONAL in kinds
    twins = {mine.name: theirs.annotation for mine, theirs in zip(values_of(own), values_of(inner), strict=False)}
    result = [
        parameter.replace(annotation=twins[parameter.name])
        if aligned and parameter.annotation is Parameter.empty and mentions_model(resolve(twins.get(parameter.name)))
        else parameter
        for parameter in own
        if parameter.kind not in _VARIADIC
    ]
    renamed = len(names.intersection(each.name for each in values_of(own)) - {each.name for each in inner})
    rest = [parameter for parameter in inner if parameter.name not in names]
    for parameter in values_of(rest)[:renamed]:
        rest.remove(parameter)
    for parameter in rest:
        # The wrapper may fill any of these itself, so none is required of the caller.
        optional = parameter if parameter.kind in _VARIADIC else parameter.replace(default=None)
        if Parameter.VAR_POSITIONAL in kinds and parameter.kind in (*POSITIONAL, Parameter.VAR_POSITIONAL):
            result.append(optional)
        elif Parameter.VAR_KEYWORD in kinds and parameter.name == "ctx":
            result.append(optional.replace(kind=Parameter.KEYWORD_ONLY))
    return result


def always_passed(function: Any, kind: type) -> set[str]:
    """The parameters of a class that every call of it in the function's own source fills."""
    try:
        source, names = inspect.getsource(function), [*inspect.signature(kind).parameters]
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError, TypeError, ValueError):
        return set()
    calls = [
        {
            *names[: len([*itertools.takewhile(lambda each: not isinstance(each, ast.Starred), node.args)])],
            *(keyword.arg for keyword in node.keywords if keyword.arg),
        }
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == kind.__name__
    ]
    return set.intersection(*calls) if calls else set()
