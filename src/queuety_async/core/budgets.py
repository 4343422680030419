"""Budgets: what a run may still do, and the ledgers of its own cost and of the tree caps over it.

Declared cost is held when a task is claimed and spent when it succeeds. A request that does not fit waits
if what is in its way may yet be released. Whatever a waiting request's own handler and ancestors hold is
pinned: it cannot come back first, so nobody waits for it, and waiters cannot deadlock.
"""

from __future__ import annotations

from operator import itemgetter

from queuety_async.core.run import Ledger, Origin, Run, Task
from queuety_async.core.state import reported_bytes
from queuety_async.core.tx import Failure, Tx
from queuety_async.errors import WorkflowFinished

TREE_LIMIT = "max_tree_cost_units"

_first = itemgetter(0)


def unsettled(run: Run) -> int:
    """What cancelled handlers still have reserved. It is reported as spent until they say what they used."""
    return sum(task.reserved for task in run.revoked.values()) if run.revoked else 0


def report(run: Run) -> dict[str, int]:
    """The limits that are set, and what has been used."""
    used = {
        "transitions": run.transitions,
        "cost_units": run.cost.spent + unsettled(run),
        "started_workflows": run.started,
        "public_state_bytes": reported_bytes(run.public_bytes),
    }
    return run.limits | used | ({"tree_cost_units": run.tree.spent + unsettled(run)} if run.tree else {})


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


def require_caps(tx: Tx, origin: Origin, action: str) -> None:
    """Refuse to let a run spend again once a cap over it has been purged, and its count with it."""
    if gone := [cap for cap in origin.caps or () if not tx.find(cap)]:
        raise WorkflowFinished(
            f"This run cannot be {action}: workflow {gone[0]}, whose tree cap covered it, was purged. "
            "Dispatch a new run."
        )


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
    # Work that declares no cost can still charge, so it does not start either once a limit is passed.
    if not is_limited(run) or not _shortfall(tx, run, units, counting="all" if units else None):
        return True
    if reason := _shortfall(tx, run, units):
        return reason
    for ancestor, holder in _holders_above(tx, run):
        _pin(tx, ancestor, holder, holder.held + holder.reserved)
        task.pinning = True
    pin_enclosing(tx, run, task, enclosing)
    return _shortfall(tx, run, units, counting="pinned") or False


def pin_enclosing(tx: Tx, run: Run, task: Task, enclosing: int) -> None:
    _pin(tx, run, task, max(task.pinned, task.held + min(enclosing, task.reserved)))


def _holders_above(tx: Tx, run: Run) -> list[tuple[Run, Task]]:
    """The running tasks of the ancestors that share a cap with the run."""
    holders = []
    ancestor: Run | None = run
    top = min(run.origin.caps or [run.id])
    while ancestor and ancestor.parent and ancestor.id != top:
        if ancestor := tx.find(ancestor.parent):
            holders += [(ancestor, task) for task in ancestor.claimed.values()]
    return holders


def competes(tx: Tx, run: Run, task: Task, other: Run) -> bool:
    """Whether the other run could wait for the task's reservations. A descendant pins them instead."""
    shared = {run.id, *(run.origin.caps or ())}.intersection([other.id, *(other.origin.caps or ())])
    return bool(shared) and (run, task) not in _holders_above(tx, other)


def pin_for_awaited(tx: Tx, run: Run, task: Task, *, reservations: bool) -> None:
    """The handler waits for other runs, which must not wait for its funds. Its declared cost is as good as spent."""
    _pin(tx, run, task, max(task.pinned, task.held + task.reserved * reservations))


def stop_waiting(tx: Tx, run: Run, task: Task, stuck: int = 0) -> None:
    """A request is over, so only what is `stuck` behind the task's other waiting requests stays pinned."""
    _pin(tx, run, task, min(task.pinned, task.held + stuck))
    if task.pinning:
        task.pinning = False
        tx.then(_unpin_above, run)


def _unpin_above(tx: Tx, run: Run) -> None:
    """Requests that still wait pin what they need again, each time they ask."""
    for ancestor, holder in _holders_above(tx, run):
        _pin(tx, ancestor, holder, min(holder.pinned, holder.held))


def unreserve(tx: Tx, run: Run, task: Task, units: int) -> None:
    task.reserved -= units
    post(tx, run, reserved=-units)
    _pin(tx, run, task, min(task.pinned, task.held + task.reserved))


def release(tx: Tx, run: Run, task: Task) -> None:
    """Give back the task's hold, but not its reservations."""
    if task.pinning:
        stop_waiting(tx, run, task)
    post(tx, run, held=-task.held, pinned=-task.pinned)
    task.held = task.pinned = 0
