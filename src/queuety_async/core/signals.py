"""Signals and the answers to human gates: keeping them, matching them to waits, and consuming them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from pydantic_core import to_json

from queuety_async.core import budgets, flow, tasks, timers, waits
from queuety_async.core.data import INBOX, SCRATCH
from queuety_async.core.kinds import current
from queuety_async.core.run import Run, Task, Wait
from queuety_async.core.state import Merge
from queuety_async.core.steps import wait_signals
from queuety_async.core.tx import Failure, Tx, refusing
from queuety_async.definition.steps import ForEach, MachineState
from queuety_async.definition.values import Encoded, decode, join, raised_by
from queuety_async.errors import EventRejected, InvalidPayload, NotWaiting, WorkflowFinished

KEYS: Final = "signal_keys"
REQUESTS: Final = SCRATCH + "requests"
"""What each handler that waits for a decision wants the decider to see, by the wait's token."""
TIMED_OUT: Final = b"[]"
"""A handler's wait is memoised as `[data]`, or as this."""
_LAST_TIMEOUTS: Final = SCRATCH + "timeouts"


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
    wait = next((wait for wait in listening if wait.task is not None or wait_signals.accepts(run, data)), None)
    if require_waiting and wait is None:
        raise NotWaiting(f"Workflow {run_id} is {run.status}, and not waiting for this {name!r} signal.")

    def record() -> None:
        if key is not None:
            run.data.put(KEYS, key, b"1")
        tx.log(run, "signal", name, data)

    if wait and wait.task is not None:
        record()
        resume_task(tx, run, wait, data)
    elif wait and not run.paused and (matched := wait_signals.match(run, wait, (name, data))):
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


def park(tx: Tx, run: Run, task: Task, request: Request) -> None:
    """Set a task aside, with no slot, until its wait is answered."""
    run.idle.append(task)
    wait = waits.open_wait(
        tx,
        run,
        "signal",
        timeout=request.timeout,
        request=request.shown,
        names=[request.signal or "decision"],
        gate=None if request.signal else "decision",
        task=task.id,
        key=request.key,
    )
    if request.shown:
        run.data.put(REQUESTS, wait.token, request.shown)
    if request.signal and (kept := oldest(run, request.signal)):
        consume(run, request.signal, kept[0])
        resume_task(tx, run, wait, kept[1])


def forget_timeout(run: Run, task: Task) -> None:
    """The handler let its latest timeout through, so a retry waits again. Those that it dealt with stand."""
    space = tasks.memo_space(task)
    if key := run.data.get(_LAST_TIMEOUTS, space):
        run.data.pop(space, decode(key))
        run.data.pop(_LAST_TIMEOUTS, space)


def resume_task(tx: Tx, run: Run, wait: Wait, data: bytes | None) -> None:
    """Memoise the answer, or the timeout if there is none, and let the handler start again."""
    task = next(task for task in run.idle if task.id == wait.task)
    run.idle.remove(task)
    run.data.put(tasks.memo_space(task), str(wait.key), TIMED_OUT if data is None else b"[%b]" % data)
    if data is None:
        run.data.put(_LAST_TIMEOUTS, tasks.memo_space(task), to_json(wait.key))
    run.data.pop(REQUESTS, wait.token)
    waits.close(tx, run, wait, "timeout" if data is None else "done")
    task.crashes = 0
    tasks.make_ready(tx, run, task)
    tx.then(tasks.offer, run)
