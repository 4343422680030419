"""Budgets: what a run may still do, and the ledgers of its own cost and of the tree caps over it.

Declared cost is held when a task is claimed and spent when it succeeds. A request that does not fit waits
if what is in its way may yet be released. Whatever a waiting request's own handler and ancestors hold is
pinned: it cannot come back first, so nobody waits for it, and waiters cannot deadlock.
"""

from __future__ import annotations

from operator import itemgetter

from queuety_async.core.run import Ledger, Run, Task
from queuety_async.core.state import reported_bytes
from queuety_async.core.tx import Failure, Tx

TREE_LIMIT = "max_tree_cost_units"

_first = itemgetter(0)


def report(run: Run) -> dict[str, int]:
    """The limits that are set, and what has been used."""
    used = {
        "transitions": run.transitions,
        "cost_units": run.cost.spent,
        "started_workflows": run.started,
        "public_state_bytes": reported_bytes(run.public_bytes),
    }
    return run.limits | used | ({"tree_cost_units": run.tree.spent} if run.tree else {})


def check(run: Run, name: str, needed: int, what: str) -> None:
    limit = run.limits.get(name)
    if limit is not None and needed > limit:
        raise Failure(run, "BudgetExceeded", f"{name} is {limit}, and {what.format(needed)}.")


def check_transition(run: Run) -> None:
    if run.limits:
        check(run, "max_transitions", run.transitions + 1, "this step would be transition {}")


def check_items(run: Run, count: int) -> None:
    check(run, "max_for_each_items", count, "the step has {} items")


def ledgers(tx: Tx, run: Run) -> list[tuple[Ledger, Run, str]]:
    """Each ledger the run's cost counts in, with the run that owns it and the name of its limit."""
    found = [(run.cost, run, "max_cost_units")]
    if run.tree:
        found.append((run.tree, run, TREE_LIMIT))
    for cap in run.origin.caps or ():
        if (owner := tx.find(cap)) and owner.tree:
            found.append((owner.tree, owner, TREE_LIMIT))
    return found


def post(tx: Tx, run: Run, spent: int = 0, held: int = 0, reserved: int = 0, pinned: int = 0) -> None:
    for ledger in map(_first, ledgers(tx, run)) if run.tree or run.origin.caps else (run.cost,):
        ledger.spent += spent
        ledger.held += held
        ledger.reserved += reserved
        ledger.pinned += pinned


def _shortfall(tx: Tx, run: Run, units: int, *, counting: str | None = None) -> str | None:
    """Why `units` more do not fit beside what is spent and, if named, beside a kind of hold."""
    for ledger, owner, name in ledgers(tx, run):
        limit = owner.limits.get(name)
        aside = {"all": ledger.held + ledger.reserved, "held": ledger.held, "pinned": ledger.pinned, None: 0}[counting]
        if limit is not None and ledger.spent + aside + units > limit:
            whose = "" if owner is run else f" of workflow {owner.id}"
            figures = [
                f"{ledger.spent} spent",
                aside and f"{aside} set aside",
                units and f"{units} more needed",
            ]
            total = ledger.spent + aside + units
            return f"{name}{whose} is {limit}, and the cost would be {total} ({', '.join(f for f in figures if f)})."
    return None


def is_limited(run: Run) -> bool:
    return bool(run.limits or run.origin.caps)


def check_cost(tx: Tx, run: Run, units: int) -> None:
    """Fail the run if `units` more could not be paid even if every hold were released."""
    if units and is_limited(run) and (reason := _shortfall(tx, run, units)):
        raise Failure(run, "BudgetExceeded", reason)


def overspent(tx: Tx, run: Run) -> str | None:
    return _shortfall(tx, run, 0, counting="held")


def _pin(tx: Tx, run: Run, task: Task, amount: int) -> None:
    post(tx, run, pinned=amount - task.pinned)
    task.pinned = amount


def fits(tx: Tx, run: Run, task: Task, units: int, enclosing: int = 0) -> bool | str:
    """True if `units` fit now, False if they may later, or the reason why they never will.

    `enclosing` is what the reservations around this and the task's other waiting requests still hold.
    """
    if not units or not is_limited(run) or not _shortfall(tx, run, units, counting="all"):
        return True
    if reason := _shortfall(tx, run, units):
        return reason
    ancestors = []
    ancestor: Run | None = run
    top = min(run.origin.caps or [run.id])
    while ancestor and ancestor.parent and ancestor.id != top:
        if ancestor := tx.find(ancestor.parent):
            ancestors.append(ancestor)
    for ancestor in ancestors:
        for holder in ancestor.claimed.values():
            _pin(tx, ancestor, holder, holder.held + holder.reserved)
    _pin(tx, run, task, max(task.pinned, task.held + min(enclosing, task.reserved)))
    return _shortfall(tx, run, units, counting="pinned") or False


def stop_waiting(tx: Tx, run: Run, task: Task, stuck: int) -> None:
    """A request has its verdict, so only what is `stuck` behind the task's other waiting requests stays pinned."""
    _pin(tx, run, task, min(task.pinned, task.held + stuck))


def unreserve(tx: Tx, run: Run, task: Task, units: int) -> None:
    task.reserved -= units
    post(tx, run, reserved=-units)
    _pin(tx, run, task, min(task.pinned, task.held + task.reserved))


def release(tx: Tx, run: Run, task: Task) -> int:
    """Give back the task's hold. Returns what it left reserved, which may have been used and so is spent."""
    forfeited = task.reserved
    post(tx, run, forfeited, -task.held, -forfeited, -task.pinned)
    task.held = task.reserved = task.pinned = 0
    return forfeited
