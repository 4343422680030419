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
    solo: bool
    coroutine: asyncio.Task[None] | None = None
    """Set while cancelling it would reach the handler."""
    interrupted: Literal["revoked", "timeout", "stopping"] | None = None
    holds_slot: bool = True
    lenders: int = 0
    waits: Waits | None = None
    report: Report | None = None
    span: Any = None
    ended_at: float = 0.0
    charged: int = 0

    @property
    def step_name(self) -> str:
        return self.run.definition.step_name(self.task.step) or self.call.handler

    def interrupt(self, reason: Literal["revoked", "timeout", "stopping"]) -> None:
        """Cancel the handler, once, so that its `finally` can still await."""
        if not self.interrupted:
            self.interrupted = reason
            if self.coroutine:
                self.coroutine.cancel()


CURRENT: ContextVar[Attempt | None] = ContextVar("queuety_attempt", default=None)
