"""Commands by which a running handler records and reserves real spend. Each carries the attempt's claim."""

from __future__ import annotations

import math

from queuety_async.core.lifecycle import attempts
from queuety_async.core.lifecycle.attempts import Claim
from queuety_async.core.model.events import Charged
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import budgets, forecasts, limits, periods, usage
from queuety_async.definition.money import Money
from queuety_async.definition.steps import Call
from queuety_async.errors import ClaimLost

_PLAIN = usage.Details()


def _call_named(run: Run, handler: str) -> Call | None:
    return next((part for part in run.definition.parts if isinstance(part, Call) and part.handler == handler), None)


def charge(tx: Tx, claim: Claim, units: int, drawn: int, handler: str, details: usage.Details = _PLAIN) -> str | None:
    """Record spend, of which `drawn` was reserved. Returns the breach, if this passed a limit.

    Money spent is spent, so even an attempt that lost its claim is heard. Its reservation was forfeited then.
    """
    found = attempts.find(tx, claim)
    run, task = found or (tx.run(claim.run), None)
    shared = periods.over(tx, run, call_of(run, task) if task else _call_named(run, handler))
    still_reserved = min(drawn, task.reserved) if task else 0
    units -= drawn - still_reserved
    if task:
        forecasts.note_charge(task, handler, shared, units - still_reserved)
        periods.unreserve(tx, run, task, still_reserved)
        budgets.unreserve(tx, run, task, still_reserved, units, details)
    else:
        budgets.charge(tx, run, units, details)
    periods.charge(tx, shared, units)
    place = (task.step, task.visit, task.branch) if task else (run.step, run.visit, None)
    tx.log(run, Charged, *place, handler, units, False)
    if task is None or run.outcome or not units or task.id in run.revoked:
        return None
    task.breach = budgets.overspent(tx, run) or task.breach
    return task.breach


def reserve(tx: Tx, claim: Claim, units: int, enclosing: int, stuck: int) -> bool | str | None:
    """Set units aside; or return False if they may fit soon, `None` if a named budget says to wait, or the refusal.

    `stuck` is held around the attempt's other waiting requests, and `enclosing` around this one alone.
    """
    run, task = attempts.require(tx, claim)
    if task.id in run.revoked:
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled.")
    shared = periods.over(tx, run, call_of(run, task))
    if run.origin.budgets and units and budgets.waits_at(tx, run, task, task.declared + stuck + enclosing + units):
        withdraw_request(tx, claim)
        return None
    verdict = budgets.fits(tx, run, task, units, enclosing + stuck)
    forecasts.note_reservation(tx, call_of(run, task).handler, shared)
    if verdict is True and not (verdict := periods.fits(tx, run, task, shared, units, enclosing + stuck)):
        budgets.pin_enclosing(tx, run, task, enclosing + stuck)
        return False
    periods.stop_asking(tx, run, task)
    if verdict:
        budgets.stop_waiting(tx, run, task, stuck)
    if verdict is True:
        budgets.reserve(tx, run, task, units)
        periods.reserve(tx, run, task, shared, units)
    return verdict


def withdraw_request(tx: Tx, claim: Claim) -> None:
    if found := attempts.find(tx, claim):
        budgets.stop_waiting(tx, *found)
        periods.stop_asking(tx, *found)


def close_reservation(tx: Tx, claim: Claim, left: int, cut_short: bool) -> None:
    """What is left of a block that was cut short may have been used, so it counts as spent."""
    found = attempts.find(tx, claim)
    if not found:
        return
    run, task = found
    left = min(left, task.reserved)
    periods.charge(tx, periods.over(tx, run, call_of(run, task)), left * cut_short)
    periods.unreserve(tx, run, task, left)
    (budgets.forfeit if left and cut_short else budgets.unreserve)(tx, run, task, left)


def remaining(tx: Tx, claim: Claim) -> int | None:
    """What the tightest limit still allows this task, its own open reservations included."""
    run, task = attempts.require(tx, claim)
    shared = periods.over(tx, run, call_of(run, task))
    rooms = [account.room(tx.now) + task.reserved for account in budgets.accounts(tx, run)]
    rooms += [each.account.room(tx.now) + limits.held(task, each.record) for each in shared]
    in_money = any(account.money and account.limit is not None for account in budgets.accounts(tx, run))
    in_money |= any(tx.policy.budgets[each.scope].money for each in shared)
    return None if min(rooms) == math.inf else (Money if in_money else int)(max(0, min(rooms)))
