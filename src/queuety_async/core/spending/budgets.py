"""Budgets: what a run may still do, and the accounts of its own cost, its tree caps and its named budgets.

Declared cost is held when a task is claimed and spent when it succeeds. A request that does not fit waits
if what is in its way may yet be released. Whatever a waiting request's own handler and ancestors hold is
pinned: it cannot come back first, so nobody waits for it, and waiters cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from queuety_async.core.model.accounts import Account, Hold, NamedAccount
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Charged
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.run import Header, Origin, Run, Task
from queuety_async.core.model.state import reported_bytes
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.spending import funds, named, usage
from queuety_async.definition.money import any_money
from queuety_async.errors import WorkflowFinished

TREE_LIMIT = "max_tree_cost_units"

_ALL, _DECLARED = map(attrgetter, ("held", "declared"))


def _pinned(account: Account) -> int:
    """A named budget's pins outlast the period of their holds."""
    return min(account.pinned, account.held)


def unsettled(run: Header) -> int:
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
        raise Failure(run, Cause.BUDGET_EXCEEDED, f"{name} is {limit}, and {what.format(needed)}.")


def check_transition(run: Run, under_way: int = 0) -> None:
    if run.limits:
        check(run, "max_transitions", run.transitions + under_way + 1, "this step would be transition {}")


def check_items(run: Run, count: int) -> None:
    check(run, "max_for_each_items", count, "the step has {} items")


def set_limits(run: Run, limits: dict[str, int]) -> None:
    run.limits, run.cost.limit = limits, limits.get("max_cost_units")
    run.cost.money |= run.definition.counts_money or run.origin.counts_money or any_money(limits.values())
    if TREE_LIMIT in limits:
        run.tree = run.tree or replace(run.cost)
    if run.tree:
        run.tree.limit, run.tree.money = limits.get(TREE_LIMIT), run.cost.money


def _tree_owners(tx: Tx, run: Run) -> list[Run]:
    return [owner for owner in (run, *map(tx.find, run.origin.caps or ())) if owner and owner.tree]


def _note_change(tx: Tx, run: Run) -> None:
    if run.tree or run.origin.caps:
        funds.note_change(tx, _tree_owners(tx, run))


def full_cap(tx: Tx, run: Run, units: int) -> Run | None:
    """The owner of a tree cap in which there is no room for these units just now."""
    return next((owner for owner in _tree_owners(tx, run) if owner.tree and owner.tree.room(tx.now) < units), None)


def accounts(tx: Tx, run: Run, held: Hold | None = None) -> Sequence[Account]:
    """The run's own, those of the tree caps over it, and its named budgets that are still in `held`'s period."""
    origin = run.origin
    if not (run.tree or origin.caps or origin.budgets):
        return (run.cost,)
    trees = [owner.tree for owner in _tree_owners(tx, run) if owner.tree] if run.tree or origin.caps else ()
    return [run.cost, *trees, *(named.current(tx, run, held) if held else named.accounts(tx, run))]


def require_caps(tx: Tx, origin: Origin, action: str) -> None:
    """Refuse to let a run spend again once a cap over it has been deleted, and its count with it."""
    if gone := [cap for cap in origin.caps or () if not tx.find(cap)]:
        raise WorkflowFinished(
            f"This run cannot be {action}: workflow {gone[0]}, whose tree cap covered it, was purged or deleted. "
            "Dispatch a new run."
        )


def hold_declared(tx: Tx, run: Run, task: Task, units: int) -> None:
    task.declared = units
    for account in accounts(tx, run) if units else ():
        account.reserve(units)
        account.declared += units
    if run.origin.budgets:
        task.holds, task.needs = None, 0
        named.hold(tx, run, task, units)


def reserve(tx: Tx, run: Run, task: Task, units: int) -> None:
    task.reserved += units
    for account in accounts(tx, run):
        account.reserve(units)
    if run.origin.budgets and units:
        named.hold(tx, run, task, units)


