"""A clock that stands still, and moving it through an engine's due times one after another."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from dataclasses import dataclass

from queuety_async.core.model import lanes
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.attempt import Attempt

log = logging.getLogger("queuety_async")

_ROUNDING = 1e-4
"""Times are floats, so a chain of fractional timers may end this little after its exact sum."""
_GLANCE = 0.005


@dataclass(slots=True)
class _Sighting:
    """A running handler: when it started by this clock, and since when it has been waited for in real time."""

    started: float
    since: float
    interrupted: str | None = None
    hanging: bool = False


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._seen: dict[Attempt, _Sighting] = {}

    def __call__(self) -> float:
        return self.now

    async def advance(self, engine: Engine, seconds: float, patience: float, timeout: float) -> None:
        target = self.now + seconds
        while True:
            try:
                async with asyncio.timeout(timeout):
                    due = await self._settle(engine, patience)
            except TimeoutError:
                raise TimeoutError(
                    f"Workflows were still busy after {timeout:g} s of real time without waiting for the clock. "
                    "One may loop for ever; if the work is only long, pass MemoryQueuety(timeout=...)."
                ) from None
            due = min([due, *self._timeouts().values()])
            if due > target + _ROUNDING:
                self.now = max(self.now, target)
                return
            self.now = max(due, math.nextafter(self.now, math.inf))
            for attempt, at in self._timeouts().items():
                if at <= self.now:
                    attempt.interrupt("timeout")

    def _timeouts(self) -> dict[Attempt, float]:
        """When the handlers that were left running reach their own `timeout` by this clock."""
        return {
            attempt: seen.started + attempt.call.timeout
            for attempt, seen in self._seen.items()
            if attempt.call.timeout and not attempt.interrupted
        }

    async def _settle(self, engine: Engine, patience: float) -> float:
        """Wait until nothing more happens at this instant, and return the next instant at which something does."""
        previous = None
        while True:
            if busy := self._busy(engine, patience):
                await asyncio.wait(busy, timeout=_GLANCE)
                continue
            await engine.writer.call_with_retry(None, lambda tx: None)
            if not engine.scheduler.active:
                return math.inf
            if not await self._is_quiet(engine, patience):
                continue
            await engine.poller.survey()
            due, timer = engine.scheduler.next_time(self.now), engine.scheduler.next_timer
            if timer is not None and due == timer / 1e6:
                # A timer's rank is the end of the microsecond in which it falls. Going to the start keeps round
                # times round; if the timer is still there after its turn, it lies further inside.
                due = (timer - 1) / 1e6
                if timer == previous == lanes.time_rank(self.now):
                    self.now = math.nextafter(self.now, math.inf)
            previous = timer
            if not engine.has_due_work() and await self._is_quiet(engine, patience):
                return math.inf if due is None else due

    async def _is_quiet(self, engine: Engine, patience: float) -> bool:
        # A commit that ends a handler's wait takes a few turns of the loop to reach that handler.
        for _ in range(4):
            await asyncio.sleep(0)
        return engine.writer.idle and not self._busy(engine, patience)

    def _busy(self, engine: Engine, patience: float) -> list[asyncio.Task[None]]:
        """The handlers worth waiting for: not those that wait for another run, nor those that seem to hang."""
        real = time.monotonic()
        before, self._seen = self._seen, {}
        busy = []
        for coroutine, attempt in engine.executor.coroutines.items():
            seen = self._seen[attempt] = before.get(attempt) or _Sighting(self.now, real)
            waits_for_a_run = attempt.lenders and engine.waiters.by_run
            if waits_for_a_run or seen.interrupted != attempt.interrupted:
                # Patience begins anew, also for the `finally` of a handler that was cancelled.
                seen.since, seen.interrupted, seen.hanging = real, attempt.interrupted, False
            if seen.hanging or (waits_for_a_run and not attempt.interrupted):
                continue
            if real - seen.since > patience:
                log.warning("Step %r is still running after %g s; the clock moves on.", attempt.step_name, patience)
                seen.hanging = True
            else:
                busy.append(coroutine)
        return busy
