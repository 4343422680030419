"""One call of a handler in this process."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from queuety_async.core.attempts import Claim, Report
from queuety_async.core.run import Run, Task
from queuety_async.definition.steps import Call

if TYPE_CHECKING:
    from queuety_async.runtime.deadlocks import Waits
    from queuety_async.runtime.engine import Engine
    from queuety_async.runtime.parking import Parking
    from queuety_async.runtime.record import Record


@dataclass(slots=True, eq=False)
class Attempt:
    """`run` goes on changing; all else is as it was when the claim was committed."""

    engine: Engine
    claim: Claim
    run: Run
    task: Task
    call: Call
    attempt: int
    state: Mapping[str, bytes]
    arguments: tuple[bytes, ...]
    memos: Mapping[str, bytes]
    state_position: list[int] | None
    coroutine: asyncio.Task[None] | None = None
    """Set while cancelling it would reach the handler."""
    interrupted: Literal["revoked", "timeout", "stopping"] | None = None
    holds_slot: bool = True
    lenders: int = 0
    waits: Waits | None = None
    record: Record | None = None
    parking: Parking | None = None
    started_at: float = 0.0
    overdue: asyncio.Future[None] | None = None
    """With a `timeout`, done once that has passed."""
    threads: tuple[asyncio.Future[Any], ...] = ()
    """Those that were still running at its timeout."""
    raised: BaseException | None = None
    report: Report | None = None
    span: Any = None
    ended_at: float = 0.0
    charged: int = 0

    @property
    def step_name(self) -> str:
        return self.run.definition.step_name(self.task.step) or self.call.handler

    @property
    def idempotency_key(self) -> str:
        run, task = self.run, self.task
        # One visit to a machine's state may ask the same guard about many events.
        which = task.id if task.role == "guard" else task.index
        # The creation time keeps keys apart between databases that share an outside service.
        return f"{run.id}-{int(run.created_at * 1e6):x}-{task.visit}-{task.role}-{which}"

    def interrupt(self, reason: Literal["revoked", "timeout", "stopping"]) -> None:
        """Cancel the handler, once, so that its `finally` can still await."""
        if reason == "timeout" and self.overdue and not self.overdue.done():
            self.overdue.set_result(None)
        if not self.interrupted:
            self.interrupted = reason
            if self.coroutine:
                self.coroutine.cancel()


CURRENT: ContextVar[Attempt | None] = ContextVar("queuety_attempt", default=None)
