"""The waits of a handler: parking its task, and storing each answer as a memo for when it starts again."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Final, NamedTuple

from queuety_async.core.lifecycle import deliveries, tasks
from queuety_async.core.model import memos
from queuety_async.core.model.events import WaitOutcome
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import REQUESTS
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import HandlerWait
from queuety_async.core.waiting import inbox, waits

TIMED_OUT: Final = b"[]"
"""A wait is memoised as `[data]`, or as this."""


class Request(NamedTuple):
    """A handler's wish to wait: for the named signal, or for a decision if there is no name."""

    key: str
    signal: str | None
    timeout: float | None
    shown: bytes | None = None
    units: int | None = None
    """Set if it waits instead for a named budget to have this many."""


def is_parked(run: Run, wait: HandlerWait) -> bool:
    return any(task.id == wait.task and task.due is None and not task.behind for task in run.idle)


def _waits_of(run: Run, task: Task) -> dict[str, HandlerWait]:
    return {wait.key: wait for wait in run.waits if isinstance(wait, HandlerWait) and wait.task == task.id}


def _close(tx: Tx, run: Run, wait: HandlerWait, outcome: WaitOutcome) -> None:
    run.data.pop(REQUESTS, wait.token)
    waits.close(tx, run, wait, outcome)


def close_waits(tx: Tx, run: Run, task: Task, but: Container[str] = ()) -> None:
    for key, wait in _waits_of(run, task).items():
        if key not in but:
            _close(tx, run, wait, "interrupted")


def open_waits(tx: Tx, run: Run, task: Task, requests: Sequence[Request]) -> dict[str, bytes]:
    """Returns the answers that there are, as memos.

    It takes one kept signal at most, the oldest: the handler may want no other once it has that.
    """
    space, requests = memos.space(task), [request for request in requests if request.units is None]
    if not any(run.data.get(space, request.key) for request in requests):
        known = _waits_of(run, task)
        _take_oldest(tx, run, [_wait_for(tx, run, task, request, known.get(request.key)) for request in requests])
    keys = [key for request in requests for key in (request.key, memos.NOTE + request.key)]
    return {key: value for key in keys if (value := run.data.get(space, key))}


def _wait_for(tx: Tx, run: Run, task: Task, request: Request, known: HandlerWait | None) -> HandlerWait:
    """A wait that stayed open while the handler started again keeps its token and its timeout, if it is the same."""
    if known:
        if (known.signal, run.data.get(REQUESTS, known.token)) == (request.signal, request.shown):
            return known
        _close(tx, run, known, "interrupted")
    wait = waits.open_wait(
        tx, run, HandlerWait(task.id, request.key, request.signal), request.timeout, (), request.shown
    )
    if wait.gate:
        deliveries.notify(tx, run, "gate_opened", wait)
    if request.shown:
        run.data.put(REQUESTS, wait.token, request.shown)
    return wait


def park(tx: Tx, run: Run, task: Task, requests: Sequence[Request]) -> None:
    """Set a task aside, with no slot, until one of its waits is answered."""
    task.parks += 1
    close_waits(tx, run, task, but={request.key for request in requests})
    run.idle.append(task)  # First, because a signal that is already kept resumes it from there.
    funds = [request.units for request in requests if request.units is not None]
    task.needs = max(funds, default=0)
    if (open_waits(tx, run, task, requests) or funds) and task in run.idle:
        run.idle.remove(task)
        tasks.make_ready(tx, run, task)


def give_up(tx: Tx, run: Run, task: Task, key: str) -> None:
    """The handler has cancelled a wait. A signal that it never saw is kept for another."""
    if wait := _waits_of(run, task).get(key):
        _close(tx, run, wait, "interrupted")
    stored = run.data.raw(memos.space(task))
    if (note := memos.note_of(stored, key)) and note.kind == "signal" and stored[key] != TIMED_OUT:
        inbox.put_back(run, note.asked, note.arrival, stored[key][1:-1])
        memos.apply(run, task, [memos.Change(key)])


def time_out(tx: Tx, run: Run, wait: HandlerWait) -> None:
    """A signal that was kept in time, while the handler was not parked, still wins."""
    if not _take_oldest(tx, run, [wait]):
        resume(tx, run, wait, None)


def _take_oldest(tx: Tx, run: Run, candidates: Sequence[HandlerWait]) -> bool:
    kept = [(*entry, wait) for wait in candidates if wait.signal and (entry := inbox.oldest(run, wait.signal))]
    if kept:
        arrival, data, wait = min(kept, key=lambda each: each[0])
        inbox.consume(run, str(wait.signal), arrival)
        resume(tx, run, wait, data, arrival)
    return bool(kept)


def resume(tx: Tx, run: Run, wait: HandlerWait, data: bytes | None, arrival: str = "") -> None:
    """Store the answer as a memo, or the timeout if there is none, and let a parked handler start again."""
    task = next(task for task in (*run.claimed.values(), *run.idle, *run.ready) if task.id == wait.task)
    if wait.signal:
        note = memos.Note("signal", wait.signal, arrival=arrival or inbox.next_arrival(run))
    else:
        note = memos.Note("decision", (run.data.get(REQUESTS, wait.token) or b"null").decode())
    memos.apply(run, task, [memos.Change(wait.key, TIMED_OUT if data is None else b"[%b]" % data, note)])
    _close(tx, run, wait, "timeout" if data is None else "done")
    if is_parked(run, wait):
        run.idle.remove(task)
        tasks.make_ready(tx, run, task)
        tx.then(tasks.offer, run)
