"""Signals and the answers to human gates: keeping them, matching them to waits, and consuming them."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, Final, NamedTuple

from queuety_async.core import attempts, budgets, flow, memos, tasks, timers, waits
from queuety_async.core.data import INBOX, SCRATCH
from queuety_async.core.kinds import current
from queuety_async.core.run import Run, Task, Wait
from queuety_async.core.state import Merge
from queuety_async.core.steps import wait_signals
from queuety_async.core.tx import Failure, Tx, refusing
from queuety_async.definition.steps import ForEach, MachineState
from queuety_async.errors import EventRejected, InvalidPayload, NotWaiting, WorkflowFinished
from queuety_async.values import Encoded, decode, join, raised_by

KEYS: Final = "signal_keys"
REQUESTS: Final = SCRATCH + "requests"
"""What each handler that waits for a decision wants the decider to see, by the wait's token."""
TIMED_OUT: Final = b"[]"
"""A handler's wait is memoised as `[data]`, or as this."""


class Request(NamedTuple):
    """A handler's wish to wait: for the named signal, or for a decision if there is no name."""

    key: str
    signal: str | None
    timeout: float | None
    shown: bytes | None = None


class Overdue(Exception):
    """A timeout comes first. Commit a tick for the run, then send again."""


def oldest(run: Run, name: str, accepts: Callable[[bytes], bool] | None = None) -> tuple[str, bytes] | None:
    kept = run.data.space(INBOX + name).items()
    return next((entry for entry in kept if accepts is None or accepts(entry[1])), None)


def consume(run: Run, name: str, key: str) -> None:
    data = run.data.get(INBOX + name, key)
    if data is not None and run.inbox:
        run.inbox = [run.inbox[0] - 1, run.inbox[1] - len(data)]
        run.data.pop(INBOX + name, key)


def _keep(tx: Tx, run: Run, name: str, data: bytes) -> None:
    count, size = run.inbox or (0, 0)
    if count >= tx.capacity.signals or size + len(data) > tx.capacity.state_bytes:
        raise InvalidPayload(
            f"Workflow {run.id} already has {count:,} unconsumed signals of {size:,} bytes; "
            f"the limits are {tx.capacity.signals:,} {raised_by('signals')} and {tx.capacity.state_bytes:,}."
        )
    run.inbox = [count + 1, size + len(data)]
    run.signal_count += 1
    run.data.put(INBOX + name, f"{run.signal_count:012}", data)


def _receptive(tx: Tx, run: Run, awaited: bool) -> None:
    """In a run that has ended, a signal can be `awaited` only by a compensation or a hook."""
    if run.outcome and (run.outcome != "failed" or run.compensated) and not awaited:
        raise WorkflowFinished(f"Workflow {run.id} is {run.outcome} and can never go on.")
    if timers.overdue(tx, run):
        raise Overdue


def weigh_for_caller(tx: Tx, run: Run, output: Encoded, jump: str | None = None) -> Merge:
    """Like `flow.weigh`, but a breach is the caller's error, and the run keeps waiting."""
    with refusing():
        merge = flow.weigh(tx, run, output)
        index = flow.successor(run, jump)
        following = run.definition.steps[index : index + 1]
        if following and isinstance(following[0], ForEach) and "max_for_each_items" in run.limits:
            key = following[0].items_key
            items = None if key in merge[1] else decode(output.get(key) or run.state.get(key, b"null"))
            budgets.check_items(run, len(items) if isinstance(items, list) else 0)
    return merge


def _is_event(run: Run, name: str) -> bool:
    states = run.definition.steps if run.definition.form == "machine" else ()
    return any(edge.event == name for step in states if isinstance(step, MachineState) for edge in step.edges)


