"""Commands that pause queues and set cost budgets. Both live in the policy record, which every commit checks."""

from __future__ import annotations

from queuety_async.core import allowances, limits
from queuety_async.core.tx import Tx


def set_paused(tx: Tx, queue: str, paused: bool) -> None:
    """Command."""
    others = {*tx.policy.get("paused", ())} - {queue}
    tx.set_policy("paused", sorted(others | {queue} if paused else others))


def set_budget(tx: Tx, scope: str, cost_units: int | None, period: float | None) -> None:
    """Command. `scope` is `queue:<name>` or `group:<name>`."""
    # A group's budget also replaces its default of one at a time.
    names = [limits.record_name(kind, scope) for kind in ("budget", "gate", "running")]
    tx.need_records(names)
    _, old_period = tx.policy.get("budgets", {}).get(scope, (None, None))
    limits.change_period(tx.record(names[0]), old_period, None if cost_units is None else period)
    was_shut = limits.spent(tx, tx.record(names[1]))
    limits.change_period(tx.record(names[1]), None, None)
    budgets = {name: budget for name, budget in tx.policy.get("budgets", {}).items() if name != scope}
    tx.set_policy("budgets", budgets if cost_units is None else budgets | {scope: [cost_units, period]})
    for each in allowances.load(tx, [scope]):
        if was_shut or limits.spent(tx, each.budget) > each.capacity:
            allowances.shut_if_used_up(tx, each)
    for name in names:
        limits.reopen(tx, tx.record(name))
