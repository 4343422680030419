"""Commands that pause queues and set cost budgets. Both live in the policy record, which every commit checks."""

from __future__ import annotations

from msgspec.structs import replace

from queuety_async.core.model import hidden
from queuety_async.core.model.records import Budget
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits, periods


def set_paused(tx: Tx, queue: str, paused: bool) -> None:
    others = {*tx.policy.paused} - {queue}
    tx.set_policy(replace(tx.policy, paused=tuple(sorted(others | {queue} if paused else others))))


def set_budget(tx: Tx, scope: str, cost_units: int | None, period: float | None, money: bool) -> None:
    """`scope` is `queue:<name>` or `group:<name>`."""
    # A group's budget also replaces its default of one at a time.
    names = [limits.record_name(kind, scope) for kind in ("budget", "gate", "running", "forecast")]
    budget, gate, running, forecast = map(tx.record_named, hidden.need(tx, names))
    budgets = {**tx.policy.budgets}
    old = budgets.pop(scope, None)
    if cost_units is not None:
        budgets[scope] = Budget(cost_units, period, money)
    limits.change_period(budget, old.period if old else None, None if cost_units is None else period)
    if forecast.value and not (cost_units and period):
        forecast.value.usual, forecast.value.trials = {}, {}
    was_shut = limits.view(gate).spent_at(tx.now)
    limits.change_period(gate, None, None)
    tx.set_policy(replace(tx.policy, budgets=budgets))
    for each in periods.load(tx, [scope]):
        if was_shut or each.account.left(tx.now) < 0:
            periods.shut_if_used_up(tx, each)
    for record in (budget, gate, running, forecast):
        limits.reopen(tx, record)