def send(tx: Tx, run_id: int, name: str, data: bytes, key: str | None, require_waiting: bool) -> None:
    """Command: deliver a signal, or keep it until a wait matches it."""
    run = tx.run(run_id)
    if key is not None and run.data.get(KEYS, key):
        return
    listening = [wait for wait in run.waits if not wait.gate and name in (wait.names or ())]
    _receptive(tx, run, bool(listening))
    if not listening and _is_event(run, name):
        raise EventRejected(
            f"Run {run_id} is a state machine, and a signal cannot send its event {name!r}. "
            "Use machine_event, or `queuety machine event`."
        )
    # A handler that is not parked may yet give its wait up, so it takes the signal itself, in `ask`.
    listening.sort(key=lambda wait: not _parked(run, wait))
    wait = next((wait for wait in listening if wait.task is not None or wait_signals.accepts(run, data)), None)
    if require_waiting and wait is None:
        raise NotWaiting(f"Workflow {run_id} is {run.status}, and not waiting for this {name!r} signal.")

    def record() -> None:
        if key is not None:
            run.data.put(KEYS, key, b"1")
        tx.log(run, "signal", name, data)

    if wait and wait.task is not None and _parked(run, wait):
        record()
        resume_task(tx, run, wait, data)
    elif wait and wait.task is None and not run.paused and (matched := wait_signals.match(run, wait, (name, data))):
        merge = weigh_for_caller(tx, run, wait_signals.output(run, matched))
        record()
        wait_signals.finish(tx, run, matched, merge)
    else:
        _keep(tx, run, name, data)
        record()


def answer(tx: Tx, run_id: int, outcome: str, data: bytes, token: str | None) -> None:
    """Command: answer the gate that is open now. `outcome` is approved, rejected or submitted."""
    run = tx.run(run_id)
    if timers.overdue(tx, run):
        raise Overdue
    gates = ("input",) if outcome == "submitted" else ("approval", "decision")
    candidates = [wait for wait in run.waits if wait.gate in gates]
    wait = next((wait for wait in candidates if token in (None, wait.token)), None)
    if wait is None:
        cause = "that token is for another visit" if candidates else f"no {' or '.join(gates)} gate is open"
        raise NotWaiting(f"Workflow {run_id} is {run.status}, and {cause}.")
    value = join({"outcome": b'"%b"' % outcome.encode(), "data": data}) if wait.gate == "decision" else data
    if wait.task is not None:
        tx.log(run, "answer", wait.gate, outcome, data)
        resume_task(tx, run, wait, value)
    elif wait.gate == "approval" and outcome == "rejected":
        tx.log(run, "answer", wait.gate, outcome, data)
        detail = "" if data == b"null" else f": {data.decode():.500}"
        raise Failure(run, "Rejected", f"The approval was rejected{detail}.")
    else:
        step: Any = current(run)[1]
        merge = weigh_for_caller(tx, run, wait_signals.placed(step.result_key, str(wait.gate), value))
        tx.log(run, "answer", wait.gate, outcome, data)
        flow.complete(tx, run, merge)


def _parked(run: Run, wait: Wait) -> Task | None:
    return next((task for task in run.idle if task.id == wait.task and task.due is None and not task.behind), None)


def _close(tx: Tx, run: Run, wait: Wait, outcome: str) -> None:
    run.data.pop(REQUESTS, wait.token)
    waits.close(tx, run, wait, outcome)


def close_waits(tx: Tx, run: Run, task: Task, but: Container[str | None] = ()) -> None:
    for wait in [wait for wait in run.waits if wait.task == task.id and wait.key not in but]:
        _close(tx, run, wait, "interrupted")


def _open(tx: Tx, run: Run, task: Task, requests: Sequence[Request]) -> dict[str, bytes]:
    """Open these waits of a handler, and return the answers that there are, as memos.

    It takes one kept signal at most, the oldest: the handler may want no other once it has that.
    """
    space = memos.space(task)
    if not any(run.data.get(space, request.key) for request in requests):
        known = {wait.key: wait for wait in run.waits if wait.task == task.id}
        _take_oldest(tx, run, [_wait_for(tx, run, task, request, known.get(request.key)) for request in requests])
    keys = [key for request in requests for key in (request.key, memos.NOTE + request.key)]
    return {key: value for key in keys if (value := run.data.get(space, key))}


