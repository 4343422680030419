"""A state of a machine: its entry action, then a wait for an event, whose guards run as tasks.

A machine decides one event at a time. Each accepted event is one transition; ending in a terminal state is none.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from pydantic_core import from_json, to_json

from queuety_async.core import budgets, cleanup, flow, memos, signals, state, tasks, timers, waits
from queuety_async.core.data import SCRATCH
from queuety_async.core.kinds import Kind, current
from queuety_async.core.run import Role, Run, Task
from queuety_async.core.tx import Failure, Tx, refusing
from queuety_async.definition.steps import Call, MachineState
from queuety_async.errors import EventRejected
from queuety_async.values import Encoded, decode, public, split

EVENT: Final = "_event"
VISIT: Final = SCRATCH + "machine"
"""Under `acted`, that the action is done; under `event`, the event being decided."""
_KEYS: Final = "event_keys"
_VERDICTS: Final = "verdicts"
"""By ticket: until when its sender may look, and the type and message of the refusal if there was one.

A sender in another process may only see a later version of the run, so a verdict has to outlast its visit.
"""


class Event(NamedTuple):
    name: str
    payload: str = "{}"
    key: str | None = None
    ticket: str | None = None
    """Names the sender's call. An action's own event has none."""
    keep_until: float = 0


def _pending(run: Run) -> Event | None:
    stored = run.data.get(VISIT, "event")
    return Event(*from_json(stored)) if stored else None


def accepted_events(step: MachineState) -> list[str]:
    return [*dict.fromkeys(edge.event for edge in step.edges)]


def is_busy(run: Run) -> bool:
    """Whether an event must wait for its turn: the machine has yet to start, or an action or a guard is at work."""
    idle = any(wait.gate == "event" for wait in run.waits) and not run.data.get(VISIT, "event")
    return not (idle or run.outcome or run.paused)


def verdict(run: Run, ticket: str) -> list[str] | None:
    """`None` while guards are deciding; then nothing if the event was accepted, else an error's type and message."""
    if stored := run.data.get(_VERDICTS, ticket):
        refusal: list[str] = from_json(stored)[1:]
        return refusal
    if not run.outcome and (event := _pending(run)) and event.ticket == ticket:
        return None
    cause = f" {run.error[0]}: {run.error[1]}" if run.error else ""
    return ["EventRejected", f"Machine {run.id} was stopped before its guard had decided, and is {run.status}.{cause}"]


def send(tx: Tx, run_id: int, event: Event) -> bool | None:
    """Command: returns `True` if the event is accepted, `False` if guards will decide, `None` if it must wait."""
    run = tx.run(run_id)
    if run.definition.form != "machine":
        raise EventRejected(f"Run {run_id} is not a state machine. Send a workflow a signal instead.")
    if event.key is not None and run.data.get(_KEYS, event.key):
        return True
    if run.outcome or run.paused:
        raise EventRejected(f"Machine {run_id} is {run.status}, so it takes no event.")
    if timers.overdue(tx, run):
        raise signals.Overdue
    if is_busy(run):
        return None
    step: MachineState = current(run)[1]
    if event.name not in accepted_events(step):
        raise EventRejected(_unaccepted(step, event.name))
    with refusing():
        return _try_edges(tx, run, step, event, 0)


def withdraw(tx: Tx, run_id: int, ticket: str) -> list[str]:
    """Command: the sender gives up. Returns the verdict, which may have come at the last moment."""
    run = tx.run(run_id)
    if verdict(run, ticket) is None and (event := _pending(run)):
        for task in (*run.claimed.values(), *run.ready, *run.idle):
            run.data.drop(memos.space(task))
        for wait in [wait for wait in run.waits if wait.task is not None]:
            waits.close(tx, run, wait, "interrupted")
        tasks.revoke_all(tx, run)
        _conclude(tx, run, event, "withdrawn", "TimeoutError", f"No guard decided on {event.name!r} in time.")
    return verdict(run, ticket) or []


def _unaccepted(step: MachineState, name: object) -> str:
    listing = ", ".join(map(repr, accepted_events(step))) or "none"
    return f"State {step.name!r} does not accept the event {name!r:.100}; it accepts {listing}."


def _start(tx: Tx, run: Run, role: Role, call: Call, index: int = 0) -> None:
    tasks.add(tx, run, role, call, index)
    tx.then(tasks.offer, run)


def _try_edges(tx: Tx, run: Run, step: MachineState, event: Event, first: int) -> bool:
    """Take the event's next edge or start its guard. A `Failure` is raised before anything changes."""
    index = next((i for i in range(first, len(step.edges)) if step.edges[i].event == event.name), None)
    if index is None:
        message = f"The guard of state {step.name!r} refused the event {event.name!r}."
        _conclude(tx, run, event, "rejected", "EventRejected", message)
        _rest(tx, run, step)
        return False
    edge = step.edges[index]
    if edge.guard is None:
        _accept(tx, run, event, edge.target)
        return True
    budgets.check_transition(run)
    budgets.check_cost(tx, run, edge.guard.cost_units)
    run.data.put(VISIT, "event", to_json(event))
    _start(tx, run, "guard", edge.guard, index)
    return False


