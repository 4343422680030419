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
from queuety_async.values import Capacity, split

HANDLER: Final = "queuety.webhook"
SECTION: Final = "webhooks"
"""The key of the subscriptions in the policy record."""

_AT_ONCE = 16
"""Deliveries in flight to one subscriber, across all processes."""


def _store(tx: Tx, name: str, subscription: dict[str, Any]) -> None:
    tx.set_policy(SECTION, tx.policy.get(SECTION, {}) | {name: subscription})


def subscribe(tx: Tx, name: str, subscription: dict[str, Any], keep_secret: bool) -> str:
    """Command: add or replace a subscription, and return its secret."""
    # A program that subscribes at every start neither cuts a rotation short nor wakes an endpoint that is gone.
    if old := tx.policy.get(SECTION, {}).get(name):
        if keep_secret or old["secret"] == subscription["secret"]:
            subscription = subscription | {"secret": old["secret"], "old_secrets": _old_secrets(old, tx.now)}
        if old["url"] == subscription["url"]:
            subscription = subscription | {"disabled_at": old.get("disabled_at")}
    _store(tx, name, subscription)
    return str(subscription["secret"])


def _old_secrets(subscription: dict[str, Any], now: float) -> dict[str, float]:
    """The replaced secrets that still sign, each with the time when it stops."""
    return {secret: until for secret, until in subscription.get("old_secrets", {}).items() if until > now}


def signing_secrets(subscription: dict[str, Any], now: float) -> list[str]:
    return [subscription["secret"], *_old_secrets(subscription, now)]


def rotate(tx: Tx, name: str, secret: str, overlap: float) -> bool:
    """Command. No earlier secret signs for longer than `overlap`. Returns whether there is such a subscription."""
    if subscription := tx.policy.get(SECTION, {}).get(name):
        end = tx.now + overlap
        earlier = _old_secrets(subscription, tx.now) | {subscription["secret"]: end}
        kept = {old: min(until, end) for old, until in earlier.items() if overlap and old != secret}
        _store(tx, name, subscription | {"secret": secret, "old_secrets": kept})
    return bool(subscription)


def enable(tx: Tx, name: str) -> bool:
    """Command. Returns whether there is such a subscription."""
    if subscription := tx.policy.get(SECTION, {}).get(name):
        _store(tx, name, subscription | {"disabled_at": None})
    return bool(subscription)


def disable(tx: Tx, name: str, url: str) -> bool:
    """Command: `url` is gone. Returns whether that is still the subscription's URL."""
    subscription = tx.policy.get(SECTION, {}).get(name)
    if not subscription or subscription["url"] != url:
        return False
    _store(tx, name, subscription | {"disabled_at": subscription.get("disabled_at") or tx.now})
    return True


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
        if subscription.get("disabled_at"):
            continue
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