def unreserve(tx: Tx, run: Run, task: Task, units: int, spent: int = 0, details: usage.Details | None = None) -> None:
    """Give back reserved units. With `details`, also charge what was `spent`, which may be more or less."""
    task.reserved -= units
    first = True
    holds: Sequence[Hold | None] = named.take(task, units) or [None]
    for held in holds:
        for account in accounts(tx, run, held):
            account.release(held.units if held else units)
        if details and held and (drawn := min(spent, held.units)):
            charge(tx, run, drawn, details, held, with_request=first)
            spent, first = spent - drawn, False
    if details and (spent or first):
        charge(tx, run, spent, details, with_request=first)
    _pin(tx, run, task, min(task.pinned, task.declared + task.reserved))
    named.note_release(tx, run)
    _note_change(tx, run)


def charge(
    tx: Tx, run: Run, units: int, details: usage.Details, held: Hold | None = None, *, with_request: bool = True
) -> None:
    for account in accounts(tx, run, held):
        account.charge(units, tx.now)
        if account.awaited:
            _note_change(tx, run)
    usage.note(tx, run, held.at if held else tx.now, units, details, with_request=with_request)
    for name in run.origin.budgets or ():
        named.alert(tx, run, name)


def forfeit(tx: Tx, run: Run, task: Task, units: int) -> None:
    """What was reserved and may have been used is spent."""
    unreserve(tx, run, task, units, units, usage.FORFEIT)
    tx.log(run, Charged, task.step, task.visit, task.branch, call_of(run, task).handler, units, True)


def release(tx: Tx, run: Run, task: Task, *, stopped: bool = True) -> None:
    """Give back the task's declared cost. Its reservations stay until its handler has `stopped`."""
    if task.pinning:
        stop_waiting(tx, run, task)
    if task.reserved and stopped:
        forfeit(tx, run, task, task.reserved)
    if task.pinned:
        _pin(tx, run, task, 0)
    for account in accounts(tx, run, task.holds[0] if task.holds else None) if task.declared else ():
        account.release(task.declared)
        account.declared -= task.declared
        if account.awaited:
            _note_change(tx, run)
    task.declared = 0
    if task.holds:
        named.note_release(tx, run)


def _name(tx: Tx, run: Run, account: Account) -> str:
    if isinstance(account, NamedAccount):
        return next(f"The budget {name!r}" for name in run.origin.budgets or () if named.account(tx, name) is account)
    owner = next((owner for owner in _tree_owners(tx, run) if owner.tree is account), None)
    return "max_cost_units" if not owner else TREE_LIMIT if owner is run else f"{TREE_LIMIT} of workflow {owner.id}"


def _shortfall(tx: Tx, run: Run, units: int, beside: Callable[[Account], int] | None = None) -> str | None:
    """Why `units` more do not fit beside what is spent and, if given, beside a kind of hold.

    A named budget that makes calls wait is no reason, except for the holds in it.
    """
    for cap in run.origin.caps or ():
        if not tx.find(cap):  # A fork is under the cap, and is no descendant that would have gone with it.
            return f"Workflow {cap}, whose tree cap covered this run, was deleted."
    for account in accounts(tx, run):
        aside = beside(account) if beside else 0
        if aside + units > account.left(tx.now) and (beside is _ALL or not named.would_wait(account, units)):
            figures = [f"{account.spent} spent", aside and f"{aside} set aside", units and f"{units} more needed"]
            total = f"{account.spent + aside + units} ({', '.join(each for each in figures if each)})"
            return f"{_name(tx, run, account)} is {account.limit}, and the cost would be {total}."
    return None


def note_refusal(tx: Tx, run: Run, units: int) -> None:
    """A named budget that cannot pay for a request of ordinary size is as good as empty."""
    for name in run.origin.budgets or ():
        if (account := named.account(tx, name)).left(tx.now) < units <= (account.limit or 0):
            named.alert(tx, run, name, empty=True)


def is_limited(run: Run) -> bool:
    return bool(run.limits or run.origin.caps or run.origin.budgets)


def check_cost(tx: Tx, run: Run, units: int) -> None:
    """Fail the run if `units` more could not be paid even if every hold were released."""
    if units and is_limited(run) and (reason := _shortfall(tx, run, units)):
        note_refusal(tx, run, units)
        raise Failure(run, Cause.BUDGET_EXCEEDED, reason)


def overspent(tx: Tx, run: Run) -> str | None:
    return _shortfall(tx, run, 0, _DECLARED)


