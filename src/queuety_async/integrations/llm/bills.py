"""Reserving for a model request, and settling what it turned out to cost."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from queuety_async import BudgetExceeded, Context, NonRetryable
from queuety_async.integrations.llm.prices import Tariff

PAYING: ContextVar[bool] = ContextVar("queuety_paying", default=False)
"""The request under way has a bill, so a metered client that it goes through adds none."""
PAID: ContextVar[list[tuple[int, int]] | None] = ContextVar("queuety_paid", default=None)
"""Where metered clients list the input and output tokens of their responses, for whoever else would charge them."""

_CAPS: WeakKeyDictionary[Context[Any], int | None] = WeakKeyDictionary()


async def cap_of(ctx: Context[Any]) -> int | None:
    """What remained when the attempt first asked. It tells whether there is a cap, and whether that is money."""
    if ctx not in _CAPS:
        _CAPS[ctx] = await ctx.remaining_cost_units()
    return _CAPS[ctx]


class _Line(NamedTuple):
    units: int
    input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = True


class Bill:
    """What one model is owed for one request, with a line for each try."""

    def __init__(self, model: str, tariff: Tariff, most_input: int, most_output: int) -> None:
        self.model, self.tariff = model, tariff
        self.most = tariff.most(most_input, most_output)
        self._most_input, self._most_output = most_input, most_output
        self.lines: list[_Line] = []
        self.error: NonRetryable | None = None

    def sent(self) -> None:
        """A try is billed in full until something shows that it cost less."""
        self.lines.append(_Line(self.most))

    def was_free(self) -> None:
        self.lines.pop()

    def answered(self, usage: Any, *, estimated: bool = False) -> None:
        try:
            line = _Line(self.tariff.units(usage), usage.input_tokens, usage.output_tokens, estimated)
        except NonRetryable as error:
            line, self.error = _Line(self.most), error
        self.lines[-1:] = [line]

    def closed(self, usage: Any, likely_input: int, received: int, *, hidden: bool) -> None:
        """A provider stops generating when we close its stream, but reports its output only at the end."""
        output = self._most_output if hidden else min(max(usage.output_tokens, received), self._most_output)
        if usage.input_tokens:
            usage = copy.copy(usage)
            usage.output_tokens = output
            self.answered(usage, estimated=True)
            return
        likely_input = min(likely_input, self._most_input)
        try:
            self.lines[-1] = _Line(self.tariff.most(likely_input, output), likely_input, output)
        except NonRetryable as error:
            self.error = error


class Payment:
    """A charge that passes a cap raises only in `settled`, so that what it bought can be committed first."""

    def __init__(self, ctx: Context[Any]) -> None:
        self.ctx = ctx
        self._error: Exception | None = None
        self._charging: asyncio.Task[None] | None = None

    async def settled(self) -> None:
        if self._charging:
            await self._charging
        if self._error:
            raise self._error

    async def charge(self, units: int, **details: Any) -> None:
        try:
            await self.ctx.charge(units, **details)
        except BudgetExceeded as breach:
            self._error = breach

    @contextlib.asynccontextmanager
    async def covering(self, bills: Sequence[Bill]) -> AsyncIterator[None]:
        """Reserve the most that the bills can come to, and charge them however the block ends."""
        async with self.ctx.reserve(sum(bill.most for bill in bills)):
            token = PAYING.set(True)
            try:
                yield
            except BaseException:
                await self._charge_for(bills)
                raise
            finally:
                PAYING.reset(token)
            if sum(len(bill.lines) for bill in bills) > 1:
                await self._charge_for(bills)
            else:  # Sent but not awaited, so that it shares a commit with the response.
                self._charging = asyncio.create_task(self._charge_for(bills))
                self._charging.add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.sleep(0)

    async def _charge_for(self, bills: Sequence[Bill]) -> None:
        self._error = next((bill.error for bill in bills if bill.error), None)
        lines = [{"model": bill.model, **line._asdict()} for bill in bills for line in bill.lines]
        *earlier, last = lines or [{"units": 0}]  # Zero says that a failure was free.
        for line in earlier:
            await self.charge(**line)
        await self.charge(**last, final=True)
