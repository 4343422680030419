"""The waits of a handler. It is parked once nothing but they could move it; until then, answers reach it in memory."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from queuety_async.core.commands import effects
from queuety_async.core.lifecycle.parking import TIMED_OUT, Request
from queuety_async.core.model import memos
from queuety_async.core.model.spaces import INBOX
from queuety_async.errors import WaitTimeout
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.blocking import Survey
from queuety_async.runtime.handlers.concurrency import WORK, Parked, Work, current_task, let_others_react
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.values import decode, fingerprint

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


@dataclass(slots=True, eq=False)
class _Wait:
    request: Request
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
        self._replay = attempt.part(Replay)
        self._waits: dict[str, _Wait] = {}
        self._watcher: asyncio.Task[None] | None = None
        self.requests: list[Request] = []
        """What the handler is parking for."""
        self.parkable: list[asyncio.Task[Any]] = []
        """The task of each `parkable` block that is open."""

    async def wait(self, request: Request) -> Any:
        replay, key = self._replay, request.key
        if request.signal:
            answered = replay.check(key, "signal", request.signal)
        else:
            answered = replay.check(key, "decision", (request.shown or b"null").decode(), same=_same_request)
        try:
            async with replay.cancelled_alike(key, is_once=False):
                if not answered:
                    await self.block(request)
                answer = await replay.answer(key)
        except asyncio.CancelledError:
            if not replay.ending and not self._attempt.interrupted:
                claim = self._attempt.claim
                self._attempt.process.writer.call_with_retry(
                    claim.run, effects.give_up, claim, key
                ).cancel()  # It commits.
                if request.signal and replay.memos.get(key) != TIMED_OUT:
                    replay.memos.pop(key, None)
            raise
        if answer == TIMED_OUT:
            # If the handler lets it through, a retry waits again.
            raise replay.failed(
                key, WaitTimeout(f"The wait {key!r} ran out of time."), note=memos.Note("signal", passed=True)
            )
        return decode(answer)[0]

    async def block(self, request: Request) -> None:
        replay, loop = self._replay, self._attempt.process.loop
        replay.admit()
        if replay.ending:
            raise replay.ending
        wait = _Wait(request, current_task(), replay.is_direct(), WORK.get(), loop.create_future())
        self._waits[request.key] = wait
        replay.activity += 1
        self._watcher = self._watcher or loop.create_task(self._watch())
        try:
            await wait.answered
        finally:
            del self._waits[request.key]

    def _pending(self) -> list[_Wait]:
        return [wait for wait in self._waits.values() if not wait.answered.done()]

    def _may_be_answered(self, wait: _Wait) -> bool:
        """A hint, from this process's view of the run."""
        data, request = self._attempt.run.data, wait.request
        kept = request.signal and data.has(INBOX[request.signal])
        return bool(kept or data.get(memos.space(self._attempt.task), request.key))

    async def _watch(self) -> None:
        replay, pause = self._replay, _FIRST_PAUSE
        try:
            async with contextlib.AsyncExitStack() as lending:
                lent = False
                while True:
                    activity = replay.activity
                    await let_others_react()
                    waits, handler = self._pending(), self._attempt.coroutine
                    if not waits or not handler or replay.ending or self._attempt.interrupted:
                        return
                    if replay.line.moving or (activity != replay.activity and pause == _FIRST_PAUSE):
                        pause *= 1 + (not replay.line.moving)
                        continue
                    can_ask = not self._attempt.process.writer.is_behind_own_lock()  # Parking lets go of the lock.
                    if can_ask and any(map(self._may_be_answered, waits)) and await self._ask(waits):
                        pause = _FIRST_PAUSE
                        continue
                    survey = self._survey(handler, waits)
                    # A timeout around a paid call is there to bound the call, and a budget may take a month.
                    for_funds = all(wait.request.units is not None for wait in waits)
                    if for_funds and survey.busy:
                        # These serve callers in other threads, such as a sync client in `asyncio.to_thread`.
                        serving = sum(task not in survey.seen for task in self.parkable)
                        survey = self._survey(handler, waits, min(serving, len(waits))) if serving else survey
                    only_waits = self._only_waits(survey, waits) and activity == replay.activity
                    if only_waits and (for_funds or not survey.timed):
                        self._park(handler, waits)
                        return
                    if only_waits and not lent:
                        lent = True
                        await lending.enter_async_context(self._attempt.slot_lent())
                    if pause > 8 * _FIRST_PAUSE and not all(wait.opened for wait in waits):
                        await self._ask(self._pending())
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:  # The claim is lost, or the runtime has stopped.
            for wait in self._pending():
                wait.answered.set_exception(error)
        finally:
            self._watcher = None
            if self._pending() and not (replay.ending or self._attempt.interrupted) and self._attempt.coroutine:
                self._watcher = self._attempt.process.loop.create_task(self._watch())

    def _survey(self, handler: asyncio.Task[None], waits: list[_Wait], blocked_threads: int = 0) -> Survey:
        return Survey(
            {wait.task for wait in waits if not wait.direct or wait.task is handler},
            {work.task: False for work in self._replay.works} | dict.fromkeys(self.parkable, True),
            blocked_threads,
        ).follow(handler)

    def _only_waits(self, survey: Survey, waits: list[_Wait]) -> bool:
        around = {work for wait in waits if wait.inside for work in wait.inside.chain()}
        from_thread = any(wait.direct and wait.task not in survey.waiting for wait in waits)
        return self._replay.works <= around and waits == self._pending() and (from_thread or survey.only_waits)

    async def _ask(self, waits: list[_Wait]) -> bool:
        claim, replay = self._attempt.claim, self._replay
        requests = [wait.request for wait in waits]
        found = await self._attempt.process.writer.call_with_retry(
            claim.run, effects.ask, claim, requests, replay.passing()
        )
        for wait in waits:
            key, wait.opened = wait.request.key, not found or wait.opened
            if key in found and not wait.answered.done():
                replay.learn({each: found[each] for each in (key, memos.NOTE + key) if each in found})
                wait.answered.set_result(None)
        return bool(found)

    def _park(self, handler: asyncio.Task[None], waits: list[_Wait]) -> None:
        """An exception in a task could pass for its answer, as with `asyncio.wait`, so the handler is cancelled."""
        self.requests = [wait.request for wait in waits]
        self._replay.ending = Parked
        direct = [wait for wait in waits if wait.direct]
        for wait in direct:
            wait.answered.set_exception(Parked())
        if not direct:
            handler.cancel()

    def close(self) -> None:
        """The handler has ended, so the waits that it left behind end too."""
        self._replay.ending = self._replay.ending or asyncio.CancelledError
        for wait in self._pending():
            wait.answered.cancel()