def _wait_for(tx: Tx, run: Run, task: Task, request: Request, known: Wait | None) -> Wait:
    """A wait that stayed open while the handler started again keeps its token and its timeout, if it is the same."""
    names, gate = [request.signal or "decision"], None if request.signal else "decision"
    if known:
        if (known.names, known.gate, run.data.get(REQUESTS, known.token)) == (names, gate, request.shown):
            return known
        _close(tx, run, known, "interrupted")
    details: dict[str, Any] = {"names": names, "gate": gate, "task": task.id, "key": request.key}
    wait = waits.open_wait(tx, run, "signal", timeout=request.timeout, request=request.shown, **details)
    if request.shown:
        run.data.put(REQUESTS, wait.token, request.shown)
    return wait


def park(tx: Tx, run: Run, task: Task, requests: Sequence[Request]) -> None:
    """Set a task aside, with no slot, until one of its waits is answered."""
    task.parks += 1
    close_waits(tx, run, task, but={request.key for request in requests})
    if _open(tx, run, task, requests):
        tasks.make_ready(tx, run, task)
    else:
        run.idle.append(task)


def ask(
    tx: Tx, claim: attempts.Claim, requests: Sequence[Request], changes: Sequence[memos.Change]
) -> dict[str, bytes]:
    """Command: open the waits of a handler that goes on running, and return the answers that there are."""
    run, task = attempts.require(tx, claim)
    if task.id in run.revoked:
        return {}
    memos.apply(run, task, changes)
    return _open(tx, run, task, requests)


def give_up(tx: Tx, claim: attempts.Claim, key: str) -> None:
    """Command: the handler has cancelled a wait. A signal that it never saw is kept for another."""
    run, task = attempts.require(tx, claim)
    for wait in [wait for wait in run.waits if (wait.task, wait.key) == (task.id, key)]:
        _close(tx, run, wait, "interrupted")
    stored = run.data.space(memos.space(task))
    if (note := memos.note_of(stored, key)) and note.kind == "signal" and stored[key] != TIMED_OUT:
        data, inbox = stored[key][1:-1], INBOX + note.asked
        kept = sorted({**run.data.space(inbox), note.arrival: data}.items())
        run.data.drop(inbox)
        for arrival, each in kept:
            run.data.put(inbox, arrival, each)
        count, size = run.inbox or (0, 0)
        run.inbox = [count + 1, size + len(data)]
        memos.apply(run, task, [memos.Change(key)])


def time_out_task(tx: Tx, run: Run, wait: Wait) -> None:
    """A signal that was kept in time, while the handler was not parked, still wins."""
    if not _take_oldest(tx, run, [wait]):
        resume_task(tx, run, wait, None)


def _take_oldest(tx: Tx, run: Run, candidates: Sequence[Wait]) -> bool:
    named = [(name, wait) for wait in candidates if not wait.gate for name in wait.names or ()]
    kept = [(entry, name, wait) for name, wait in named if (entry := oldest(run, name))]
    if kept:
        (arrival, data), name, wait = min(kept, key=lambda each: each[0][0])
        consume(run, name, arrival)
        resume_task(tx, run, wait, data, arrival)
    return bool(kept)


def resume_task(tx: Tx, run: Run, wait: Wait, data: bytes | None, arrival: str = "") -> None:
    """Store the answer as a memo, or the timeout if there is none, and let a parked handler start again."""
    task = next(task for task in (*run.claimed.values(), *run.idle, *run.ready) if task.id == wait.task)
    if wait.gate:
        note = memos.Note("decision", (run.data.get(REQUESTS, wait.token) or b"null").decode())
    else:
        run.signal_count += not arrival
        note = memos.Note("signal", (wait.names or [""])[0], arrival=arrival or f"{run.signal_count:012}")
    memos.apply(run, task, [memos.Change(str(wait.key), TIMED_OUT if data is None else b"[%b]" % data, note)])
    _close(tx, run, wait, "timeout" if data is None else "done")
    if _parked(run, wait):
        run.idle.remove(task)
        tasks.make_ready(tx, run, task)
        tx.then(tasks.offer, run)
