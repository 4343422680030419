"""Deciding which ended runs may be deleted."""

from __future__ import annotations

from collections.abc import Sequence

from queuety_async.core.lifecycle import starts
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import ADOPTED, GUARDIAN, UNDO, WATCHERS
from queuety_async.core.model.tx import Tx


def _expired(run: Run, cutoff: float) -> bool:
    return run.ended_at is not None and run.ended_at <= cutoff


def _holders(run: Run) -> list[int]:
    """The runs that started it or have waited for it."""
    return [*run.data.ids(WATCHERS), *([run.parent] if run.parent else ())]


def _may_go_on(holder: Run | None, cutoff: float) -> bool:
    """A failed run counts for as long as it is kept, because a retry would need the same results."""
    if holder is None or _expired(holder, cutoff):
        return False
    return not holder.finished or (holder.outcome == "failed" and not holder.compensated)


def _is_needed(tx: Tx, run: Run, cutoff: float) -> bool:
    if any(_may_go_on(tx.find(each), cutoff) for each in _holders(run)):
        return True
    parent = tx.find(run.parent) if run.parent else None
    if parent is None or not _is_part_of(run, parent):
        return False
    return (parent.outcome == "failed" and _is_busy(parent)) or _is_needed(tx, parent, cutoff)


def _is_busy(run: Run) -> bool:
    return run.tree_live > 0 or bool(run.revoked)  # A count rebuilt after damage may end below zero.


def _is_part_of(run: Run, parent: Run) -> bool:
    """Whether retrying or undoing the parent would do the same to this run, so that it must stay as long."""
    is_job = parent.definition.form == "batch" and run.definition.form != "batch"
    if parent.nested == run.id or (is_job and parent.outcome == "failed"):
        return True
    undoable = run.data.has(UNDO) and parent.data.has(UNDO)
    return undoable and parent.definition.depth > run.definition.depth


def _guardian(run: Run) -> int | None:
    """The run through which a cascading cancel reaches this one."""
    return run.data.get(GUARDIAN) or run.parent


def _stored_guardian(tx: Tx, run: Run) -> Run | None:
    return tx.find(guardian) if (guardian := _guardian(run)) else None


def _hand_up(tx: Tx, run: Run) -> None:
    """Keep the run's descendants within reach of its ancestors."""
    if guardian := _stored_guardian(tx, run):
        guardian.data.pop(ADOPTED, str(run.id))
        for child in filter(None, map(tx.find, starts.offspring(run))):
            guardian.data.flag(ADOPTED, child.id)
            child.data.put(GUARDIAN, "", guardian.id)


def purge(tx: Tx, run_ids: Sequence[int], cutoff: float) -> int:
    """Delete those of the runs that had finished by `cutoff` and that nothing needs. Returns how many."""
    tx.need(run_ids)
    found = [run for run in map(tx.find, run_ids) if run]
    expired = [run for run in found if _expired(run, cutoff) and not _is_busy(run)]
    tx.need(holder for run in expired for holder in _holders(run))
    unneeded = [run for run in expired if not _is_needed(tx, run, cutoff)]
    tx.need(guardian for run in unneeded if (guardian := _guardian(run)))
    tx.need(child for run in unneeded if _stored_guardian(tx, run) for child in starts.offspring(run))
    for run in unneeded:
        _hand_up(tx, run)
        tx.deleted.add(run.id)
    return len(unneeded)


def drop_definitions(tx: Tx, unused_since: float) -> None:
    """Delete the definitions that no run has and that were last stored before this time."""
    tx.definitions_unused_since = unused_since
