"""A state of a machine: its entry action, then a wait for an event, whose guards run as tasks.

A machine decides one event at a time. Each accepted event is one transition; ending in a terminal state is none.
"""

from __future__ import annotations

from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct
from pydantic_core import to_json

from queuety_async.core.lifecycle import cleanup, endings, tasks, transitions
from queuety_async.core.model import memos, state
from queuety_async.core.model.data import Data
from queuety_async.core.model.errors import Cause, type_name
from queuety_async.core.model.events import EventDecided, Role
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import declare
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import EventWait
from queuety_async.core.spending import budgets
from queuety_async.core.waiting import waits
from queuety_async.definition.steps import Call, MachineState
from queuety_async.values import Encoded, decode, public, split


class MachineEvent(NamedTuple):
    name: str
    payload: str = "{}"
    key: str | None = None
    ticket: str | None = None
    """Names the sender's call. An action's own event has none."""
    keep_until: float = 0


class Verdict(Struct, array_like=True):
    keep_until: float
    refusal: Cause | None = None
    message: str = ""


_ACTED: Final = declare("machine", int, "visit")
"""Flags `acted` once the state's action is done."""
_DECIDING: Final = declare("machine", MachineEvent, "visit")
"""The same space has the event being decided, under `event`."""
EVENT_KEYS: Final = declare("event_keys", int, "run")
VERDICTS: Final = declare("verdicts", Verdict, "run")
"""By ticket. A sender in another process may only see a later version of the run, so they outlast their visit."""

_PASSED_ON = (Cause.BUDGET_EXCEEDED, Cause.INVALID_PAYLOAD)


def pending(run: Run) -> MachineEvent | None:
    return run.data.get(_DECIDING, "event")


def note_acted(run: Run) -> None:
    run.data.flag(_ACTED, "acted")


def is_at_rest(data: Data) -> bool:
    """Whether the state already holds the output of the action, and the machine has only to wait for an event."""
    return [*data.raw(_ACTED)] == ["acted"]


def accepted_events(step: MachineState) -> list[str]:
    return [*dict.fromkeys(edge.event for edge in step.edges)]


def unaccepted(step: MachineState, name: object) -> str:
    listing = ", ".join(map(repr, accepted_events(step))) or "none"
    return f"State {step.name!r} does not accept the event {name!r:.100}; it accepts {listing}."


def _start(tx: Tx, run: Run, role: Role, index: int = 0) -> None:
    tasks.add(tx, run, role, index)
    tx.then(tasks.offer, run)


def try_edges(tx: Tx, run: Run, step: MachineState, event: MachineEvent, first: int) -> bool:
    """Take the event's next edge or start its guard. A `Failure` is raised before anything changes."""
    index = next((i for i in range(first, len(step.edges)) if step.edges[i].event == event.name), None)
    if index is None:
        message = f"The guard of state {step.name!r} refused the event {event.name!r}."
        conclude(tx, run, event, "rejected", Cause.EVENT_REJECTED, message)
        _rest(tx, run, step)
        return False
    edge = step.edges[index]
    if edge.guard is None:
        _accept(tx, run, event, edge.target)
        return True
    budgets.check_transition(run)
    budgets.check_cost(tx, run, edge.guard.cost_units)
    run.data.put(_DECIDING, "event", event)
    _start(tx, run, "guard", index)
    return False


def _accept(tx: Tx, run: Run, event: MachineEvent, target: str) -> None:
    merge = transitions.check(tx, run, public(split(decode(event.payload))))
    if event.key is not None:
        run.data.flag(EVENT_KEYS, event.key)
    conclude(tx, run, event, "accepted")
    transitions.complete(tx, run, merge, target)


