"""Turning run events into webhook deliveries, in the commit that causes them.

A delivery is a job. It names its subscription and holds neither the URL nor the secret.
"""

from __future__ import annotations

import dataclasses
import functools
from datetime import UTC, datetime
from typing import Any, Final

from queuety_async.core.lifecycle import starts
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin, Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import Wait
from queuety_async.core.spending import budgets, named
from queuety_async.core.spending.limits import WEBHOOK_HANDLER
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Call, Then
from queuety_async.values import Capacity, split

KEY: Final = "\x1fwebhook:"
"""A delivery has a dispatch key of this, the id of the run that it tells of, a colon and its own id.

Its message quotes that run's key and error, so deleting the run must be able to find it.
"""

_AT_ONCE = 16
"""Deliveries in flight to one subscriber, across all processes."""


@functools.lru_cache(maxsize=64)
def _job(max_attempts: int, backoff: Any, timeout: float) -> Definition:
    call = Call(
        handler=WEBHOOK_HANDLER,
        cost_units=0,
        max_attempts=max_attempts,
        backoff=backoff,
        timeout=timeout,
        concurrency_group=WEBHOOK_HANDLER + ":{webhook}",
        concurrency_limit=_AT_ONCE,
    )
    return Definition(name=WEBHOOK_HANDLER, form="job", steps=(Then(kind="then", name="deliver", call=call),))


def _about(run: Run, wait: Wait | None) -> dict[str, Any]:
    data = {
        "workflow_id": run.id,
        "name": run.definition.name,
        "status": run.status,
        "step": run.definition.step_name(run.step),
        "definition_version": run.definition.version,
        "idempotency_key": run.origin.key,
        "parent_workflow_id": run.parent,
        "budget": budgets.report(run),
        "error": run.error and run.error.described(),
    }
    if wait:
        data |= {"gate": wait.gate, "wait_token": wait.token}
    return data


def _served_queue(run: Run) -> str:
    """A queue that some worker must serve for the run to get anywhere, and the run's own if that is one."""
    queues = {run.origin.queue or queue or run.queue for queue in run.definition.handler_queues}
    return run.queue if run.queue in queues else min(queues, default=run.queue)


def notify(tx: Tx, run: Run, event: str, wait: Wait | None = None) -> None:
    """`event` is completed, failed, cancelled or gate_opened."""
    if run.definition.name != WEBHOOK_HANDLER and tx.policy.webhooks:
        _send(tx, run, event, f"workflow.{event}", _about(run, wait), run.id)


def alert(tx: Tx, run: Run, name: str, event: str) -> None:
    """`event` is budget_low or budget_empty."""
    account = named.account(tx, name)
    resets_at = account.ends and datetime.fromtimestamp(account.ends, UTC).isoformat()
    data = {
        "budget": name,
        "limit": account.limit,
        "spent": account.spent,
        "resets_at": resets_at,
        "workflow_id": run.id,
    }
    _send(tx, run, event, event.replace("_", "."), data)


def _send(tx: Tx, run: Run, event: str, kind: str, data: dict[str, Any], subject: int | None = None) -> None:
    message = {"type": kind, "timestamp": datetime.fromtimestamp(tx.now, UTC).isoformat(), "data": data}
    for name, subscription in tx.policy.webhooks.items():
        wanted = subscription.workflows is None or run.definition.name in subscription.workflows
        if wanted and event in subscription.events and not subscription.disabled_at:
            job = _job(subscription.max_attempts, subscription.backoff, subscription.timeout)
            payload = split({"webhook": name, "id": f"msg_{tx.random.getrandbits(128):032x}", "message": message})
            origin = Origin(trace=run.origin.trace, queue=subscription.queue or _served_queue(run))
            tx.then(_dispatch, NewRun(job, payload, origin), subject)


def _dispatch(tx: Tx, new: NewRun, subject: int | None) -> None:
    ids = tx.new_ids(1)
    if subject:
        tx.new_keys.append((f"{KEY}{subject}:{ids[0]}", ids[0]))
    # A message is small, and must not fail the commit of its run however low the capacity is set.
    starts.launch(tx, [starts.prepare(dataclasses.replace(tx, capacity=Capacity()), new)], ids)
