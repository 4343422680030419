"""The part of a handler's context that records and reserves real spend."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

from queuety_async.core import charges
from queuety_async.core.tx import Tx
from queuety_async.definition.arguments import UNITS, check
from queuety_async.errors import BudgetExceeded
from queuety_async.runtime.attempt import Attempt
from queuety_async.runtime.threads import from_any_thread

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


@dataclass(slots=True, eq=False)
class _Reservation:
    attempt: Attempt
    left: int


@dataclass(slots=True, eq=False)
class _Request:
    around: list[_Reservation]
    verdict: bool | str | None = None


_OPEN: ContextVar[tuple[_Reservation, ...]] = ContextVar("queuety_reservations", default=())


class Spending:
    _attempt: Attempt
    _requests: set[_Request]

    def _reservations(self) -> list[_Reservation]:
        return [each for each in _OPEN.get() if each.attempt is self._attempt]

    @from_any_thread
    async def charge(self, units: int) -> None:
        """Record real spend on top of the declared cost. It is on disk on return, and stays if the attempt fails.

        Inside `reserve` it draws on the reservation. If it passes a limit, it is recorded all the same,
        `BudgetExceeded` is raised, and the run fails even if the handler catches that.
        """
        units = check(UNITS, units, "units")
        attempt = self._attempt
        drawn = 0
        for reservation in reversed(self._reservations()):
            taken = min(reservation.left, units - drawn)
            reservation.left -= taken
            drawn += taken
        attempt.charged += units
        claim = attempt.claim
        if breach := await attempt.engine.writer.insist(
            claim.run, charges.charge, claim, units, drawn, attempt.call.handler
        ):
            raise BudgetExceeded(breach)

    @contextlib.asynccontextmanager
    async def reserve(self, units: int) -> AsyncIterator[None]:
        """Admit the block only if `units` fit under every limit. What it does not charge is released.

        It waits, holding no slot, while only other open reservations are in the way, and otherwise raises
        `BudgetExceeded`. A block cut short by a crash, cancellation or timeout counts as fully spent.
        """
        units = check(UNITS, units, "units")
        attempt = self._attempt
        claim, writer = attempt.claim, attempt.engine.writer
        await self._admit(units)
        reservation = _Reservation(attempt, units)
        outer = _OPEN.get()
        _OPEN.set((*outer, reservation))
        cut_short = False
        try:
            yield
        except asyncio.CancelledError:
            cut_short = True
            raise
        finally:
            _OPEN.set(outer)
            left, reservation.left = reservation.left, 0
            if left:
                closing = writer.insist(claim.run, charges.close_reservation, claim, left, cut_short)
                if cut_short:
                    attempt.charged += left
                    closing.cancel()  # It still commits.
                else:
                    await closing

    async def _admit(self, units: int) -> None:
        """Return once the units are set aside. A caller that is cancelled first has spent nothing."""
        attempt = self._attempt
        claim, writer = attempt.claim, attempt.engine.writer
        request = _Request(self._reservations())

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
