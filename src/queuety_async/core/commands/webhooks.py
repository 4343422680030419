"""Commands that manage webhook subscriptions, which live in the policy record."""

from __future__ import annotations

from msgspec.structs import replace

from queuety_async.core.model.records import Subscription
from queuety_async.core.model.tx import Tx


def _store(tx: Tx, subscription: Subscription) -> None:
    tx.set_policy(replace(tx.policy, webhooks=tx.policy.webhooks | {subscription.name: subscription}))


def subscribe(tx: Tx, new: Subscription, keep_secret: bool) -> str:
    """Add or replace a subscription, and return its secret."""
    # A program that subscribes at every start neither cuts a rotation short nor wakes an endpoint that is gone.
    if old := tx.policy.webhooks.get(new.name):
        if keep_secret or old.secret == new.secret:
            new = replace(new, secret=old.secret, old_secrets=old.still_signing(tx.now))
        if old.url == new.url:
            new = replace(new, disabled_at=old.disabled_at)
    _store(tx, new)
    return new.secret


def rotate(tx: Tx, name: str, secret: str, overlap: float) -> bool:
    """No earlier secret signs for longer than `overlap`. Returns whether there is such a subscription."""
    if subscription := tx.policy.webhooks.get(name):
        end = tx.now + overlap
        earlier = subscription.still_signing(tx.now) | {subscription.secret: end}
        kept = {old: min(until, end) for old, until in earlier.items() if overlap and old != secret}
        _store(tx, replace(subscription, secret=secret, old_secrets=kept))
    return bool(subscription)


def enable(tx: Tx, name: str) -> bool:
    """Returns whether there is such a subscription."""
    if subscription := tx.policy.webhooks.get(name):
        _store(tx, replace(subscription, disabled_at=None))
    return bool(subscription)


def disable(tx: Tx, name: str, url: str) -> bool:
    """`url` is gone. Returns whether that is still the subscription's URL."""
    subscription = tx.policy.webhooks.get(name)
    if not subscription or subscription.url != url:
        return False
    _store(tx, replace(subscription, disabled_at=subscription.disabled_at or tx.now))
    return True


def unsubscribe(tx: Tx, name: str) -> bool:
    """Returns whether there was such a subscription."""
    others = {**tx.policy.webhooks}
    existed = bool(others.pop(name, None))
    tx.set_policy(replace(tx.policy, webhooks=others))
    return existed
