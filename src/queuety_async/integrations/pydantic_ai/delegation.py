"""The agents that a tool runs, and which of them have paid for themselves."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RequestUsage, RunUsage

from queuety_async import Context
from queuety_async.integrations.llm.bills import PAID
from queuety_async.integrations.pydantic_ai.pricing import total_tokens

CALLING: ContextVar[Delegation] = ContextVar("queuety_tool_call")
"""The tool call in progress, for an agent that the tool runs."""

_USAGE = TypeAdapter(RunUsage)


class Delegation:
    """A tool call has its own copy of the run's `usage`, so that what it adds is told from what its siblings add."""

    def __init__(self, ctx: Context[Any], key: str, usage: RunUsage) -> None:
        self.ctx, self.key = ctx, key
        self.usage = copy.deepcopy(usage)
        self._before = copy.deepcopy(usage)
        self._paid = RunUsage()
        self._metered: list[tuple[int, int]] = []

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token, paid = CALLING.set(self), PAID.set(self._metered)
        try:
            yield
        finally:
            PAID.reset(paid)
            CALLING.reset(token)

    @contextlib.contextmanager
    def paying_for_itself(self, options: dict[str, Any]) -> Iterator[None]:
        """Around a `DurableAgent` that the tool runs with these options."""
        if options.get("usage") is not self.usage:
            yield
            return
        before = copy.deepcopy(self.usage)
        options["usage"] = own = copy.deepcopy(before)
        try:
            yield
        finally:
            self.usage.incr(own - before)
            self._paid.incr(own - before)

    def unpaid(self) -> RequestUsage | None:
        """What plain agents used, of those that were given `usage=ctx.usage` and have no metered client."""
        used = self.usage - self._before - self._paid
        if self._metered:
            inputs, outputs = map(sum, zip(*self._metered, strict=True))
            used = RunUsage(
                input_tokens=max(0, used.input_tokens - inputs), output_tokens=max(0, used.output_tokens - outputs)
            )
        if total_tokens(used) <= 0:
            return None
        unpaid = RequestUsage()
        unpaid.incr(used)  # type: ignore[arg-type]
        return unpaid

    def dump(self) -> dict[str, Any]:
        return (
            {} if self.usage == self._before else {"usage": _USAGE.dump_python(self.usage - self._before, mode="json")}
        )


def add_usage(stored: dict[str, Any], usage: RunUsage) -> None:
    if "usage" in stored:
        usage.incr(_USAGE.validate_python(stored["usage"]))
