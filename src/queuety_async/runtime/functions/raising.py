"""The exception that a body gets for an operation which ended without a result."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from queuety_async.core.model import codec
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.functions import Input, Operation, Raised, unwrap
from queuety_async.errors import (
    BudgetExceeded,
    ErrorInfo,
    TaskFailed,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
)
from queuety_async.runtime.handlers import exceptions

_decode_raised = codec.decoder(Raised)


def error_of(operation: Operation, given: Input, classes: Callable[[], dict[str, Any]]) -> BaseException:
    error: BaseException
    raised: Raised | None = _decode_raised(unwrap(given.value)) if given.kind == "error" else None
    if raised is None:
        error = WorkflowCancelled(int(operation.name)) if operation.kind == "await" else asyncio.CancelledError()
    elif operation.kind == "await" and raised.type == "WorkflowNotFound" and raised.step is None:
        error = WorkflowNotFound(int(operation.name))
    elif operation.kind == "await":
        error = WorkflowFailed(
            int(operation.name), ErrorInfo(type=raised.type, message=raised.message, step=raised.step)
        )
    elif operation.kind == "command" and raised.exception:
        error = exceptions.rebuild(raised.exception, classes())
    else:
        known = BudgetExceeded if raised.cause is Cause.BUDGET_EXCEEDED else TaskFailed
        error = exceptions.rebuild(raised.exception or exceptions.store(known(raised.message)), classes(), TaskFailed)
        vars(error).update(type=raised.type, message=raised.message)
    return error
