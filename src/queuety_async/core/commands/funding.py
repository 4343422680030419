"""Commands that set, top up and remove named budgets."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from queuety_async.core.model.accounts import Terms
from queuety_async.core.model.records import BUDGET, TOP_UP
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import named
from queuety_async.errors import KeyConflict


def reconsider(tx: Tx, names: Sequence[str]) -> None:
    """Their terms may have changed, so the calls that wait at these budgets ask again."""
    tx.need_budgets(names)
    for name in names:
        tx.budgets.pop(name, None)
        account = named.account(tx, name)
        account.alerted = min(account.alerted, named.level_of(account))
        tx.record(BUDGET, name).closed_until = None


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


def add(tx: Tx, name: str, units: int, key: str | None) -> None:
    done = None if key is None else tx.record(TOP_UP, f"{len(name)}:{name}:{key}")
    named.require(tx, [name])
    if done and done.value is not None:
        if done.value != units:
            raise KeyConflict(0, f"The key {key!r} has added {done.value} to {name!r}, so it cannot add {units}.")
        return
    if done:
        done.value = units
    named.account(tx, name).added += units
    reconsider(tx, [name])


def follow_clock(tx: Tx, name: str) -> float:
    """Returns how far ahead the budget is rightly closed."""
    ends, record = named.account(tx, name).ends, tx.record(BUDGET, name)
    if record.closed_until != ends:
        record.closed_until = None
    return (ends or tx.now) - tx.now
