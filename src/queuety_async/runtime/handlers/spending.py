"""Recording and reserving a handler's real spend. `Context` says what each call promises."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from contextvars import ContextVar
from dataclasses import dataclass

from queuety_async.core.commands import charges, effects
from queuety_async.core.lifecycle.parking import Request
from queuety_async.core.model import memos
from queuety_async.core.model.kinds import queue_of
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits, usage
from queuety_async.definition.arguments import UNITS, check
from queuety_async.errors import BudgetExceeded, ClaimLost, RetryAfter
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.concurrency import Parked
from queuety_async.runtime.handlers.exceptions import leaves
from queuety_async.runtime.handlers.parking import Parking
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.runtime.handlers.unpaid import UNPAID, Unpaid, pause

_UNPARKED_PAUSE = 1.0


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
    failed: bool = False
    """A `once` inside it has raised."""


@dataclass(slots=True, eq=False)
class _Request:
    around: list[_Reservation]
    verdict: bool | str | None = None
    needs: int = 0
    """Its units, with all that the handler holds and cannot give back first."""


_OPEN: ContextVar[tuple[_Reservation, ...]] = ContextVar("queuety_reservations", default=())


def _says_free(error: BaseException) -> bool:
    return all(isinstance(each, RetryAfter) for each in leaves(error))


class Spending:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._replay = attempt.part(Replay)
        self._requests: set[_Request] = set()

    def _reservations(self) -> list[_Reservation]:
        return [each for each in _OPEN.get() if each.attempt is self._attempt]

    def innermost_reservation(self) -> int:
        return blocks[-1].units if (blocks := self._reservations()) else 0

    def call_failed(self, error: Exception) -> None:
        for reservation in self._reservations():
            reservation.failed |= not _says_free(error)

    async def charge(self, units: int, final: bool, details: usage.Details) -> None:
        units = check(UNITS, units, "units")
        attempt, replay, blocks = self._attempt, self._replay, self._reservations()
        for reservation in blocks:
            reservation.accounted = True
        if final and blocks:
            blocks[-1].final = True
        claim, (free, after, _) = attempt.claim, UNPAID.get()
        UNPAID.set(Unpaid(free))
        key = f"{memos.OWN}charge:{units}:{after}"
        before_wait = replay.repeats(memos.CHARGES).is_repeat(units)
        after_once = after and replay.memos.pop(key, None)
        if not (units or any(details[1:])) or (free and (before_wait or after_once)):
            return
        drawn = 0
        for reservation in reversed(blocks):
            taken = min(reservation.left, units - drawn)
            reservation.left -= taken
            drawn += taken
        attempt.charged += units
        unused = 0
        if final and blocks:  # Released here, which saves the end of the block a commit.
            unused, blocks[-1].left = blocks[-1].left, 0

        def command(tx: Tx) -> str | None:
            breach = charges.charge(tx, claim, units, drawn, attempt.call.handler, details)
            if unused:
                charges.close_reservation(tx, claim, unused, False)
            if after:
                with contextlib.suppress(ClaimLost):
                    effects.remember(tx, claim, [memos.Change(key, b"1")])
            return breach

        if breach := await attempt.process.writer.call_with_retry(claim.run, command):
            raise BudgetExceeded(breach)

    @contextlib.asynccontextmanager
    async def reserve(self, units: int) -> AsyncIterator[None]:
        units = check(UNITS, units, "units")
        attempt, replay = self._attempt, self._replay
        reservation = _Reservation(attempt, units, deferred=replay.reserved[units] > 0)
        loop, before = attempt.process.loop, pause()
        try:
            async with self._refused_alike(units):
                if not reservation.deferred:
                    replay.admit()
                    await self._fund(reservation, self._reservations())
        finally:
            before.follow(loop)
        outer = _OPEN.get()
        _OPEN.set((*outer, reservation))
        forfeited = cancelled = False
        try:
            with replay.working():
                Unpaid(free=bool(attempt.memos)).follow(loop)
                yield
            forfeited = reservation.failed and not reservation.accounted
            for each in outer if forfeited else ():
                each.accounted = True
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError | GeneratorExit)
            free = replay.ending is Parked or _says_free(error)
            forfeited = not (free or reservation.final) and (cancelled or not reservation.accounted)
            for each in outer if reservation.left and not cancelled else ():
                each.accounted = True  # The same failure is not paid for twice.
            raise
        finally:
            _OPEN.set(outer)
            inside = UNPAID.get().so_far()
            UNPAID.set(Unpaid())
            left, reservation.left = reservation.left, 0
            if left:
                claim = attempt.claim
                closing = attempt.process.writer.call_with_retry(
                    claim.run, charges.close_reservation, claim, left, forfeited
                )
                attempt.charged += left * forfeited
                if cancelled:
                    closing.cancel()  # It still commits.
                else:
                    await closing
            Unpaid(before.free and inside.free, inside.once).follow(loop)

    def _refused_alike(self, units: int) -> contextlib.AbstractAsyncContextManager[None]:
        """A block has no key, so only those that the handler itself enters in turn can be told apart."""
        if self._reservations() or not self._replay.is_direct():
            return contextlib.nullcontext()
        return self._replay.failing_alike(self._replay.key_for("a reservation", b"%d" % units))

    async def _fund(self, reservation: _Reservation, around: list[_Reservation]) -> None:
        try:
            await self._admit(reservation.units, around)
        except BudgetExceeded:
            for each in around:
                each.accounted = True
            raise
        reservation.left, reservation.deferred = reservation.units, False

    async def admit_deferred(self) -> None:
        blocks = self._reservations()
        for depth, reservation in enumerate(blocks):
            if reservation.deferred:
                reservation.deferred = False
                await self._fund(reservation, blocks[:depth])

    async def _park(self, request: _Request) -> None:
        """A named budget says to wait. A handler that cannot be parked just now asks again after a while."""
        wait = Request(f"{memos.OWN}{id(request)}", None, None, units=request.needs)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_UNPARKED_PAUSE):
                await self._attempt.part(Parking).block(wait)

    def _funds(self) -> Hashable:
        """Alike for the attempts that draw on the same accounts."""
        run, call = self._attempt.run, self._attempt.call
        caps = [*(run.origin.caps or ()), *([run.id] if run.tree or run.cost.limit is not None else ())]
        return min(caps, default=None), *(run.origin.budgets or ()), queue_of(run, call), limits.scope_of(run, call)

    async def _admit(self, units: int, around: list[_Reservation]) -> None:
        """Return once the units are set aside. A caller that is cancelled first has spent nothing."""
        attempt = self._attempt
        claim, writer = attempt.claim, attempt.process.writer
        request = _Request(around)

        def ask(tx: Tx) -> bool | str | None:
            # Decided from how things stand now, since several requests of one handler may share a batch.
            others = {r for o in self._requests if o is not request and o.needs and not o.verdict for r in o.around}
            enclosing = sum(each.left for each in request.around if each not in others)
            stuck = sum(each.left for each in others)
            request.verdict = charges.reserve(tx, claim, units, enclosing, stuck)
            request.needs = units + enclosing + stuck
            return request.verdict

        def withdraw(tx: Tx) -> None:
            if request.verdict is True:
                charges.close_reservation(tx, claim, units, False)
            else:
                charges.withdraw_request(tx, claim)

        self._requests.add(request)
        try:
            if not await writer.call_with_retry(claim.run, ask):
                async with attempt.slot_lent():
                    with attempt.process.askers.line(self._funds()) as wait:
                        while not (verdict := await writer.call_with_retry(claim.run, ask)):
                            await (self._park(request) if verdict is None else wait())
        except asyncio.CancelledError:
            writer.call_with_retry(claim.run, withdraw).cancel()  # It still commits, after the request.
            raise
        finally:
            self._requests.remove(request)
        if isinstance(request.verdict, str):
            raise BudgetExceeded(request.verdict)