def conclude(
    tx: Tx,
    run: Run,
    event: MachineEvent,
    outcome: Literal["accepted", "rejected", "withdrawn"],
    refusal: Cause | None = None,
    message: str = "",
) -> None:
    data = run.data
    while (oldest := next(iter(data.raw(VERDICTS)), "")) and (old := data.get(VERDICTS, oldest)):
        if old.keep_until >= tx.now:
            break
        data.pop(VERDICTS, oldest)
    if event.ticket and pending(run):
        data.put(VERDICTS, event.ticket, Verdict(event.keep_until, refusal, message))
    data.pop(_DECIDING, "event")
    tx.log(run, EventDecided, run.step, event.name, outcome, event.payload)


def _rest(tx: Tx, run: Run, step: MachineState) -> None:
    if step.terminal == "failed":
        raise Failure(run, Cause.TERMINAL_STATE, f"The machine ended in its failed state {step.name!r}.")
    if step.terminal:
        endings.end(tx, run, step.terminal)
    elif not run.waits:
        waits.open_wait(tx, run, EventWait(accepted_events(step)))


def _after_action(tx: Tx, run: Run, step: MachineState, turn: int) -> None:
    if run.turn != turn:
        return
    event = pending(run)
    if event and event.ticket is None:
        try_edges(tx, run, step, event, 0)
    else:
        run.data.pop(_DECIDING, "event")  # Its sender was refused when the machine failed.
        _rest(tx, run, step)


def _refuse(tx: Tx, run: Run, event: MachineEvent, failure: Failure) -> None:
    """A bad event is its sender's error. Only the machine's own event, having no sender, fails the machine."""
    if event.ticket is None:
        raise failure
    cause = failure.kind if isinstance(failure.kind, Cause) and failure.kind in _PASSED_ON else Cause.EVENT_REJECTED
    conclude(tx, run, event, "rejected", cause, failure.message)


class MachineStateKind(Kind[MachineState], kind="state"):
    def begin(self, tx: Tx, run: Run, step: MachineState) -> None:
        if step.action and not run.data.get(_ACTED, "acted"):
            budgets.check_cost(tx, run, step.action.cost_units)
            _start(tx, run, "step")
        else:
            _after_action(tx, run, step, run.turn)

    def call(self, step: MachineState, task: Task) -> Call:
        call = step.edges[task.index].guard if task.role == "guard" else step.action
        assert call
        return call

    def arguments(self, run: Run, step: MachineState, task: Task) -> tuple[bytes, ...]:
        event = pending(run) if task.role == "guard" else None
        return (event.payload.encode(), to_json(event.name)) if event else ()

    def result(self, tx: Tx, run: Run, step: MachineState, task: Task, output: Any) -> None:
        # What comes next is a follow-up, so that this task is paid for first.
        if task.role == "guard":
            tx.then(_after_guard, run, step, task.index, decode(output), run.turn)
            return
        name = decode(output.get(state.EVENT, b"null"))
        if name is not None and name not in accepted_events(step):
            raise Failure(run, Cause.EVENT_REJECTED, unaccepted(step, name))
        kept: Encoded = {key: value for key, value in output.items() if key not in (state.EVENT, state.NEXT_STEP)}
        state.apply(run, state.check(tx, run, kept, counted=True))
        note_acted(run)
        cleanup.note_begun(run, acted=True)
        if name is not None:
            run.data.put(_DECIDING, "event", MachineEvent(name))
        tx.then(_after_action, run, step, run.turn)

    def failure(self, tx: Tx, run: Run, step: MachineState, task: Task, failure: Failure) -> None:
        event = pending(run)
        if event is None:
            raise failure
        run.data.drop(memos.space(task))
        message = f"The guard of {event.name!r} raised {type_name(failure.kind)}: {failure.message}"
        _refuse(tx, run, event, Failure(run, failure.kind, message))


def _after_guard(tx: Tx, run: Run, step: MachineState, index: int, holds: bool, turn: int) -> None:
    event = pending(run)
    if run.turn != turn or event is None:
        return
    try:
        if holds:
            _accept(tx, run, event, step.edges[index].target)
        else:
            try_edges(tx, run, step, event, index + 1)
    except Failure as failure:
        _refuse(tx, run, event, failure)
