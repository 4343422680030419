"""Debouncing: many calls, one run.

The first call makes a run that waits, and later ones replace its state and move its start. A unique name leads to the
latest such run. It is a digest of all that decides whose the run is and who pays, so no call reaches another tenant's.

A caller's own transaction must not hold that run. So such a call makes a run of its own, which joins in after the
commit. If another is waiting, it hands over its payload and its signals, follows that run, and ends as that one ends.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from msgspec.structs import replace

from queuety_async.core.lifecycle import endings, starts
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model import codec, state
from queuety_async.core.model.events import Dispatched, Signalled
from queuety_async.core.model.records import DEBOUNCE_MARK, UNIQUE, Record
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import AFTER, DEBOUNCED, HOOKS, Debounced
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import StartAt
from queuety_async.core.waiting import inbox
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.handlers import present_name
from queuety_async.errors import InvalidPayload


def _name(run: Run, key: str) -> str:
    origin, definition = run.origin, run.definition
    by_handler = definition.form in ("job", "named_job", "function")
    target = ("", present_name(definition.name)) if by_handler else (definition.form, definition.name)
    whose = (sorted((origin.tags or {}).items()), origin.fairness_key)
    payers = (sorted(origin.budgets or ()), origin.caps, sorted(run.limits.items()))
    return DEBOUNCE_MARK + hashlib.sha256(codec.encode((key, target, whose, payers))).hexdigest()


def _record(tx: Tx, run: Run) -> Record[int]:
    return tx.record(UNIQUE, run.origin.unique or "")


def prepare(tx: Tx, new_runs: Sequence[NewRun], prepared: Sequence[Run | None]) -> None:
    """Name the prepared runs that are debounced, and ask for all that `dispatch` needs for them."""
    runs = []
    for new, run in zip(new_runs, prepared, strict=True):
        if run and new.debounce:
            run.origin = replace(run.origin, unique=_name(run, new.debounce.key))
            runs.append(run)
    if runs and not tx.apart:
        tx.need_records(f"{UNIQUE.name}{run.origin.unique}" for run in runs)
        tx.need(run_id for run in runs if (run_id := _record(tx, run).value))


def dispatch(tx: Tx, run: Run, debounce: Debounce, parent: Run | None) -> int:
    """Returns the id of the run that stands for this call."""
    calls = Debounced(debounce.seconds, debounce.max_wait, tx.now, tx.now)
    if not tx.apart and (waiting := _hand_over(tx, run, calls, is_latest=True)):
        return waiting.id
    (run.id,) = tx.new_ids(1)
    if tx.apart:
        run.data.put(DEBOUNCED, "", calls)
    else:
        _take_name(tx, run, calls)
    starts.launch(tx, [run], [run.id], parent)
    return run.id


def _latest(tx: Tx, run: Run) -> Run | None:
    run_id = _record(tx, run).value
    return tx.find(run_id) if run_id else None


def _put_off(tx: Tx, run: Run, calls: Debounced) -> None:
    calls.until = min(tx.now + calls.seconds, math.inf if calls.max_wait is None else calls.first + calls.max_wait)
    run.data.put(DEBOUNCED, "", calls)
    for wait in run.waits:
        if isinstance(wait, StartAt):
            wait.until = calls.until


def _take_name(tx: Tx, run: Run, calls: Debounced) -> None:
    if (earlier := _latest(tx, run)) and not earlier.finished:
        run.data.flag(AFTER, earlier.id)
    _record(tx, run).value = run.id
    _put_off(tx, run, calls)


def _copy_state(source: Run, run: Run) -> None:
    """The two have the same limits, so it fits."""
    removed = [key for key in run.state if key not in source.state]
    state.apply(run, state.Merge(dict(source.state), removed, source.public_bytes, source.state_bytes, False))


def _hand_over(tx: Tx, run: Run, calls: Debounced, *, is_latest: bool) -> Run | None:
    """Give the call to the run that is waiting, if there is one."""
    waiting = _latest(tx, run)
    earlier = waiting.data.get(DEBOUNCED, "") if waiting and not waiting.outcome else None
    if not waiting or not earlier or earlier.until is None:
        return None
    if is_latest or calls.last >= earlier.last:
        _copy_state(run, waiting)
        _put_off(tx, waiting, replace(calls, first=earlier.first))
        tx.log(waiting, Dispatched, waiting.step)  # A fork or a rewind goes back to the last of these.
    return waiting


def _pass_signals(tx: Tx, run: Run, leader: Run) -> None:
    """The leader has not begun, so nothing listens yet."""
    for arrival, name, data in inbox.everything(run):
        inbox.consume(run, name, arrival)
        try:
            inbox.keep(tx, leader, name, data)
        except InvalidPayload as error:
            tx.refused_signals.append((leader.id, name, type(error).__name__))
        else:
            tx.log(leader, Signalled, name, data.decode())


def time_up(tx: Tx, run: Run, turn: int) -> None:
    """The wait before a run's first step is over."""
    if run.turn != turn:
        return
    calls = run.data.get(DEBOUNCED, "")
    if calls and calls.follows:
        if (leader := tx.find(calls.follows)) is None or leader.finished:
            _end_like(tx, run, leader)
            return
        run.data.flag(AFTER, leader.id)  # It has been retried.
    elif calls and calls.until is None:
        if waiting := _hand_over(tx, run, calls, is_latest=False):
            run.data.put(DEBOUNCED, "", replace(calls, follows=waiting.id))
            run.data.flag(AFTER, waiting.id)
            _pass_signals(tx, run, waiting)
        else:
            _take_name(tx, run, replace(calls, first=tx.now))
    elif calls:
        run.data.drop(DEBOUNCED)
        run.place = tx.now
    starts.proceed(tx, run)


def _end_like(tx: Tx, run: Run, leader: Run | None) -> None:
    if leader and leader.outcome == "completed":
        _copy_state(leader, run)
        run.step = len(run.definition.steps)
    endings.end(tx, run, (leader and leader.outcome) or "cancelled", leader.error if leader else None)
    run.data.drop(HOOKS)  # The leader's have run.
