"""Ending a handler's wait for other runs once it can never be served. Short waits cost no commit."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from queuety_async.core.commands import effects
from queuety_async.core.model import hidden
from queuety_async.core.spending.limits import record_name, scope_of
from queuety_async.core.waiting.deadlocks import Answer
from queuety_async.errors import NonRetryable, QueuetyError
from queuety_async.runtime.handlers.attempt import Attempt, caller
from queuety_async.runtime.process import Process

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 1.0


class Waits:
    """The open waits of one attempt, and the task that tells the store about them."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._open: dict[asyncio.Timeout, Collection[int]] = {}
        self._noted: list[int] = []
        self._teller: asyncio.Task[None] | None = None
        self.stuck_at = ""

    def add(self, scope: asyncio.Timeout, run_ids: Collection[int]) -> None:
        self._open[scope] = run_ids
        self._changed()

    def remove(self, scope: asyncio.Timeout) -> None:
        self._open.pop(scope, None)
        self._changed()

    def _changed(self) -> None:
        if not self._open:
            if self._teller:
                self._teller.cancel()
            self._teller = None
            if self._noted:
                self._note([]).cancel()  # It still commits.
        elif not self._teller or self._teller.done():
            self._teller = asyncio.create_task(self._tell())

    def _awaited(self) -> list[int]:
        return sorted({run_id for run_ids in self._open.values() for run_id in run_ids})

    def _note(self, awaited: list[int]) -> asyncio.Future[Answer]:
        self._noted, claim = awaited, self._attempt.claim
        return self._attempt.process.writer.call_with_retry(claim.run, effects.note_awaited, claim, awaited)

    async def _tell(self) -> None:
        """Only a handler that holds a place or a reservation keeps asking. The others just say what they wait for."""
        attempt, pause, answer = self._attempt, _FIRST_PAUSE, Answer(ask_again=True)
        with contextlib.suppress(QueuetyError):  # The runtime has stopped, which ends the waits too.
            while not attempt.report and (answer.ask_again or self._awaited() != self._noted):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                answer = await self._note(self._awaited())
                if answer.stuck_at:
                    self.stuck_at = answer.stuck_at
                    while self._open:
                        self._open.popitem()[0].reschedule(0)


def _describe(attempt: Attempt, name: str) -> tuple[str, str]:
    """The limit, and a way round it."""
    call, budget = attempt.call, record_name("budget", "")
    if name.startswith(budget):
        scope = name.removeprefix(budget)
        scope = scope_of(attempt.run, call) if scope.startswith(hidden.MARK) else scope
        return f"cost budget of {scope}", "raise the budget"
    limit = f"group {call.concurrency_group!r}" if call.concurrency_group else f"limit of {call.handler!r}"
    return f"concurrency {limit}", "use separate groups"


@contextlib.asynccontextmanager
async def unless_stuck(process: Process, run_ids: Collection[int]) -> AsyncIterator[None]:
    """Around an unbounded wait for these runs. Raises `NonRetryable` if they need the calling handler's place."""
    attempt = caller(process)
    if attempt is None or not run_ids or attempt.claim.run in run_ids:
        yield
        return
    waits = attempt.part(Waits)
    scope = asyncio.timeout(None)
    try:
        async with scope:
            waits.add(scope, run_ids)
            try:
                yield
            finally:
                waits.remove(scope)
    except TimeoutError:
        if not scope.expired():
            raise
        limit, remedy = _describe(attempt, waits.stuck_at)
        raise NonRetryable(
            f"Workflow {min(run_ids)} can never finish while this handler waits for it: it needs a place in the "
            f"{limit}, and every place is held by a handler that is waiting. Wait with a "
            f"wait_for_workflow step or dispatch(after=...), which hold no place, or {remedy}."
        ) from None
