"""Commands that change a batch of the runs that a query found. Each returns how many, or with `dry_run` only that.

The changes are follow-ups, so that every run of the batch is changed before any hears of another's change.
"""

from __future__ import annotations

from collections.abc import Sequence

from queuety_async.core.commands import control
from queuety_async.core.lifecycle import places, retries
from queuety_async.core.model.run import Run
from queuety_async.core.model.selection import Selection
from queuety_async.core.model.tx import Tx
from queuety_async.errors import InvalidTransition


def selected(tx: Tx, run_ids: Sequence[int], where: Selection) -> list[Run]:
    tx.need(run_ids)
    return [run for run in map(tx.find, run_ids) if run and where.still_holds(run)]


def _can_retry(tx: Tx, run: Run, after_cleanup: bool) -> bool:
    try:
        control.check_retry(tx, run, after_cleanup)
    except InvalidTransition:
        return False
    return True


def _retry(tx: Tx, run: Run) -> None:
    retries.retry(tx, run, {})
    places.give_way(tx, run)


def _cancel(tx: Tx, run: Run, cascade: bool, force: bool) -> None:
    control.cancel(tx, run.id, cascade, force)
    places.give_way(tx, run)


def retry(tx: Tx, run_ids: Sequence[int], where: Selection, after_cleanup: bool, dry_run: bool) -> int:
    runs = [run for run in selected(tx, run_ids, where) if _can_retry(tx, run, after_cleanup)]
    for run in () if dry_run else runs:
        tx.then(_retry, run)
    return len(runs)


def cancel(tx: Tx, run_ids: Sequence[int], where: Selection, cascade: bool, force: bool, dry_run: bool) -> int:
    runs = selected(tx, run_ids, where)
    for run in () if dry_run else runs:
        tx.then(_cancel, run, cascade, force)
    return len(runs)
