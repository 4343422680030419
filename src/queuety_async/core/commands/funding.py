"""Commands that set, top up and remove named budgets."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from queuety_async.core.model.accounts import Terms
from queuety_async.core.model.records import BUDGET, TOP_UP
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import named
from queuety_async.errors import InvalidPayload, KeyConflict


def reconsider(tx: Tx, names: Sequence[str]) -> None:
    """Their terms may have changed, so the calls that wait at these budgets ask again."""
    tx.need_budgets(names)
    for name in names:
        tx.budgets.pop(name, None)
        account = named.account(tx, name)
        account.alerted = min(account.alerted, named.level_of(account))
        tx.then(named.open_lines, name)


def set_terms(tx: Tx, name: str, terms: Terms | None) -> bool:
    """`None` removes them. Returns whether there were any before."""
    if "*" in name:
        patterns = {**tx.policy.patterns}
        existed = bool(patterns.pop(name, None))
        tx.set_policy(replace(tx.policy, patterns=patterns | ({name: terms} if terms else {})))
        tx.budgets.clear()
        return existed
    record = tx.record(BUDGET, name)
    if record.value is None and terms is None:
        return False
    account = named.account(tx, name)
    existed, account.own = bool(account.own), terms
    if not named.terms_of(name, account, tx.policy):
        account.spent = account.added = 0
    reconsider(tx, [name])
    return existed


def add(tx: Tx, name: str, units: int, key: str | None, money: bool) -> None:
    done = None if key is None else tx.record(TOP_UP, f"{len(name)}:{name}:{key}")
    named.require(tx, [name])
    if money and not named.account(tx, name).money:
        raise InvalidPayload(
            f"The budget {name!r} was not set in usd, so dollars cannot be added to it. Add a plain number of its "
            "units, or set it with usd(...)."
        )
    if done and done.value is not None:
        if done.value != units:
            raise KeyConflict(0, f"The key {key!r} has added {done.value} to {name!r}, so it cannot add {units}.")
        return
    if done:
        done.value = units
    named.account(tx, name).added += units
    reconsider(tx, [name])


def follow_clock(tx: Tx, line: str) -> float:
    """Returns how far ahead the line is rightly closed."""
    record = tx.record_named(line)
    ends = named.account(tx, line.split(":", 2)[2]).ends
    if record.closed_until != ends:
        record.closed_until = None
    return (ends or tx.now) - tx.now
