"""Deciding which runs may be deleted: those that have expired and that nothing needs, and those that a caller names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from queuety_async.core.commands import workers
from queuety_async.core.lifecycle import doubts, endings, starts
from queuety_async.core.lifecycle.attempts import Claim, Report
from queuety_async.core.model.run import Run
from queuety_async.core.model.selection import Selection
from queuety_async.core.model.spaces import ADOPTED, DELETING, EARLIER_LINKS, GUARDIAN, HOOKS, LAST_LINK, UNDO, WATCHERS
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits

Cutoffs: TypeAlias = Mapping[str, float]
"""For each outcome whose runs expire, the time by which they must have finished."""


def expired(status: str, ended_at: float | None, cutoffs: Cutoffs) -> bool:
    return ended_at is not None and status in cutoffs and ended_at <= cutoffs[status]


def _expired(run: Run, cutoffs: Cutoffs) -> bool:
    return expired(run.status, run.ended_at, cutoffs)


def _holders(run: Run) -> list[int]:
    """The runs that started it or have waited for it."""
    return [*run.data.ids(WATCHERS), *([run.parent] if run.parent else ())]


def _may_go_on(holder: Run | None, cutoffs: Cutoffs) -> bool:
    """A failed run counts for as long as it is kept, because a retry would need the same results."""
    if holder is None or _expired(holder, cutoffs):
        return False
    return not holder.finished or (holder.outcome == "failed" and not holder.compensated)


def _is_needed(tx: Tx, run: Run, cutoffs: Cutoffs) -> bool:
    if any(_may_go_on(tx.find(each), cutoffs) for each in _holders(run)):
        return True
    parent = tx.find(run.parent) if run.parent else None
    if parent is None or not _is_part_of(run, parent):
        return False
    return (parent.outcome == "failed" and _is_busy(parent)) or _is_needed(tx, parent, cutoffs)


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


def purge(tx: Tx, run_ids: Sequence[int], cutoffs: Cutoffs) -> int:
    """Delete those of the runs that have expired and that nothing needs. Returns how many."""
    due = [run for run in _existing(tx, run_ids) if _expired(run, cutoffs) and not _is_busy(run)]
    tx.need(holder for run in due for holder in _holders(run))
    unneeded = [run for run in due if not _is_needed(tx, run, cutoffs)]
    tx.need(guardian for run in unneeded if (guardian := _guardian(run)))
    tx.need(child for run in unneeded if _stored_guardian(tx, run) for child in starts.offspring(run))
    for run in unneeded:
        _hand_up(tx, run)
        tx.deleted.add(run.id)
    return len(unneeded)


class Standing(NamedTuple):
    """What a deletion must know of a run before it changes anything."""

    version: int
    finished: bool
    at_rest: bool
    order: float
    """The highest goes first, so that no run outlasts the one through which it is found."""
    last_link: int
    """Of its chain, or 0."""


def is_at_rest(run: Run) -> bool:
    """Whether it has finished and no handler of its own still runs, so that it holds nothing."""
    return run.finished and not run.revoked


def is_stopping(run: Run) -> bool:
    """Whether it has ended, or its cancel waits to hear of a transaction, and it is not yet at rest."""
    return not is_at_rest(run) and bool(run.outcome or any(task.stopping == "cancel" for task in doubts.unsure(run)))


def _earlier_links(run: Run) -> list[int]:
    return run.data.get(EARLIER_LINKS) or []


def _standing(run: Run) -> Standing:
    order = min(links) - 0.5 if (links := _earlier_links(run)) else run.id
    return Standing(run.version, run.finished, is_at_rest(run), order, run.data.get(LAST_LINK) or 0)


def _existing(tx: Tx, run_ids: Sequence[int]) -> list[Run]:
    tx.need(run_ids)
    return [run for run in map(tx.find, run_ids) if run]


def require(tx: Tx, run_id: int) -> None:
    tx.run(run_id)


def examine(tx: Tx, run_ids: Sequence[int], where: Selection) -> tuple[dict[int, Standing], list[int]]:
    """How those of the runs stand that exist and are still selected, and their nearest descendants and links."""
    runs = [run for run in _existing(tx, run_ids) if where.still_holds(run)]
    following = [each for run in runs for each in (*starts.offspring(run), *_earlier_links(run))]
    return {run.id: _standing(run) for run in runs}, following


def call_off(tx: Tx, run_ids: Sequence[int]) -> None:
    """Cancel those that have not ended."""
    for run in _existing(tx, run_ids):
        if run.parent and not run.outcome:
            run.data.flag(DELETING)
        tx.then(endings.cancel, run.id, False, False)


def cut_short(tx: Tx, run_ids: Sequence[int], force: bool) -> list[int]:
    """Bring stopping runs to rest with no more of their code. Returns those that had yet to clean up.

    Only `force` includes those. A handler that is still running counts as dead: it gives up its places, and what it
    has reserved is spent.
    """
    runs = [run for run in _existing(tx, run_ids) if is_stopping(run) and (force or run.finished)]
    for run in runs:
        if not run.outcome:
            doubts.give_up(run)
            tx.then(endings.cancel, run.id, False, False)
        tx.then(_cut_short, run)
    return [run.id for run in runs if not run.finished]


def _cut_short(tx: Tx, run: Run) -> None:
    limits.need_held(tx, [*run.claimed.values(), *run.revoked.values()])
    if not run.outcome or is_at_rest(run):
        return
    endings.stop_body(tx, run)
    endings.halt(tx, run, run.outcome)
    run.data.drop(HOOKS)
    run.data.drop(UNDO)
    for task in run.revoked.values():
        tx.then(workers.report, Claim(run.id, task.id, task.starts), Report("crashed"), False)
    tx.then(endings.clean_up, run)


def erase(tx: Tx, versions: Mapping[int, int]) -> list[int] | None:
    """Delete runs that were at rest at these versions, and return their ids; or `None` if any has changed since.

    One that has changed may have descendants or messages that the caller does not know of.
    """
    runs = _existing(tx, [*versions])
    if any(run.version != versions[run.id] or run.events or run.data.ops or not is_at_rest(run) for run in runs):
        return None
    tx.deleted.update(run.id for run in runs)
    return [run.id for run in runs]


def drop_definitions(tx: Tx, unused_since: float) -> None:
    """Delete the definitions that no run has and that were last stored before this time."""
    tx.definitions_unused_since = unused_since
