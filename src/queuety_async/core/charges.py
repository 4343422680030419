"""Commands by which a running handler records and reserves real spend. Each carries the attempt's claim."""

from __future__ import annotations

from queuety_async.core import allowances, attempts, budgets, tasks
from queuety_async.core.attempts import Claim
from queuety_async.core.run import Run
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Call
from queuety_async.errors import ClaimLost


def _call_named(run: Run, handler: str) -> Call | None:
    return next((part for part in run.definition.parts if isinstance(part, Call) and part.handler == handler), None)


def charge(tx: Tx, claim: Claim, units: int, drawn: int, handler: str) -> str | None:
    """Record spend, of which `drawn` was reserved. Returns the breach, if this passed a limit.

    Money spent is spent, so even an attempt that lost its claim is heard. Its reservation was forfeited then.
    """
    found = attempts.find(tx, claim)
    run, task = found or (tx.run(claim.run), None)
    shared = allowances.over(tx, run, tasks.call_of(run, task) if task else _call_named(run, handler))
    still_reserved = min(drawn, task.reserved) if task else 0
    units -= drawn - still_reserved
    if task:
        allowances.unreserve(tx, run, task, still_reserved)
        budgets.unreserve(tx, run, task, still_reserved)
    allowances.charge(tx, shared, units)
    budgets.post(tx, run, units)
    place = (task.step, task.visit, tasks.branch_of(task)) if task else (run.step, run.visit, None)
    tx.log(run, "charge", *place, handler, units, False)
    if task is None or run.outcome or not units or task.id in run.revoked:
        return None
    task.breach = budgets.overspent(tx, run) or task.breach
    return task.breach


def reserve(tx: Tx, claim: Claim, units: int, enclosing: int, stuck: int) -> bool | str:
    """Set units aside; or return False if they may fit later, or else the refusal.

    `stuck` is held around the attempt's other waiting requests, and `enclosing` around this one alone.
    """
    run, task = attempts.require(tx, claim)
    if task.id in run.revoked:
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled.")
    shared = allowances.over(tx, run, tasks.call_of(run, task))
    verdict = budgets.fits(tx, run, task, units, enclosing + stuck)
    if verdict is True and not (verdict := allowances.fits(tx, run, task, shared, units, enclosing + stuck)):
        budgets.pin_enclosing(tx, run, task, enclosing + stuck)
        return False
    allowances.stop_asking(tx, run, task)
    if verdict:
        budgets.stop_waiting(tx, run, task, stuck)
    if verdict is True:
        task.reserved += units
        budgets.post(tx, run, reserved=units)
        allowances.reserve(tx, run, task, shared, units)
    return verdict


def withdraw_request(tx: Tx, claim: Claim) -> None:
    if found := attempts.find(tx, claim):
        budgets.stop_waiting(tx, *found)
        allowances.stop_asking(tx, *found)


def close_reservation(tx: Tx, claim: Claim, left: int, cut_short: bool) -> None:
    """What is left of a block that was cut short may have been used, so it counts as spent."""
    found = attempts.find(tx, claim)
    if not found:
        return
    run, task = found
    left = min(left, task.reserved)
    allowances.charge(tx, allowances.over(tx, run, tasks.call_of(run, task)), left * cut_short)
    allowances.unreserve(tx, run, task, left)
    if left and cut_short:
        tasks.forfeit(tx, run, task, left)
    else:
        budgets.unreserve(tx, run, task, left)


def remaining(tx: Tx, claim: Claim) -> int | None:
    """What the tightest limit still allows this task, its own open reservations included."""
    run, task = attempts.require(tx, claim)
    room = [
        limit - ledger.spent - ledger.held - ledger.reserved + task.reserved
        for ledger, owner, name in budgets.ledgers(tx, run)
        if (limit := owner.limits.get(name)) is not None
    ]
    room += [allowances.room(tx, task, each) for each in allowances.over(tx, run, tasks.call_of(run, task))]
    return max(0, min(room)) if room else None
