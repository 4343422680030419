"""Commands that pause queues and set cost budgets. Both live in the policy record, which every commit checks."""

from __future__ import annotations

from typing import Any

from queuety_async.core import limits
from queuety_async.core.records import POLICY
from queuety_async.core.tx import Tx


def _set_policy(tx: Tx, key: str, value: Any) -> None:
    record = tx.record(POLICY)
    # Empty entries are dropped, because having no policy at all is the fast path of every claim.
    tx.policy = {name: entry for name, entry in {**(record.value or {}), key: value}.items() if entry}
    record.value = tx.policy or None


def set_paused(tx: Tx, queue: str, paused: bool) -> None:
    """Command."""
    others = {*tx.policy.get("paused", ())} - {queue}
    _set_policy(tx, "paused", sorted(others | {queue} if paused else others))


def set_budget(tx: Tx, scope: str, cost_units: int | None, period: float | None) -> None:
    """Command. `scope` is `queue:<name>` or `group:<name>`."""
    # A group's budget also replaces its default of one at a time.
    names = [limits.record_name(kind, scope) for kind in ("budget", "running")]
    tx.need_records(names)
    budgets = {name: budget for name, budget in tx.policy.get("budgets", {}).items() if name != scope}
    _set_policy(tx, "budgets", budgets if cost_units is None else budgets | {scope: [cost_units, period]})
    for name in names:
        limits.reopen(tx, tx.record(name))