def _pin(tx: Tx, run: Run, task: Task, amount: int) -> None:
    for account in accounts(tx, run):
        account.pinned += amount - task.pinned
    if amount > task.pinned:
        _note_change(tx, run)
    task.pinned = amount


def waits_at(tx: Tx, run: Run, task: Task, units: int) -> str | None:
    """The named budget, if any, at which the task must be parked before it can hold `units` in all.

    That is one which is used up, or in which it could only wait for holds that wait themselves. Nothing waits for what
    some other limit will refuse.
    """
    for name in run.origin.budgets or ():
        account = named.account(tx, name)
        left = account.left(tx.now)
        if units <= left - (account.held if units else 0) or not named.would_wait(account, units):
            continue
        above = [holder for run_above, holder in _holders_above(tx, run) if name in (run_above.origin.budgets or ())]
        theirs = min(account.held, sum(holder.declared + holder.reserved for holder in above))
        pinned = account.pinned - sum(each.pinned for each in (task, *above))
        crowded = units + min(account.held, theirs + pinned) > left and named.would_wait(account, units + theirs)
        if (units > left or crowded) and not _shortfall(tx, run, units):
            if units + theirs > left:
                named.alert(tx, run, name, empty=True)
            return name
    return None


def fits(tx: Tx, run: Run, task: Task, units: int, enclosing: int = 0) -> bool | str:
    """True if `units` fit now, False if they may later, or the reason why they never will.

    `enclosing` is what the reservations around this and the task's other waiting requests still hold.
    """
    # Work that declares no cost can still charge, so it does not start either once a limit is passed.
    if not is_limited(run) or not _shortfall(tx, run, units, _ALL if units else None):
        return True
    if reason := _shortfall(tx, run, units):
        note_refusal(tx, run, units)
        return reason
    for ancestor, holder in _holders_above(tx, run):
        _pin(tx, ancestor, holder, holder.declared + holder.reserved)
        task.pinning = True
    pin_enclosing(tx, run, task, enclosing)
    return _shortfall(tx, run, units, _pinned) or _stuck_at_waiting_budget(tx, run, units) or False


def _stuck_at_waiting_budget(tx: Tx, run: Run, units: int) -> str | None:
    for account in named.accounts(tx, run):
        if _pinned(account) + units > account.left(tx.now):
            return f"{_name(tx, run, account)} has no room for {units} beside {account.pinned} that waiting calls hold."
    return None


def pin_enclosing(tx: Tx, run: Run, task: Task, enclosing: int) -> None:
    _pin(tx, run, task, max(task.pinned, task.declared + min(enclosing, task.reserved)))


def _holders_above(tx: Tx, run: Run) -> list[tuple[Run, Task]]:
    """The running tasks of the ancestors that share a cap with the run."""
    holders = []
    ancestor: Run | None = run
    top = min(run.origin.caps or [run.id])
    while ancestor and ancestor.parent and (ancestor.id > top or ancestor.origin.budgets):
        if ancestor := tx.find(ancestor.parent):
            holders += [(ancestor, task) for task in ancestor.claimed.values()]
    return holders


def competes(tx: Tx, run: Run, task: Task, other: Run) -> bool:
    """Whether the other run could wait for the task's reservations. A descendant pins them instead."""
    ours, theirs = ({each.id, *(each.origin.caps or ()), *(each.origin.budgets or ())} for each in (run, other))
    shared = ours & theirs
    return bool(shared) and (run, task) not in _holders_above(tx, other)


def pin_for_awaited(tx: Tx, run: Run, task: Task, *, reservations: bool) -> None:
    """The handler waits for other runs, which must not wait for its funds. Its declared cost is as good as spent."""
    _pin(tx, run, task, max(task.pinned, task.declared + task.reserved * reservations))


def stop_waiting(tx: Tx, run: Run, task: Task, stuck: int = 0) -> None:
    """A request is over, so only what is `stuck` behind the task's other waiting requests stays pinned."""
    _pin(tx, run, task, min(task.pinned, task.declared + stuck))
    if task.pinning:
        task.pinning = False
        tx.then(_unpin_above, run)


def _unpin_above(tx: Tx, run: Run) -> None:
    """Requests that still wait pin what they need again, each time they ask."""
    for ancestor, holder in _holders_above(tx, run):
        _pin(tx, ancestor, holder, min(holder.pinned, holder.declared))
