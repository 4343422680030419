"""A call that is reserved, committed once and charged."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from queuety_async import Context


@dataclass(slots=True)
class Bill:
    """Handed to the call, which reserves before it spends and then says in `units` what it owes."""

    _ctx: Context[Any]
    _stack: contextlib.AsyncExitStack
    units: int = 0

    async def reserve(self, units: int) -> None:
        if units:
            await self._stack.enter_async_context(self._ctx.reserve(units))


async def paid_once(ctx: Context[Any], key: str, call: Callable[[Bill], Awaitable[Any]]) -> Any:
    """The value commits before the charge, so that a charge which passes a cap does not lose what it bought.

    A crash between the two forfeits the reservation, so nothing goes uncounted.
    """
    async with contextlib.AsyncExitStack() as stack:
        bill = Bill(ctx, stack)

        async def perform() -> Any:
            return await call(bill)

        try:
            return await ctx.once(key, perform)
        finally:
            if bill.units:
                await ctx.charge(bill.units)
