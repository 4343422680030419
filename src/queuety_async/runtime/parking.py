"""The waits of a handler. It is parked once nothing but they could move it; until then, answers reach it in memory."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from queuety_async.core import memos, signals
from queuety_async.core.data import INBOX
from queuety_async.errors import WaitTimeout
from queuety_async.runtime.blocking import Survey
from queuety_async.runtime.record import WORK, Parked, Record, Work, current_task, let_others_react
from queuety_async.values import decode, fingerprint

if TYPE_CHECKING:
    from queuety_async.runtime.attempt import Attempt

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


@dataclass(slots=True, eq=False)
class _Wait:
    request: signals.Request
    task: asyncio.Task[Any]
    direct: bool
    inside: Work | None
    answered: asyncio.Future[None]
    opened: bool = False


def _same_request(before: str, now: str) -> bool:
    return before == now or fingerprint(before.encode()) == fingerprint(now.encode())


class Parking:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._record = Record.of(attempt)
        self._waits: dict[str, _Wait] = {}
        self._watcher: asyncio.Task[None] | None = None
        self.requests: list[signals.Request] = []
        """What the handler is parking for."""
        self.parkable: list[asyncio.Task[Any]] = []
        """The task of each `parkable` block that is open."""

    @staticmethod
    def of(attempt: Attempt) -> Parking:
        attempt.parking = attempt.parking or Parking(attempt)
        return attempt.parking

    async def wait(self, request: signals.Request) -> Any:
        record, key = self._record, request.key
        if request.signal:
            answered = record.check(key, "signal", request.signal)
        else:
            answered = record.check(key, "decision", (request.shown or b"null").decode(), same=_same_request)
        try:
            if not answered:
                await self._block(request)
            answer = await record.answer(key)
        except asyncio.CancelledError:
            if not record.ending and not self._attempt.interrupted:
                claim = self._attempt.claim
                self._attempt.engine.writer.insist(claim.run, signals.give_up, claim, key).cancel()  # It commits.
                if request.signal and record.memos.get(key) != signals.TIMED_OUT:
                    record.memos.pop(key, None)
            raise
        if answer == signals.TIMED_OUT:
            # If the handler lets it through, a retry waits again.
            raise record.failed(
                key, WaitTimeout(f"The wait {key!r} ran out of time."), note=memos.Note("signal", passed=True)
            )
        return decode(answer)[0]

    async def _block(self, request: signals.Request) -> None:
        record, loop = self._record, self._attempt.engine.loop
        record.admit()
        if record.ending:
            raise record.ending
        wait = _Wait(request, current_task(), record.is_direct(), WORK.get(), loop.create_future())
        self._waits[request.key] = wait
        record.activity += 1
        self._watcher = self._watcher or loop.create_task(self._watch())
        try:
            await wait.answered
        finally:
            del self._waits[request.key]

    def _pending(self) -> list[_Wait]:
        return [wait for wait in self._waits.values() if not wait.answered.done()]

    def _has_news(self, wait: _Wait) -> bool:
        """A hint, from this process's view of the run."""
        data, request = self._attempt.run.data, wait.request
        kept = request.signal and INBOX + request.signal in data.spaces
        return bool(kept or data.get(memos.space(self._attempt.task), request.key))

    async def _watch(self) -> None:
        record, pause = self._record, _FIRST_PAUSE
        try:
            async with contextlib.AsyncExitStack() as lending:
                lent = False
                while True:
                    activity = record.activity
                    await let_others_react()
                    waits, handler = self._pending(), self._attempt.coroutine
                    if not waits or not handler or record.ending or self._attempt.interrupted:
                        return
                    if record.usher or (activity != record.activity and pause == _FIRST_PAUSE):
                        pause *= 1 + (not record.usher)
                        continue
                    if any(map(self._has_news, waits)) and await self._ask(waits):
                        pause = _FIRST_PAUSE
                        continue
                    survey = Survey(
                        {wait.task for wait in waits if not wait.direct or wait.task is handler},
                        {work.task: False for work in record.works} | dict.fromkeys(self.parkable, True),
                    )
                    only_waits = self._only_waits(survey.follow(handler), waits) and activity == record.activity
                    if only_waits and not survey.timed:
                        self._park(handler, waits)
                        return
                    if only_waits and not lent:
                        lent = True
                        await lending.enter_async_context(self._attempt.engine.executor.slot_lent())
                    if pause > 8 * _FIRST_PAUSE and not all(wait.opened for wait in waits):
                        await self._ask(self._pending())
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:  # The claim is lost, or the runtime has stopped.
            for wait in self._pending():
                wait.answered.set_exception(error)
        finally:
            self._watcher = None
            if self._pending() and not (record.ending or self._attempt.interrupted) and self._attempt.coroutine:
                self._watcher = self._attempt.engine.loop.create_task(self._watch())

    def _only_waits(self, survey: Survey, waits: list[_Wait]) -> bool:
        around = {work for wait in waits if wait.inside for work in wait.inside.chain()}
        from_thread = any(wait.direct and wait.task not in survey.waiting for wait in waits)
        return self._record.works <= around and waits == self._pending() and (from_thread or survey.only_waits)

    async def _ask(self, waits: list[_Wait]) -> bool:
        claim, record = self._attempt.claim, self._record
        requests = [wait.request for wait in waits]
        found = await self._attempt.engine.writer.insist(claim.run, signals.ask, claim, requests, record.passing())
        for wait in waits:
            key, wait.opened = wait.request.key, not found or wait.opened
            if key in found and not wait.answered.done():
                record.learn({each: found[each] for each in (key, memos.NOTE + key) if each in found})
                wait.answered.set_result(None)
        return bool(found)

    def _park(self, handler: asyncio.Task[None], waits: list[_Wait]) -> None:
        """An exception in a task could pass for its answer, as with `asyncio.wait`, so the handler is cancelled."""
        self.requests = [wait.request for wait in waits]
        self._record.ending = Parked
        direct = [wait for wait in waits if wait.direct]
        for wait in direct:
            wait.answered.set_exception(Parked())
        if not direct:
            handler.cancel()

    def close(self) -> None:
        """The handler has ended, so the waits that it left behind end too."""
        self._record.ending = self._record.ending or asyncio.CancelledError
        for wait in self._pending():
            wait.answered.cancel()
