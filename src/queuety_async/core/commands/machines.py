"""Commands that send an event to a state machine, and what its sender can learn of it."""

from __future__ import annotations

from queuety_async.core.lifecycle import tasks
from queuety_async.core.model import memos
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import current
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx, refusing
from queuety_async.core.model.waits import EventWait, HandlerWait
from queuety_async.core.steps import machine
from queuety_async.core.steps.machine import MachineEvent, Verdict
from queuety_async.core.waiting import waits
from queuety_async.definition.steps import MachineState
from queuety_async.errors import EventRejected

ACCEPTED = Verdict(0)


def is_busy(run: Run) -> bool:
    """Whether an event must wait for its turn: the machine has yet to start, or an action or a guard is at work."""
    idle = any(isinstance(wait, EventWait) for wait in run.waits) and not machine.pending(run)
    return not (idle or run.outcome or run.paused)


def verdict(run: Run, ticket: str) -> Verdict | None:
    """`None` while guards are deciding."""
    if stored := run.data.get(machine.VERDICTS, ticket):
        return stored
    if not run.outcome and (event := machine.pending(run)) and event.ticket == ticket:
        return None
    cause = f" {run.error.type}: {run.error.message}" if run.error else ""
    message = f"Machine {run.id} was stopped before its guard had decided, and is {run.status}.{cause}"
    return Verdict(0, Cause.EVENT_REJECTED, message)


def send(tx: Tx, run_id: int, event: MachineEvent) -> bool | None:
    """Returns `True` if the event is accepted, `False` if guards will decide, `None` if it must wait."""
    run = tx.run(run_id)
    if run.definition.form != "machine":
        raise EventRejected(f"Run {run_id} is not a state machine. Send a workflow a signal instead.")
    if event.key is not None and event.key in run.data.raw(machine.EVENT_KEYS):
        return True
    if run.outcome or run.paused:
        raise EventRejected(f"Machine {run_id} is {run.status}, so it takes no event.")
    waits.require_on_time(tx, run)
    if is_busy(run):
        return None
    step: MachineState = current(run)[1]
    if event.name not in machine.accepted_events(step):
        raise EventRejected(machine.unaccepted(step, event.name))
    with refusing():
        return machine.try_edges(tx, run, step, event, 0)


def withdraw(tx: Tx, run_id: int, ticket: str) -> Verdict:
    """The sender gives up. Returns the verdict, which may have come at the last moment."""
    run = tx.run(run_id)
    if verdict(run, ticket) is None and (event := machine.pending(run)):
        for task in (*run.claimed.values(), *run.ready, *run.idle):
            run.data.drop(memos.space(task))
        for wait in [wait for wait in run.waits if isinstance(wait, HandlerWait)]:
            waits.close(tx, run, wait, "interrupted")
        tasks.revoke_all(tx, run)
        machine.conclude(
            tx, run, event, "withdrawn", Cause.TIMEOUT_ERROR, f"No guard decided on {event.name!r} in time."
        )
    return verdict(run, ticket) or ACCEPTED
