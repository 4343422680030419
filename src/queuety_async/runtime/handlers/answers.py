"""What `Context.ask` has handed to a handler, and which of it a failed attempt forgets."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from queuety_async.core.model.memos import Change
from queuety_async.errors import BudgetExceeded, RetryAfter, StoreUnavailable
from queuety_async.runtime.handlers import exceptions
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.replay import Replay


class Answers:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._replay = attempt.part(Replay)
        self._latest: str | None = None
        self._failure: Exception | None = None
        """Of the last question that had no answer."""
        self.excused: set[type[Exception]] = {BudgetExceeded, RetryAfter, StoreUnavailable}

    async def ask(self, question: str, call: Callable[[], Awaitable[bytes]], reserved: int) -> bytes:
        try:
            key, value = await self._replay.ask(question, call, reserved)
        except Exception as error:
            self._failure = error
            raise
        if not self._replay.ending:  # An answer that came after the handler's failure did not cause it.
            self._latest = key
        return value

    def suspected_of(self, error: BaseException) -> list[Change]:
        """Forgets the answer that may have caused the error, or each retry would fail on it again."""
        if self._attempt.interrupted or not (self._latest and self._replay.is_newest(self._latest)):
            return []
        causes = exceptions.causes(error, context=True)
        innocent = any(each is self._failure or isinstance(each, tuple(self.excused)) for each in causes)
        return [] if innocent else [Change(self._latest)]
