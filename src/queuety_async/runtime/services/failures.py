"""One ERROR record for each run, compensation or hook that fails for good, so that error trackers need no set-up."""

from __future__ import annotations

import logging

from queuety_async.core.model.errors import RunError
from queuety_async.core.model.events import Attempted, Ended
from queuety_async.core.model.run import CLEANUP_ROLES, Run
from queuety_async.errors import ErrorInfo, WorkflowFailed

log = logging.getLogger("queuety_async")


def log_failures(run: Run, raised: BaseException | None) -> None:
    """For the events of one commit. `raised` ended the last attempt that it reports, if that ran here."""
    cause = None
    for event in run.events:
        if type(event) is Attempted and (error := event.error):
            cause = raised
            tasks = (*run.claimed.values(), *run.ready, *run.idle)
            if event.role in CLEANUP_ROLES and not any(task.attempt > event.attempt for task in tasks):
                _log(run, "could not clean up", RunError(error.type, error.message, event.handler), cause)
        elif type(event) is Ended and event.error:
            _log(run, "failed", event.error, cause)


def _log(run: Run, what: str, error: RunError, cause: BaseException | None) -> None:
    name = run.definition.name
    details = {"workflow_id": run.id, "workflow_name": name, "step": error.step, "error_type": error.type}
    log.error(
        "Workflow %d (%r) %s at step %r: %s.",
        *(run.id, name, what, error.step, error.type),
        exc_info=cause or WorkflowFailed(run.id, ErrorInfo(**error.described())),
        extra=details,
    )
