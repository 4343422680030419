"""An attempt at a task with `transaction=`, whose result commits with its writes as a receipt."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from queuety_async.core.lifecycle.attempts import Report
from queuety_async.core.model import codec
from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.sessions import Sessions
from queuety_async.store import receipts
from queuety_async.store.writer import HOLDS_THE_LOCK

log = logging.getLogger("queuety_async")

_WHILE_UNSURE = 1.0
_decode_receipt = codec.decoder(dict[str, str] | str | None)


class _Overtaken(StoreUnavailable):
    """The attempt is not to commit. Like a storage fault, that is none of the task's doing."""


def _receipt(output: dict[str, bytes] | bytes | None) -> str:
    if isinstance(output, dict):
        return codec.encode({key: value.decode() for key, value in output.items()}).decode()
    return codec.encode(output and output.decode()).decode()


def _output(receipt: str) -> dict[str, bytes] | bytes | None:
    stored = _decode_receipt(receipt)
    return (
        {key: value.encode() for key, value in stored.items()}
        if isinstance(stored, dict)
        else stored and stored.encode()
    )


class Transaction:
    def __init__(self, attempt: Attempt, sessions: Sessions, maker: Any) -> None:
        self._attempt = attempt
        self._sessions = sessions
        self._maker = maker
        self._key = attempt.idempotency_key
        self._place = f"receipt:{self._key}"
        self._unsure = attempt.task.unsure > 1
        self._receipt: str | None = None
        self.session: Any = None
        """The application's, while the function runs."""

    async def perform(self, attempt_it: Callable[[], Awaitable[Report]]) -> Report:
        """Whatever the attempt comes to, a result that has been committed is what is reported."""
        attempt = self._attempt
        report = Report("released", attempt.started_at)
        if self._unsure:
            await self._look()
        if not (self._unsure or self._receipt or attempt.task.stopping):
            report = await attempt_it()
            if self._unsure:
                await self._look()
        if self._receipt:
            attempt.raised = None
            report = Report("ok", attempt.started_at, _output(self._receipt), changes=report.changes)
        elif self._unsure:
            return Report("released", attempt.started_at, delay=_WHILE_UNSURE, changes=report.changes)
        report.sure = True
        return report

    def _read(self, stored: str | None) -> None:
        self._receipt = stored and self._attempt.process.store.keys.decrypt(stored, self._place)
        self._unsure = False

    async def _look(self) -> None:
        attempt = self._attempt
        try:
            async with self._sessions.writing(self._maker) as session:
                self._read(await session.run(receipts.look, self._key, attempt.claim.run))
        except Exception as error:
            log.warning(
                "Workflow %d: cannot tell yet whether the transaction of %r has committed (%s), so it waits.",
                *(attempt.claim.run, attempt.step_name, type(error).__name__),
            )

    async def _still_claimed(self) -> bool:
        """Asked with the key held. A worker that took over may have committed, and cleared its receipt since."""
        claim = self._attempt.claim
        run = (await self._attempt.process.reader.runs([claim.run], {}, data=False)).get(claim.run)
        task = run and run.claimed.get(claim.task)
        return bool(task and task.starts == claim.starts and not task.stopping)

    async def around(self, function: Callable[[], Awaitable[Any]], encode: Callable[[Any], Any]) -> Any:
        attempt, keys = self._attempt, self._attempt.process.store.keys
        async with self._sessions.writing(self._maker, attempt) as session:
            self._read(await session.run(receipts.take, self._key, attempt.claim.run))
            if self._receipt or not await self._still_claimed():
                raise _Overtaken("Another attempt has done this task, or has taken it over.")
            guard = await session.run(receipts.Guard)
            self.session = session.theirs
            holding = HOLDS_THE_LOCK.set(attempt.process.settings.identity if session.holds_our_lock else None)
            try:
                value = await function()
            finally:
                self.session = None
                HOLDS_THE_LOCK.reset(holding)
            receipt = _receipt(encode(value))
            await session.run(guard.sign, self._key, keys.encrypter()(receipt, self._place) if keys.label else receipt)
            if attempt.interrupted or attempt.task.breach:  # The function has swallowed what was to end it.
                raise _Overtaken("The attempt was interrupted.")
            self._unsure = True
            await session.run(lambda theirs: theirs.commit())
            self._receipt, self._unsure = receipt, False
        return value

    def reported(self, report: Report) -> None:
        self._sessions.clear_soon(self._maker, [self._key] if report.accepted or report.run_is_gone else ())
