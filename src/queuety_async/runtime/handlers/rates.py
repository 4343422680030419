"""Keeping a rate limit by when handlers really start, which a stalled loop or a trial can put well after the claim."""

from __future__ import annotations

import asyncio

from queuety_async.core.commands.workers import start_late
from queuety_async.runtime.handlers.attempt import Attempt

_PROMPT = 0.05
"""Seconds. A handler that is no later than this starts at once, and its start is recorded beside it."""


async def keep_rate(attempt: Attempt, period: float, admitted_at: float) -> None:
    """Return when the handler may start."""
    writer, clock, claim = attempt.process.writer, attempt.process.settings.clock, attempt.claim
    if clock() - admitted_at > min(_PROMPT, period / 2):
        admitted_at = await writer.call_with_retry(claim.run, start_late, claim, admitted_at, None)
        await asyncio.sleep(admitted_at - clock())
    if (now := clock()) > admitted_at:
        writer.call_with_retry(claim.run, start_late, claim, admitted_at, now).cancel()  # It still commits.
