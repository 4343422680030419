"""Named budgets: accounts that any runs may draw on, by the calendar or prepaid. Each is a record of its own.

A call that a budget makes wait joins a line, which workers pass over until the next period or a top-up, as they do at
a shared limit. The first call that does not fit closes its line again, so there is one for each power of two: a large
call holds up no small one, and a top-up need not look at every call.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from queuety_async.core.calendar import spans
from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER, Account, Hold, NamedAccount, Terms
from queuety_async.core.model.records import BUDGET, BUDGET_LINE, CLOCK_SLACK, Policy
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.errors import UnknownBudget

_LOW = 0.8


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name))


def terms_of(name: str, account: NamedAccount | None, policy: Policy) -> Terms | None:
    """Its own, or else those of the longest pattern that it matches."""
    if account and account.own:
        return account.own
    matching = [pattern for pattern in policy.patterns if _matches(pattern, name)]
    return policy.patterns[max(matching, key=len)] if matching else None


def bring_up_to_date(account: NamedAccount, terms: Terms | None, now: float) -> NamedAccount:
    if account.ends is not None and now >= account.ends:
        account.period += 1
        account.before = (account.spent + account.held, account.added)
        account.spent = account.held = account.declared = account.added = account.alerted = 0
        account.terms = None
    elif now < account.began - CLOCK_SLACK:  # A clock that ran fast ended the last period, and has come back.
        (spent, added), account.before = account.before, (0, 0)
        account.spent, account.added, account.terms = account.spent + spent, account.added + added, None
    if account.terms != terms:  # New terms move the period's ends, but give back nothing that was spent.
        account.began, account.ends = spans.around(now, terms.per, terms.timezone) if terms and terms.per else (0, None)
        account.terms, account.money = terms, bool(terms and terms.money)
    account.limit = terms.units + account.added if terms else None
    return account


def account(tx: Tx, name: str) -> NamedAccount:
    """It is worked out once in each transaction."""
    if (found := tx.budgets.get(name)) is None:
        record = tx.record(BUDGET, name)
        record.value = record.value or NamedAccount()
        found = tx.budgets[name] = bring_up_to_date(record.value, terms_of(name, record.value, tx.policy), tx.now)
    return found


def accounts(tx: Tx, run: Run) -> list[NamedAccount]:
    return [account(tx, name) for name in run.origin.budgets or ()]


def require(tx: Tx, names: list[str]) -> None:
    tx.need_budgets(names)
    for name in names:
        if not terms_of(name, tx.record(BUDGET, name).value, tx.policy):
            raise UnknownBudget(
                f"There is no budget {name!r}. Set it, or a pattern that matches it: q.budgets.set(...)."
            )


def hold(tx: Tx, run: Run, task: Task, units: int) -> None:
    drawn_on = accounts(tx, run)
    at = max(tx.now, *(each.began for each in drawn_on))  # Another process's clock may be a little ahead.
    task.holds = [*(task.holds or ()), Hold(units, at, [each.period for each in drawn_on])]


def current(tx: Tx, run: Run, held: Hold) -> Iterator[NamedAccount]:
    """The accounts that are still in the period of this hold."""
    return (each for each, period in zip(accounts(tx, run), held.periods, strict=True) if each.period == period)


def take(task: Task, units: int) -> list[Hold]:
    """So much of the task's reservations, oldest first."""
    taken = []
    while units and task.holds and len(task.holds) > 1:
        oldest = task.holds[1]
        taken.append(Hold(min(units, oldest.units), oldest.at, oldest.periods))
        units -= taken[-1].units
        oldest.units -= taken[-1].units
        if not oldest.units:
            del task.holds[1]
    return taken


def unclaimed(name: str, each: NamedAccount, holders: Iterable[tuple[Run, Task]]) -> tuple[int, int]:
    """The declared and the reserved units in the account that none of these tasks holds."""
    declared, reserved = each.declared, each.held - each.declared
    for run, task in holders:
        if task.holds and run.origin.budgets and name in run.origin.budgets:
            place = run.origin.budgets.index(name)
            declared -= task.declared * (task.holds[0].periods[place] == each.period)
            reserved -= sum(held.units for held in task.holds[1:] if held.periods[place] == each.period)
    return max(0, declared), max(0, reserved)


def would_wait(each: Account, units: int) -> bool:
    """Whether a request that does not fit waits for a new period or a top-up, rather than fail."""
    if not (isinstance(each, NamedAccount) and each.terms and each.terms.waits):
        return False
    return each.terms.per is None or units <= each.terms.units


def line_up(tx: Tx, run: Run, task: Task, name: str, units: int, queue: str, handler: str) -> None:
    size, each = units.bit_length(), account(tx, name)
    record = tx.record(BUDGET_LINE, f"{size}:{name}")
    record.value, record.closed_until = True, each.ends or NEVER
    each.lines = sorted({size, *each.lines})
    each.crowded |= units <= each.left(tx.now)
    task.lane = lanes.task_lane(lanes.LIMITED, record.name, queue, handler, run.origin.fairness_key)


def open_lines(tx: Tx, name: str) -> None:
    """Have the calls that wait at the budget ask again."""
    each = account(tx, name)
    lines = [f"{BUDGET_LINE.name}{size}:{name}" for size in each.lines]
    tx.need_records(lines)
    for record in map(tx.record_named, lines):
        record.value = record.closed_until = None
    each.lines, each.crowded = [], False


def note_release(tx: Tx, run: Run) -> None:
    for name in run.origin.budgets or ():
        if account(tx, name).crowded:
            tx.then(open_lines, name)


def alert(tx: Tx, run: Run, name: str, *, empty: bool = False) -> None:
    """Each of the two is told once in a period, and again after a top-up has lifted the budget out of it."""
    each = account(tx, name)
    level = 2 if empty else level_of(each)
    tx.alerts += [(run, name, event) for event in ("budget_low", "budget_empty")[each.alerted : level]]
    each.alerted = max(each.alerted, level)


def level_of(each: NamedAccount) -> int:
    return 0 if each.limit is None else (each.spent >= _LOW * each.limit) + (each.spent >= each.limit)
