"""The part of a handler's context that records and reserves real spend."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

from queuety_async.core import charges, effects, memos
from queuety_async.core.tx import Tx
from queuety_async.definition.arguments import UNITS, check
from queuety_async.errors import BudgetExceeded, ClaimLost, RetryAfter
from queuety_async.runtime.attempt import Attempt
from queuety_async.runtime.exceptions import leaves
from queuety_async.runtime.record import Parked, Record
from queuety_async.runtime.threads import from_any_thread

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_ENTERED = ""
"""The mark of a block that has just been entered. That of a `once` is its key."""


@dataclass(slots=True, eq=False)
class _Reservation:
    attempt: Attempt
    units: int
    left: int = 0
    deferred: bool = False
    """The block was paid for before the handler started again, so it asks for funds only if it does something new."""
    accounted: bool = False
    """Something has said what it cost, so raising does not forfeit it."""
    final: bool = False


@dataclass(slots=True, eq=False)
class _Request:
    around: list[_Reservation]
    verdict: bool | str | None = None


_OPEN: ContextVar[tuple[_Reservation, ...]] = ContextVar("queuety_reservations", default=())


class Spending:
    _attempt: Attempt
    _record: Record
    _requests: set[_Request]

    def _reservations(self) -> list[_Reservation]:
        return [each for each in _OPEN.get() if each.attempt is self._attempt]

    def _innermost_reservation(self) -> int:
        return blocks[-1].units if (blocks := self._reservations()) else 0

    @from_any_thread
    async def charge(self, units: int, *, final: bool = False) -> None:
        """Record real spend on top of the declared cost. It is on disk on return, and stays if the attempt fails.

        Inside `reserve` it draws on the reservation; `final` says that the block has cost no more, even if it is
        cancelled. If it passes a limit, it is recorded all the same, `BudgetExceeded` is raised, and the run fails
        even if the handler catches that. A charge is not repeated when the handler starts again after a wait, nor
        when it directly follows a `once` that is replayed.
        """
        units = check(UNITS, units, "units")
        attempt, record, blocks = self._attempt, self._record, self._reservations()
        for reservation in blocks:
            reservation.accounted = True
        if final and blocks:
            blocks[-1].final = True
        claim, after = attempt.claim, record.just_after()
        key = f"{memos.OWN}charge:{units}:{after}"
        # A block that has awaited something which is not recorded has paid for that again.
        repeated = record.repeats(memos.CHARGES).is_repeat(units) and (after is not None or not blocks)
        if after and record.memos.pop(key, None):
            return
        if repeated or not units:
            return
        drawn = 0
        for reservation in reversed(blocks):
            taken = min(reservation.left, units - drawn)
            reservation.left -= taken
            drawn += taken
        attempt.charged += units

        def command(tx: Tx) -> str | None:
            breach = charges.charge(tx, claim, units, drawn, attempt.call.handler)
            if after:
                with contextlib.suppress(ClaimLost):
                    effects.remember(tx, claim, [memos.Change(key, b"1")])
            return breach

        if breach := await attempt.engine.writer.insist(claim.run, command):
            raise BudgetExceeded(breach)

    @contextlib.asynccontextmanager
    async def reserve(self, units: int) -> AsyncIterator[None]:
        """Admit the block only if `units` fit under every limit. What it does not charge is released.

        It waits, holding no slot, while only other open reservations are in the way, and otherwise raises
        `BudgetExceeded`. A block cut short by a crash, cancellation or timeout counts as fully spent, and so does
        one that raises having charged nothing. `charge(0)` or `RetryAfter` says that a failed call was free.
        """
        units = check(UNITS, units, "units")
        attempt, record = self._attempt, self._record
        reservation = _Reservation(attempt, units, deferred=record.reserved[units] > 0)
        if not reservation.deferred:
            record.admit()
            await self._fund(reservation, self._reservations())
        outer = _OPEN.get()
        _OPEN.set((*outer, reservation))
        forfeited = cancelled = False
        try:
            with record.working():
                record.mark(_ENTERED)
                yield
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError | GeneratorExit)
            free = record.ending is Parked or all(isinstance(each, RetryAfter) for each in leaves(error))
            forfeited = not (free or reservation.final) and (cancelled or not reservation.accounted)
            for each in outer if reservation.left and not cancelled else ():
                each.accounted = True  # The same failure is not paid for twice.
            raise
        finally:
            _OPEN.set(outer)
            left, reservation.left = reservation.left, 0
            if left:
                claim = attempt.claim
                closing = attempt.engine.writer.insist(claim.run, charges.close_reservation, claim, left, forfeited)
                attempt.charged += left * forfeited
                if cancelled:
                    closing.cancel()  # It still commits.
                else:
                    await closing

    async def _fund(self, reservation: _Reservation, around: list[_Reservation]) -> None:
        try:
            await self._admit(reservation.units, around)
        except BudgetExceeded:
            for each in around:
                each.accounted = True
            raise
        reservation.left, reservation.deferred = reservation.units, False

    async def _admit_deferred(self) -> None:
        blocks = self._reservations()
        for depth, reservation in enumerate(blocks):
            if reservation.deferred:
                reservation.deferred = False
                await self._fund(reservation, blocks[:depth])

    async def _admit(self, units: int, around: list[_Reservation]) -> None:
        """Return once the units are set aside. A caller that is cancelled first has spent nothing."""
        attempt = self._attempt
        claim, writer = attempt.claim, attempt.engine.writer
        request = _Request(around)

        def ask(tx: Tx) -> bool | str:
            # Decided from how things stand now, since several requests of one handler may share a batch.
            others = {r for o in self._requests if o is not request and o.verdict is False for r in o.around}
            enclosing = sum(each.left for each in request.around if each not in others)
            request.verdict = charges.reserve(tx, claim, units, enclosing, sum(each.left for each in others))
            return request.verdict

        def withdraw(tx: Tx) -> None:
            if request.verdict is True:
                charges.close_reservation(tx, claim, units, False)
            else:
                charges.withdraw_request(tx, claim)

        self._requests.add(request)
        try:
            if not await writer.insist(claim.run, ask):
                async with attempt.engine.executor.slot_lent():
                    pause = _FIRST_PAUSE
                    while not await writer.insist(claim.run, ask):
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, _LONGEST_PAUSE)
        except asyncio.CancelledError:
            writer.insist(claim.run, withdraw).cancel()  # It still commits, after the request.
            raise
        finally:
            self._requests.remove(request)
        if isinstance(request.verdict, str):
            raise BudgetExceeded(request.verdict)

    @from_any_thread
    async def remaining_cost_units(self) -> int | None:
        """What this handler may still spend under the tightest limit, or `None` if there is none."""
        claim = self._attempt.claim
        return await self._attempt.engine.writer.insist(claim.run, charges.remaining, claim)
