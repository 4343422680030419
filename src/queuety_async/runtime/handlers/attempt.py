"""One call of a handler in this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from queuety_async.core.lifecycle.attempts import Claim
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import Undo
from queuety_async.definition.steps import Call
from queuety_async.runtime.process import Process
from queuety_async.runtime.slots import SlotUser

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Attempt(SlotUser):
    """`run` goes on changing; all else is as it was when the claim was committed."""

    process: Process
    claim: Claim
    run: Run
    task: Task
    call: Call
    attempt: int
    state: Mapping[str, bytes]
    arguments: tuple[bytes, ...]
    memos: Mapping[str, bytes]
    past_state: Undo | None
    coroutine: asyncio.Task[None] | None = None
    """Set while cancelling it would reach the handler."""
    parts: dict[Any, Any] | None = None
    started_at: float = 0.0
    earlier_chunks: Sequence[str] = ()
    overdue: asyncio.Future[None] | None = None
    """With a `timeout`, done once that has passed."""
    threads: tuple[asyncio.Future[Any], ...] = ()
    """Those that were still running at its timeout."""
    raised: BaseException | None = None
    span: Any = None
    ended_at: float = 0.0
    charged: int = 0
    transaction: Any = None
    """The `transactions.Transaction` of a task that has one."""

    @property
    def step_name(self) -> str:
        if self.task.role == "call":
            return self.call.handler.rpartition(".")[2]
        return self.run.definition.step_name(self.task.step) or self.call.handler

    @property
    def idempotency_key(self) -> str:
        run, task = self.run, self.task
        # One visit to a machine's state may ask the same guard about many events.
        which = task.id if task.role == "guard" else task.index
        return f"{run.key_prefix}{task.visit}-{task.role}-{which}"

    def part(self, kind: Callable[[Attempt], T]) -> T:
        """Its record, its parking or the like, each made at first use: most handlers need none."""
        if (part := self.used(kind)) is None:
            part = kind(self)
            self.parts = {**(self.parts or {}), kind: part}
        return part

    def used(self, kind: Callable[[Attempt], T]) -> T | None:
        return self.parts.get(kind) if self.parts else None

    def slot_lent(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext() if self.report else self.process.slots.lending(self)

    def interrupt(self, reason: Literal["revoked", "timeout", "stopping"]) -> None:
        """Cancel the handler, once, so that its `finally` can still await."""
        if reason == "timeout" and self.overdue and not self.overdue.done():
            self.overdue.set_result(None)
        if not self.interrupted:
            self.interrupted = reason
            if self.coroutine:
                self.coroutine.cancel()


CURRENT: ContextVar[Attempt | None] = ContextVar("queuety_attempt", default=None)


def caller(process: Process) -> Attempt | None:
    """The attempt whose handler is calling, if it runs here and has not ended."""
    attempt = CURRENT.get()
    return attempt if attempt and attempt.process is process and not attempt.report else None
