"""Turning run events into webhook deliveries, in the commit that causes them.

A delivery is a job. It names its subscription and holds neither the URL nor the secret.
"""

from __future__ import annotations

import dataclasses
import functools
from datetime import UTC, datetime
from typing import Any, Final

from queuety_async.core import budgets, dispatch
from queuety_async.core.events import error_fields
from queuety_async.core.run import Origin, Run, Wait
from queuety_async.core.tx import Tx
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Call, Then
from queuety_async.definition.values import Capacity, split

HANDLER: Final = "queuety.webhook"
SECTION: Final = "webhooks"
"""The key of the subscriptions in the policy record."""

_AT_ONCE = 16
"""Deliveries in flight to one subscriber, across all processes."""


def subscribe(tx: Tx, name: str, subscription: dict[str, Any], keep_secret: bool) -> str:
    """Command: add or replace a subscription, and return its secret."""
    current = tx.policy.get(SECTION, {})
    if keep_secret and name in current:
        subscription = subscription | {"secret": current[name]["secret"]}
    tx.set_policy(SECTION, current | {name: subscription})
    return str(subscription["secret"])


def unsubscribe(tx: Tx, name: str) -> bool:
    """Command. Returns whether there was such a subscription."""
    current = tx.policy.get(SECTION, {})
    tx.set_policy(SECTION, {other: subscription for other, subscription in current.items() if other != name})
    return name in current


@functools.lru_cache(maxsize=64)
def _job(max_attempts: int, backoff: Any, timeout: float) -> Definition:
    call = Call(
        handler=HANDLER,
        cost_units=0,
        max_attempts=max_attempts,
        backoff=backoff,
        timeout=timeout,
        concurrency_group=HANDLER + ":{webhook}",
        concurrency_limit=_AT_ONCE,
    )
    return Definition(name=HANDLER, form="job", steps=(Then(kind="then", name="deliver", call=call),))


def _message(tx: Tx, run: Run, event: str, wait: Wait | None) -> dict[str, Any]:
    data = {
        "workflow_id": run.id,
        "name": run.definition.name,
        "status": run.status,
        "step": run.definition.step_name(run.step),
        "definition_version": run.definition.version,
        "idempotency_key": run.origin.key,
        "parent_workflow_id": run.parent,
        "budget": budgets.report(run),
        "error": error_fields(run.error),
    }
    if wait:
        data |= {"gate": wait.gate, "wait_token": wait.token}
    return {"type": f"workflow.{event}", "timestamp": datetime.fromtimestamp(tx.now, UTC).isoformat(), "data": data}


def _served_queue(run: Run) -> str:
    """A queue that some worker must serve for the run to get anywhere, and the run's own if that is one."""
    queues = {run.origin.queue or queue or run.queue for queue in run.definition.handler_queues}
    return run.queue if run.queue in queues else min(queues, default=run.queue)


def notify(tx: Tx, run: Run, event: str, wait: Wait | None = None) -> None:
    """`event` is completed, failed, cancelled or gate_opened."""
    if run.definition.name == HANDLER:
        return
    for name, subscription in tx.policy.get(SECTION, {}).items():
        workflows, backoff = subscription["workflows"], subscription["backoff"]
        if event in subscription["events"] and (workflows is None or run.definition.name in workflows):
            delays = tuple(backoff) if isinstance(backoff, list) else backoff
            job = _job(subscription["max_attempts"], delays, subscription["timeout"])
            message_id = f"msg_{tx.random.getrandbits(128):032x}"
            payload = split({"webhook": name, "id": message_id, "message": _message(tx, run, event, wait)})
            origin = Origin(trace=run.origin.trace, queue=subscription["queue"] or _served_queue(run))
            tx.then(_dispatch, dispatch.Order(job, payload, origin))


def _dispatch(tx: Tx, order: dispatch.Order) -> None:
    ids = tx.new_ids(1)
    # A message is small, and must not fail the commit of its run however low the capacity is set.
    dispatch.launch(tx, [dispatch.prepare(dataclasses.replace(tx, capacity=Capacity()), order)], ids)