def _accept(tx: Tx, run: Run, event: Event, target: str) -> None:
    merge = flow.weigh(tx, run, public(split(decode(event.payload))))
    if event.key is not None:
        run.data.put(_KEYS, event.key, b"1")
    _conclude(tx, run, event, "accepted")
    flow.complete(tx, run, merge, target)


def _conclude(tx: Tx, run: Run, event: Event, outcome: str, *refusal: str) -> None:
    data = run.data
    while (oldest := next(iter(data.space(_VERDICTS).items()), None)) and from_json(oldest[1])[0] < tx.now:
        data.pop(_VERDICTS, oldest[0])
    if event.ticket and data.get(VISIT, "event"):
        data.put(_VERDICTS, event.ticket, to_json([event.keep_until, *refusal]))
    data.pop(VISIT, "event")
    tx.log(run, "event", run.step, event.name, outcome, event.payload)


def _rest(tx: Tx, run: Run, step: MachineState) -> None:
    if step.terminal == "failed":
        raise Failure(run, "TerminalState", f"The machine ended in its failed state {step.name!r}.")
    if step.terminal:
        flow.end(tx, run, step.terminal)
    elif not run.waits:
        waits.open_wait(tx, run, "signal", names=accepted_events(step), gate="event")


def _after_action(tx: Tx, run: Run, step: MachineState, turn: int) -> None:
    if run.turn != turn:
        return
    event = _pending(run)
    if event and event.ticket is None:
        _try_edges(tx, run, step, event, 0)
    else:
        run.data.pop(VISIT, "event")  # Its sender was refused when the machine failed.
        _rest(tx, run, step)


def _refuse(tx: Tx, run: Run, event: Event, failure: Failure, kind: str) -> None:
    """A bad event is its sender's error. Only the machine's own event, having no sender, fails the machine."""
    if event.ticket is None:
        raise failure
    _conclude(tx, run, event, "rejected", kind, failure.message)


class MachineStateKind(Kind[MachineState], kind="state"):
    def begin(self, tx: Tx, run: Run, step: MachineState) -> None:
        if step.action and not run.data.get(VISIT, "acted"):
            budgets.check_cost(tx, run, step.action.cost_units)
            _start(tx, run, "step", step.action)
        else:
            _after_action(tx, run, step, run.turn)

    def call(self, step: MachineState, task: Task) -> Call:
        call = step.edges[task.index].guard if task.role == "guard" else step.action
        assert call
        return call

    def arguments(self, run: Run, step: MachineState, task: Task) -> tuple[bytes, ...]:
        event = _pending(run) if task.role == "guard" else None
        return (event.payload.encode(), to_json(event.name)) if event else ()

    def result(self, tx: Tx, run: Run, step: MachineState, task: Task, output: Any) -> None:
        # What comes next is a follow-up, so that this task is paid for first.
        if task.role == "guard":
            tx.then(_after_guard, run, step, task.index, decode(output), run.turn)
            return
        name = decode(output.get(EVENT, b"null"))
        if name is not None and name not in accepted_events(step):
            raise Failure(run, "EventRejected", _unaccepted(step, name))
        kept: Encoded = {key: value for key, value in output.items() if key not in (EVENT, flow.NEXT_STEP)}
        state.apply(run, state.weigh(tx, run, kept, counted=True))
        run.data.put(VISIT, "acted", b"1")
        cleanup.note_begun(run, acted=True)
        if name is not None:
            run.data.put(VISIT, "event", to_json(Event(name)))
        tx.then(_after_action, run, step, run.turn)

    def failure(self, tx: Tx, run: Run, step: MachineState, task: Task, kind: str, message: str) -> None:
        event = _pending(run)
        if event is None:
            raise Failure(run, kind, message)
        run.data.drop(memos.space(task))
        cause = f"The guard of {event.name!r} raised {kind}: {message}"
        _refuse(tx, run, event, Failure(run, kind, cause), kind if kind == "BudgetExceeded" else "EventRejected")


def _after_guard(tx: Tx, run: Run, step: MachineState, index: int, holds: bool, turn: int) -> None:
    event = _pending(run)
    if run.turn != turn or event is None:
        return
    try:
        if holds:
            _accept(tx, run, event, step.edges[index].target)
        else:
            _try_edges(tx, run, step, event, index + 1)
    except Failure as failure:
        _refuse(tx, run, event, failure, failure.kind)
