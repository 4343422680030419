"""Every error the package raises, apart from `ValueError` and `TypeError` for a bad argument."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

from pydantic import BaseModel


class ErrorInfo(BaseModel):
    """Why a run failed. The traceback is in the run's timeline."""

    type: str
    message: str
    step: str | None = None


class QueuetyError(Exception):
    """The base of every error of ours."""


class NotRunning(QueuetyError):
    """The call needs a started runtime, in this process and on this event loop."""


class AlreadyStarted(QueuetyError, RuntimeError):
    """The call needs a runtime that is not started."""


class HandlerConflict(QueuetyError, ValueError):
    """Two different functions claim one handler name, or one function claims two."""


class InvalidPayload(QueuetyError, ValueError):
    """A value cannot be stored faithfully, or is past a size limit. Nothing was stored."""


class BudgetExceeded(QueuetyError):
    """A budget would be, or was, passed. The message names the limit and the figures."""


class UnknownBudget(QueuetyError, LookupError, ValueError):
    """No named budget has this name, and no pattern matches it. Nothing was stored."""


class ScheduleNotFound(QueuetyError, LookupError):
    """No schedule has this name."""


class WorkflowNotFound(QueuetyError, LookupError):
    """No run has this id."""

    def __init__(self, workflow_id: int) -> None:
        super().__init__(workflow_id)
        self.workflow_id = workflow_id

    def __str__(self) -> str:
        return f"There is no workflow {self.workflow_id} in this database."


class WorkflowFailed(QueuetyError):
    """The awaited run failed; `error` says why."""

    def __init__(self, workflow_id: int, error: ErrorInfo) -> None:
        super().__init__(workflow_id, error)
        self.workflow_id = workflow_id
        self.error = error

    def __str__(self) -> str:
        where = f" in step {self.error.step!r}" if self.error.step else ""
        return f"Workflow {self.workflow_id} failed{where}: {self.error.type}: {self.error.message}"


class WorkflowCancelled(QueuetyError):
    """The awaited run was cancelled."""

    def __init__(self, workflow_id: int) -> None:
        super().__init__(workflow_id)
        self.workflow_id = workflow_id

    def __str__(self) -> str:
        return f"Workflow {self.workflow_id} was cancelled."


class KeyConflict(QueuetyError):
    """The idempotency key or `unique` name belongs to other work, the run `workflow_id`. Nothing was stored."""

    run: Any = None
    """That run as a `Run`."""

    def __init__(self, workflow_id: int, message: str) -> None:
        super().__init__(workflow_id, message)
        self.workflow_id = workflow_id

    def __str__(self) -> str:
        return str(self.args[1])


class InvalidTransition(QueuetyError):
    """The run's present state does not allow the call. Nothing was changed, unless the message says so."""


class WorkflowFinished(InvalidTransition):
    """The run can never go on."""


class NotWaiting(InvalidTransition):
    """The run is not waiting for this signal or at this gate."""


class EventRejected(InvalidTransition):
    """A state machine's present state, or its guard, does not accept the event."""


class ClaimLost(QueuetyError):
    """This attempt has ended or was taken over, so what it writes is refused."""


class WaitTimeout(QueuetyError, TimeoutError):
    """A wait inside a handler ran out of time. Uncaught, it fails the step with no retry."""


class StoreUnavailable(QueuetyError):
    """The database did not answer in time. The call changed nothing."""


class OutcomeUnknown(StoreUnavailable):
    """The database went away during the commit, so the write may have landed.

    Repeat the call with an idempotency key to be sure that it happens once.
    """


class IncompatibleDatabase(QueuetyError):
    """The database is not one this release can use. It was left untouched."""


class MissingKey(IncompatibleDatabase):
    """The database is encrypted with a key that this process was not given. No run was changed."""


class DamagedData(QueuetyError):
    """What is stored cannot be read: one run, or the database file."""


class MissingExtra(QueuetyError, ImportError):
    """A feature needs an optional dependency."""

    def __init__(self, extra: str) -> None:
        super().__init__(extra)
        self.extra = extra

    def __str__(self) -> str:
        return f"This needs the {self.extra!r} extra: pip install 'queuety-async[{self.extra}]'"


class NonRetryable(QueuetyError):
    """Raise it in a handler to fail without another attempt."""


class ReplayDiverged(NonRetryable):
    """A handler that started again asked for something other than it did before. The message names both."""


class TaskFailed(QueuetyError):
    """In a workflow function, a call or a child has failed for good. `type` and `message` are the original's.

    It is also an instance of the original's class, or of the nearest base that this process has.
    """

    type: str
    message: str


class NotDurable(QueuetyError, RuntimeError):
    """A workflow function did what only a task may do, or something that belongs in one was done elsewhere."""


class ProcessDied(QueuetyError):
    """The child process of a function with `process=True` ended without an answer. That attempt has failed."""


class RetryAfter(QueuetyError):
    """Raise it in a handler to choose the delay before the next attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not math.isfinite(self.seconds):
            raise ValueError(f"RetryAfter needs a finite delay, not {seconds!r}.")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"The handler asked to be retried after {self.seconds:g} s."
