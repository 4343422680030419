"""What becomes of a damaged run: it is set aside, and then either cancelled or found to be readable again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from queuety_async.core.damage import DamagedRun
from queuety_async.core.lifecycle import endings
from queuety_async.core.model.events import DataChanged
from queuety_async.core.model.functions import AWAITING
from queuety_async.core.model.records import SET_ASIDE, SetAside
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import WATCHERS
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits, named, usage
from queuety_async.core.waiting import dependencies


def _note(tx: Tx, run_id: int, entry: SetAside | None) -> None:
    record = tx.record(SET_ASIDE)
    entries = record.value or {}
    if entry:
        entries[run_id] = entry
    else:
        entries.pop(run_id, None)
    record.value = entries or None


def set_aside(tx: Tx, run: DamagedRun) -> None:
    _note(tx, run.id, SetAside(run.reason, not run.kept_lanes))


def note_missed(tx: Tx, run: DamagedRun) -> None:
    """What other runs have just told it is dropped, so it must be taken up if it is restored."""
    if run.id not in (tx.record(SET_ASIDE).value or ()):
        _note(tx, run.id, SetAside(run.reason, False))


def review(tx: Tx) -> list[int]:
    """Which of the runs that were set aside can be read again."""
    listed = [*(tx.record(SET_ASIDE).value or ())]
    tx.need(listed)
    runs = {run_id: tx.find(run_id) for run_id in listed}
    for run_id, run in runs.items():
        if run is None:  # A process that still had it in memory saw it through.
            _note(tx, run_id, None)
    return [run.id for run in runs.values() if run and not isinstance(run, DamagedRun)]


def free_places(tx: Tx, leaked: Mapping[str, int]) -> None:
    """Give back the places in shared limits that no readable claim accounts for."""
    tx.need_records(leaked)
    for name, units in leaked.items():
        if (record := limits.record_of(tx, name)).value:
            limits.view(record).release(units)
            limits.reopen(tx, record)


def forfeit_holds(tx: Tx, run: Run, name: str, period: int, declared: int, reserved: int, counted: bool) -> None:
    """Settle what a cancelled run held of a named budget. What it had reserved may have been used."""
    if (account := named.account(tx, name)).period == period:
        account.release(declared + reserved)
        account.declared -= declared
        account.pinned = min(account.pinned, account.held)
        account.charge(reserved, tx.now)
        usage.row(tx, name, tx.now, run, "", counted)[usage.ESTIMATED] += reserved
        tx.then(named.open_lines, name)


def recount_tree(tx: Tx, owner_id: int, candidates: Sequence[int]) -> None:
    """Count a tree's account again from its runs. What purged runs had spent stays in it."""
    tx.need([owner_id, *candidates])
    owner = tx.find(owner_id)
    if not (owner and owner.tree):
        return
    members = [run for run in map(tx.find, candidates) if run and owner_id in (run.origin.caps or ())]
    tree, costs = owner.tree, [run.cost for run in (owner, *members)]
    owner.tree_live = sum(not run.finished for run in members)
    tree.spent = max(tree.spent, sum(cost.spent for cost in costs))
    tree.held = sum(cost.held for cost in costs)
    tree.declared = sum(cost.declared for cost in costs)
    tree.pinned = sum(cost.pinned for cost in costs)


def _rejoin(tx: Tx, run: Run, waiter_id: int) -> None:
    """List a waiter in the run again, and tell it how the run stands."""
    if waiter := tx.find(waiter_id):
        tokens = [wait.token for wait in waiter.waits if wait.type == "workflow"]
        if tokens and run.id in (waiter.data.ids(AWAITING) if waiter.body else dependencies.targets(waiter)):
            run.data.put(WATCHERS, str(waiter_id), tokens[0])
        elif waiter.id == run.parent and str(waiter_id) not in run.data.raw(WATCHERS):
            run.data.put(WATCHERS, str(waiter_id), "")  # Its cleanup may be waiting for this run.


def rejoin(tx: Tx, run: Run, waiters: Sequence[int]) -> None:
    """`waiters` are the runs that may be waiting for this one, which it could not keep a list of."""
    tx.need(waiters)
    _note(tx, run.id, None)
    for waiter_id in waiters:
        _rejoin(tx, run, waiter_id)
    endings.announce(tx, run)


def take_up(tx: Tx, run: Run, places_freed: bool) -> None:
    """Have a run that can be read again written, which puts it back in its lanes, and tell it what it missed."""
    if places_freed:
        for task in (*run.claimed.values(), *run.revoked.values()):
            task.limits = None
    tx.log(run, DataChanged)
    if any(wait.type == "workflow" for wait in run.waits):
        for target in run.data.ids(AWAITING) if run.body else dependencies.open_targets(run):
            tx.then(_announce, target)
    tx.then(endings.clean_up, run)


def _announce(tx: Tx, run_id: int) -> None:
    if (run := tx.find(run_id)) and run.finished:
        endings.announce(tx, run)
