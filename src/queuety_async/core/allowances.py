"""Charges and reservations under the cost budget of a queue or group that has a period.

A charge joins the budget's window, and a reservation is held in it. Any call may charge, so every call also
passes the budget's gate, a limit of its own. The gate is shut while charges have used the budget up, and while
a reservation waits, which new calls would starve. A full budget alone leaves it open for calls that are free.

A task that waits holds a place in the gate. Its entry under `asking` is the most that may be held in the
budget for its request to fit (`None` if it waits for another budget), and what it holds there and cannot give back.
"""

from __future__ import annotations

from typing import NamedTuple

from queuety_async.core import limits, tasks
from queuety_async.core.records import Record
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Call


class Allowance(NamedTuple):
    scope: str
    capacity: int
    period: float
    budget: Record
    gate: Record


def load(tx: Tx, scopes: list[str]) -> list[Allowance]:
    budgets = tx.policy.get("budgets", {})
    names = {
        scope: (limits.record_name("budget", scope), limits.record_name("gate", scope))
        for scope in scopes
        if scope in budgets and budgets[scope][1]
    }
    tx.need_records(name for pair in names.values() for name in pair)
    return [
        Allowance(scope, budgets[scope][0], budgets[scope][1], tx.record(budget), tx.record(gate))
        for scope, (budget, gate) in names.items()
    ]


def over(tx: Tx, run: Run, call: Call | None) -> list[Allowance]:
    """The allowances that a call draws on. A command asks for them before it changes anything."""
    if call is None or "budgets" not in tx.policy:
        return []
    return load(tx, [f"queue:{tasks.queue_of(run, call)}", limits.scope_of(run, call)])


def shut_if_used_up(tx: Tx, each: Allowance) -> None:
    if until := limits.time_to_shed(tx, each.budget, limits.spent(tx, each.budget) + 1 - each.capacity):
        limits.set_window(each.gate, [[until, 1]], each.period)


def charge(tx: Tx, allowances: list[Allowance], units: int) -> None:
    for each in allowances if units > 0 else ():
        limits.spend(tx, each.budget, units, each.period)
        shut_if_used_up(tx, each)


def reserve(tx: Tx, run: Run, task: Task, allowances: list[Allowance], units: int) -> None:
    for each in allowances if units else ():
        limits.hold(tx, run, task, each.budget, limits.held(task, each.budget.name) + units)
        limits.contents(each.budget)["period"] = each.period


def unreserve(tx: Tx, run: Run, task: Task, units: int) -> None:
    """By what the task holds rather than by the policy, which may have changed since it reserved."""
    for name, weight in task.limits or ():
        record = tx.record(name)
        if units and record.value.get("period") and "asking" not in record.value:
            limits.hold(tx, run, task, record, max(0, weight - units))


def room(tx: Tx, task: Task, each: Allowance) -> int:
    """What the task may still spend, its own reservations included."""
    others = each.budget.value["used"] - limits.held(task, each.budget.name) if each.budget.value else 0
    return each.capacity - limits.spent(tx, each.budget) - others


def fits(tx: Tx, run: Run, task: Task, allowances: list[Allowance], units: int, enclosing: int) -> bool | str:
    """As `budgets.fits`, except that a request also waits for what is spent to leave the window."""
    me = limits.holder(run, task)
    short = []
    for each in allowances:
        limits.follow_clock(tx, each.budget, each.period)
        own = limits.held(task, each.budget.name)
        if units and room(tx, task, each) - own < units:
            asking = (each.gate.value or {}).get("asking", {})
            pinned = min(enclosing, own) + sum(entry[1] for key, entry in asking.items() if key != me)
            if pinned + units > each.capacity:
                aside = f" beside {pinned} that waiting calls have set aside" if pinned else ""
                return f"The cost budget of {each.scope} is {each.capacity}, and one call reserves {units}{aside}."
            short.append(each)
    for each in allowances if short else ():
        pinned = min(enclosing, limits.held(task, each.budget.name))
        if each in short or pinned:
            limits.hold(tx, run, task, each.gate, 1)
            each.gate.value.setdefault("asking", {})[me] = [each.capacity - units if each in short else None, pinned]
        else:
            _leave(tx, run, task, each.gate)
    if short:
        limits.note_waiting(tx, run, task)
    return not short


def _leave(tx: Tx, run: Run, task: Task, gate: Record) -> None:
    if gate.value and gate.value.get("asking", {}).pop(limits.holder(run, task), None):
        limits.hold(tx, run, task, gate, 0)


def stop_asking(tx: Tx, run: Run, task: Task) -> None:
    for name, _ in task.limits or ():
        _leave(tx, run, task, tx.record(name))


def held_against(tx: Tx, run: Run, task: Task) -> Record | None:
    """A budget in which others must give something back before the task's waiting request can fit."""
    for name, _ in task.limits or ():
        most, _ = tx.record(name).value.get("asking", {}).get(limits.holder(run, task), (None, 0))
        if most is not None:
            budget = tx.record(name.replace(":gate:", ":budget:", 1))
            if budget.value and budget.value["used"] > most:
                return budget
    return None
