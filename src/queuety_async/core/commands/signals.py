"""Commands that send a signal or answer a human gate."""

from __future__ import annotations

from typing import Any

from queuety_async.core.lifecycle import parking, transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Answered, Signalled
from queuety_async.core.model.kinds import current
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import DEBOUNCED, SIGNAL_KEYS
from queuety_async.core.model.tx import Failure, Tx, refusing
from queuety_async.core.model.waits import BodyGate, HandlerWait, SignalWait
from queuety_async.core.spending import budgets
from queuety_async.core.steps import wait_signals
from queuety_async.core.steps.function import turns
from queuety_async.core.waiting import inbox, waits
from queuety_async.definition.steps import ForEach, MachineState
from queuety_async.errors import EventRejected, NotWaiting, WorkflowFinished
from queuety_async.values import Encoded, decode, join


def _check_for_caller(tx: Tx, run: Run, output: Encoded) -> state.Merge:
    """Like `transitions.check`, but a breach is the caller's error, and the run keeps waiting."""
    with refusing():
        merge = transitions.check(tx, run, output)
        index = transitions.successor(run)
        following = run.definition.steps[index : index + 1]
        if following and isinstance(following[0], ForEach) and "max_for_each_items" in run.limits:
            key = following[0].items_key
            items = None if key in merge.removed else decode(output.get(key) or run.state.get(key, b"null"))
            budgets.check_items(run, len(items) if isinstance(items, list) else 0)
    return merge


def _is_event(run: Run, name: str) -> bool:
    states = run.definition.steps if run.definition.form == "machine" else ()
    return any(edge.event == name for step in states if isinstance(step, MachineState) for edge in step.edges)


def send(tx: Tx, run_id: int, name: str, data: bytes, key: str | None, require_waiting: bool) -> None:
    """Deliver a signal, or keep it until a wait matches it."""
    run = tx.run(run_id)
    if key is not None and key in run.data.raw(SIGNAL_KEYS):
        return
    if run.origin.unique and not run.outcome and (calls := run.data.get(DEBOUNCED, "")) and calls.follows:
        run = tx.run(calls.follows)
        if key is not None and key in run.data.raw(SIGNAL_KEYS):
            return
    listening = [wait for wait in run.waits if not wait.gate and name in wait.names]
    # In a run that has ended, only a compensation or a hook can be listening.
    if run.outcome and (run.outcome != "failed" or run.compensated) and not listening:
        raise WorkflowFinished(f"Workflow {run.id} is {run.outcome} and can never go on.")
    waits.require_on_time(tx, run)
    if not listening and _is_event(run, name):
        raise EventRejected(
            f"Run {run_id} is a state machine, and a signal cannot send its event {name!r}. "
            "Use machine_event, or `queuety machine event`."
        )
    if require_waiting and not any(
        not isinstance(wait, SignalWait) or wait_signals.accepts(run, data) for wait in listening
    ):
        raise NotWaiting(f"Workflow {run_id} is {run.status}, and not waiting for this {name!r} signal.")

    def record() -> None:
        if key is not None:
            run.data.flag(SIGNAL_KEYS, key)
        tx.log(run, Signalled, name, data.decode())

    for wait in listening:
        # A handler that is not parked may yet give its wait up, so it takes the signal itself, in `ask`.
        if isinstance(wait, HandlerWait) and parking.is_parked(run, wait):
            record()
            parking.resume(tx, run, wait, data)
            return
        takes = isinstance(wait, SignalWait) and not run.paused and wait_signals.accepts(run, data) and wait
        if takes and (matched := wait_signals.match(run, takes, (name, data))):
            merge = _check_for_caller(tx, run, wait_signals.output(run, matched))
            record()
            wait_signals.finish(tx, run, matched, merge)
            return
    inbox.keep(tx, run, name, data)
    record()
    if run.body and not any(isinstance(wait, HandlerWait) for wait in listening):
        turns.tell(tx, run, "signal", run.signal_count, data, name)


def answer(tx: Tx, run_id: int, outcome: str, data: bytes, token: str | None) -> str | None:
    """Answer the gate that is open now, as approved, rejected or submitted. Returns the token of a body's gate."""
    run = tx.run(run_id)
    waits.require_on_time(tx, run)
    gates = ("input",) if outcome == "submitted" else ("approval", "decision")
    candidates = [wait for wait in run.waits if wait.gate in gates]
    wait = next((wait for wait in candidates if token in (None, wait.token)), None)
    if wait is None:
        cause = "that token is for another visit" if candidates else f"no {' or '.join(gates)} gate is open"
        raise NotWaiting(f"Workflow {run_id} is {run.status}, and {cause}.")
    value = join({"outcome": b'"%b"' % outcome.encode(), "data": data}) if wait.gate == "decision" else data
    if isinstance(wait, BodyGate):
        tx.log(run, Answered, wait.gate, outcome, data.decode())
        turns.close_gate(tx, run, wait, "done")
        turns.tell(tx, run, "result", wait.operation, value)
        return wait.token
    if isinstance(wait, HandlerWait):
        tx.log(run, Answered, wait.gate, outcome, data.decode())
        parking.resume(tx, run, wait, value)
    elif wait.gate == "approval" and outcome == "rejected":
        tx.log(run, Answered, wait.gate, outcome, data.decode())
        detail = "" if data == b"null" else f": {data.decode():.500}"
        raise Failure(run, Cause.REJECTED, f"The approval was rejected{detail}.")
    else:
        step: Any = current(run)[1]
        merge = _check_for_caller(tx, run, wait_signals.placed(step.result_key, str(wait.gate), value))
        tx.log(run, Answered, wait.gate, outcome, data.decode())
        transitions.complete(tx, run, merge)
    return None
