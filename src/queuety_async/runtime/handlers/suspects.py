"""Finding the step that keeps killing its process, without blaming or holding up those that ran beside it.

A task that has been through two crashes is a suspect. Suspects begin one at a time, each on trial for a while, and a
crash during a trial is blamed on that suspect. After a few crashes, which hard deploys would explain, the trial is
three times as long each time, so it comes to cover a step that kills late. Until then a task waits for others'
trials for seconds at most. Work that has seen no crash is never held back.
"""

from __future__ import annotations

import asyncio
import contextlib

from queuety_async.core.commands.workers import put_on_trial
from queuety_async.core.lifecycle.attempts import CRASHES_BEFORE_SUSPICION
from queuety_async.runtime.handlers.attempt import Attempt

_SHORTEST_TRIAL = 0.5
_FEW_CRASHES = 4
_HEAD_START = 0.25
"""The suspect that was blamed last goes first, so that it is cleared or blamed again with no other beside it."""
_PATIENCE = 3.0


class Suspects:
    def __init__(self) -> None:
        self._trial_lock = asyncio.Lock()
        self._on_trial: tuple[Attempt, asyncio.TimerHandle] | None = None

    async def admit(self, attempt: Attempt) -> None:
        """Return when a task that has been through a crash may begin."""
        task, process = attempt.task, attempt.process
        suspect, excess = task.crashes >= CRASHES_BEFORE_SUSPICION, max(0, task.crashes - _FEW_CRASHES)
        if not (
            suspect or self._trial_lock.locked()
        ):  # Otherwise it may be the killer, and a suspect would get the blame.
            return
        on_trial = False
        async with attempt.slot_lent():
            await asyncio.sleep(0 if task.blames else _HEAD_START)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if excess else _PATIENCE):
                    await self._trial_lock.acquire()
                if on_trial := suspect:
                    length = _SHORTEST_TRIAL * 3 ** min(excess, 12)
                    self._on_trial = attempt, process.loop.call_later(length, self.clear, attempt)
                else:
                    self._trial_lock.release()
        if suspect:
            await process.writer.call_with_retry(attempt.claim.run, put_on_trial, attempt.claim, on_trial)

    def clear(self, attempt: Attempt) -> None:
        """The suspect has ended, or has come through its trial."""
        if self._on_trial and self._on_trial[0] is attempt:
            self._on_trial[1].cancel()
            self._on_trial = None
            if attempt.coroutine:
                attempt.process.writer.call_with_retry(attempt.claim.run, put_on_trial, attempt.claim, False).cancel()
            self._trial_lock.release()
