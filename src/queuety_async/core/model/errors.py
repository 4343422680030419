"""Why an attempt or a run failed."""

from __future__ import annotations

from enum import Enum
from typing import Any

from msgspec import Struct


class Cause(Enum):
    """The engine's own causes. A user's exception is only a name, which never equals one of these."""

    BUDGET_EXCEEDED = "BudgetExceeded"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    DEPENDENCY_FAILED = "DependencyFailed"
    EVENT_REJECTED = "EventRejected"
    FOR_EACH_FAILED = "ForEachFailed"
    INTERNAL_ERROR = "InternalError"
    INVALID_PAYLOAD = "InvalidPayload"
    INVALID_STATE = "InvalidState"
    MAX_ITERATIONS_EXCEEDED = "MaxIterationsExceeded"
    REJECTED = "Rejected"
    REPLAY_DIVERGED = "ReplayDiverged"
    TERMINAL_STATE = "TerminalState"
    TIMEOUT_ERROR = "TimeoutError"
    WAIT_TIMEOUT = "WaitTimeout"
    WORKER_CRASHED = "WorkerCrashed"


def type_name(kind: Cause | str) -> str:
    return kind.value if isinstance(kind, Cause) else kind


class AttemptError(Struct, array_like=True):
    type: str
    message: str
    traceback: str = ""


class RunError(Struct, array_like=True):
    type: str
    message: str
    step: str | None

    def described(self) -> dict[str, Any]:
        """As users see it."""
        return {"type": self.type, "message": self.message, "step": self.step}
