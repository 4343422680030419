"""Charges and reservations under the cost budget of a queue or group that has a period.

A charge joins the budget's window, and a reservation is held in it. Any call may charge, so every call also
passes the budget's gate, a limit of its own. The gate is shut while charges have used the budget up, and while
a reservation waits, which new calls would starve. A full budget alone leaves it open for calls that are free.
A task whose reservation waits holds a place in the gate.
"""

from __future__ import annotations

from typing import NamedTuple

from queuety_async.core.model import hidden
from queuety_async.core.model.accounts import Asking, SharedAccount, Spend
from queuety_async.core.model.kinds import queue_of
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits
from queuety_async.definition.steps import Call

_RECORDS = ("budget", "gate", "forecast")


class PeriodBudget(NamedTuple):
    scope: str
    capacity: int
    period: float
    record: limits.LimitRecord
    gate: limits.LimitRecord
    forecast: limits.LimitRecord

    @property
    def account(self) -> SharedAccount:
        return limits.view(self.record, self.capacity)


def load(tx: Tx, scopes: list[str]) -> list[PeriodBudget]:
    found = [
        (scope, budget.cost_units, budget.period, [limits.record_name(kind, scope) for kind in _RECORDS])
        for scope in scopes
        if (budget := tx.policy.budgets.get(scope)) and budget.period
    ]
    hidden.need(tx, [name for *_, names in found for name in names])
    return [
        PeriodBudget(scope, units, period, *(tx.record_named(hidden.name(tx.policy, name)) for name in names))
        for scope, units, period, names in found
    ]


def over(tx: Tx, run: Run, call: Call | None) -> list[PeriodBudget]:
    """Those that a call draws on. A command asks for them before it changes anything."""
    if call is None or not tx.policy.budgets:
        return []
    return load(tx, [f"queue:{queue_of(run, call)}", limits.scope_of(run, call)])


def shut_if_used_up(tx: Tx, budget: PeriodBudget) -> None:
    if until := budget.account.time_to_shed(1 - budget.account.left(tx.now), tx.now):
        limits.set_window(budget.gate, [Spend(until, 1)], budget.period)


def charge(tx: Tx, budgets: list[PeriodBudget], units: int) -> None:
    for each in budgets if units > 0 else ():
        limits.charge(tx, each.record, units, each.period)
        shut_if_used_up(tx, each)


def reserve(tx: Tx, run: Run, task: Task, budgets: list[PeriodBudget], units: int) -> None:
    for each in budgets if units else ():
        limits.hold(tx, run, task, each.record, limits.held(task, each.record) + units)
        each.account.period = each.period


def unreserve(tx: Tx, run: Run, task: Task, units: int) -> None:
    """By what the task holds rather than by the policy, which may have changed since it reserved."""
    for record in limits.held_by(tx, task) if units else ():
        if (account := limits.view(record)).period and account.asking is None:
            limits.hold(tx, run, task, record, max(0, limits.held(task, record) - units))


def fits(tx: Tx, run: Run, task: Task, budgets: list[PeriodBudget], units: int, enclosing: int) -> bool | str:
    """As `budgets.fits`, except that a request also waits for what is spent to leave the window."""
    me = limits.holder(run, task)
    short = []
    for each in budgets:
        limits.follow_clock(tx, each.record, each.period)
        if units and each.account.room(tx.now) < units:
            others = [asking.pinned for key, asking in (limits.view(each.gate).asking or {}).items() if key != me]
            pinned = min(enclosing, limits.held(task, each.record)) + sum(others)
            if pinned + units > each.capacity:
                aside = f" beside {pinned} that waiting calls have set aside" if pinned else ""
                return f"The cost budget of {each.scope} is {each.capacity}, and one call reserves {units}{aside}."
            short.append(each)
    for each in budgets if short else ():
        pinned = min(enclosing, limits.held(task, each.record))
        if each in short or pinned:
            limits.hold(tx, run, task, each.gate, 1)
            gate = limits.view(each.gate)
            gate.asking = {**(gate.asking or {}), me: Asking(each.capacity - units if each in short else None, pinned)}
        else:
            _leave(tx, run, task, each.gate)
    if short:
        limits.note_waiting(tx, run, task)
    return not short


def _leave(tx: Tx, run: Run, task: Task, gate: limits.LimitRecord) -> None:
    if (limits.view(gate).asking or {}).pop(limits.holder(run, task), None):
        limits.hold(tx, run, task, gate, 0)


def stop_asking(tx: Tx, run: Run, task: Task) -> None:
    for record in limits.held_by(tx, task):
        _leave(tx, run, task, record)


def held_against(tx: Tx, run: Run, task: Task) -> limits.LimitRecord | None:
    """A budget in which others must give something back before the task's waiting request can fit."""
    for gate in limits.held_by(tx, task):
        asking = (limits.view(gate).asking or {}).get(limits.holder(run, task))
        if asking and asking.most_held is not None:
            record = limits.record_of(tx, gate.name.replace(":gate:", ":budget:", 1))
            if limits.view(record).held > asking.most_held:
                return record
    return None
