"""One run of an agent, whose requests and tool calls are each reserved, charged and committed once."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.durable_exec import record_durable_unit

from queuety_async import Context
from queuety_async.integrations.llm.bills import Payment, cap_of
from queuety_async.integrations.pydantic_ai.flight import InFlight
from queuety_async.integrations.pydantic_ai.pricing import Pricing


@dataclass(slots=True)
class Session:
    """One run of an agent in one attempt of a handler."""

    ctx: Context[Any]
    key: str
    pricing: Pricing
    stream: bool
    tools: InFlight = field(default_factory=InFlight)
    responses: int = 0
    """Counts only requests that were answered, so that one which is asked again keeps its key."""
    compactions: int = 0

    async def capped(self) -> bool:
        return await cap_of(self.ctx) is not None


class PaidCall(Payment):
    """A `once` whose value commits even if paying for it passes a cap."""

    def __init__(self, ctx: Context[Any], traced_in: contextvars.Context | None = None) -> None:
        super().__init__(ctx)
        self.traced_in = contextvars.copy_context() if traced_in is None else traced_in
        self.made = False
        """False for a call that an earlier attempt made."""

    async def once(self, key: str, call: Callable[[], Awaitable[Any]]) -> Any:
        async def make() -> Any:
            self.made = True
            return await call()

        try:
            value = await self.ctx.once(key, make)
        finally:
            # Pydantic AI then leaves a replay out of its spans and metrics.
            self.traced_in.run(record_durable_unit, executed=self.made)
        await self.settled()
        return value
