"""The last steps into a handler's function, which are the same in a thread and in a child process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic import ValidationError

from queuety_async.definition.handlers import Handler, Middleware
from queuety_async.errors import NonRetryable
from queuety_async.values import explain

Hook: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


class Unfit(NonRetryable):
    """A stored value does not fit the handler's model."""


def bind(
    handler: Handler, state: Mapping[str, bytes], extra: Sequence[bytes], context: object
) -> tuple[list[Any], dict[str, Any]]:
    try:
        return handler.signature.bind(state, extra, context)
    except ValidationError as error:
        raise Unfit(f"The stored value does not fit {error.title}: {explain(error)}.") from None


def hooks(around: Sequence[Middleware]) -> list[Hook]:
    """What the middleware does beside a plain `def`, where an `async def` cannot reach."""
    return [hook for each in around if (hook := getattr(each, "blocking", None))]


@contextlib.contextmanager
def entered(given: Sequence[Hook]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in given:
            stack.enter_context(hook())
        yield


def call_blocking(given: Sequence[Hook], handler: Handler, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not given:
        return handler.function(*args, **kwargs)
    with entered(given):
        return handler.function(*args, **kwargs)
