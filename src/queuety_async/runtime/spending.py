"""The part of a handler's context that records and reserves real spend."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

from queuety_async.core import effects
from queuety_async.definition.arguments import UNITS, check
from queuety_async.errors import BudgetExceeded
from queuety_async.runtime.attempt import Attempt

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


@dataclass(slots=True, eq=False)
class _Reservation:
    attempt: Attempt
    left: int


_OPEN: ContextVar[tuple[_Reservation, ...]] = ContextVar("queuety_reservations", default=())


class Spending:
    _attempt: Attempt

    def _reservations(self) -> list[_Reservation]:
        return [each for each in _OPEN.get() if each.attempt is self._attempt]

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
            claim.run, effects.charge, claim, units, drawn, attempt.call.handler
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
        enclosing = sum(each.left for each in self._reservations())
        if not await writer.insist(claim.run, effects.reserve, claim, units, enclosing):
            async with attempt.engine.executor.slot_lent():
                pause = _FIRST_PAUSE
                while not await writer.insist(claim.run, effects.reserve, claim, units, enclosing):
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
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
                closing = writer.insist(claim.run, effects.close_reservation, claim, left, cut_short)
                if cut_short:
                    closing.cancel()  # It still commits.
                else:
                    await closing

    async def remaining_cost_units(self) -> int | None:
        """What this handler may still spend under the tightest limit, or `None` if there is none."""
        claim = self._attempt.claim
        return await self._attempt.engine.writer.insist(claim.run, effects.remaining, claim)
