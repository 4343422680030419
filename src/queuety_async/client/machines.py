"""State machines: sending events to them and looking at them."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from typing import Any
from weakref import WeakValueDictionary

from queuety_async.client.model import Model
from queuety_async.client.options import checked_key
from queuety_async.client.runs.info import WorkflowInfo, describe
from queuety_async.client.runs.inspecting import load, status_of
from queuety_async.client.runs.steering import submit
from queuety_async.core.commands import machines
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import current
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.steps.machine import MachineEvent, Verdict, accepted_events
from queuety_async.definition.arguments import NAME, SECONDS, Duration, check, run_id
from queuety_async.definition.draft import Payload
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.definition.tags import Key
from queuety_async.errors import (
    BudgetExceeded,
    ErrorInfo,
    EventRejected,
    InvalidPayload,
    OutcomeUnknown,
    StoreUnavailable,
    WorkflowNotFound,
)
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.values import encode_mapping, join

_REFUSALS = {
    Cause.EVENT_REJECTED: EventRejected,
    Cause.BUDGET_EXCEEDED: BudgetExceeded,
    Cause.INVALID_PAYLOAD: InvalidPayload,
    Cause.TIMEOUT_ERROR: TimeoutError,
}
_VERDICT_MARGIN = 60.0
"""Seconds that a verdict is kept after its sender's timeout, for a slow database or a different clock."""
_SENDERS: WeakValueDictionary[tuple[str, int], asyncio.Lock] = WeakValueDictionary()
"""By runtime and machine."""


class MachineInfo(Model):
    """A state machine at one commit. It is a run, so `workflow_status` and `workflow_timeline` tell more."""

    machine_id: int
    name: str
    status: WorkflowStatus
    """`waiting_for_signal` when idle, and `running` while an action or a guard is at work."""
    current_state: str | None
    """Once the machine has ended, the state it ended in. `None` after an edge to `END`."""
    state: dict[str, Any]
    """The public state."""
    available_events: list[str]
    """The events that lead out of the current state, guards permitting."""
    definition_version: str | None
    definition_hash: str
    idempotency_key: str | None
    budget: dict[str, int]
    error: ErrorInfo | None
    created_at: datetime
    updated_at: datetime
    ended_at: datetime | None
    stalled_reason: str | None


def _machine_info(run: Run, info: WorkflowInfo) -> MachineInfo:
    over = run.outcome or info.current_step_name is None
    return MachineInfo(
        **dict(info),
        machine_id=run.id,
        current_state=info.current_step_name,
        available_events=[] if over else accepted_events(current(run)[1]),
    )


def _glance(tx: Tx, machine_id: int) -> MachineInfo | None:
    """Command: the status, unless work is waiting and may be stalled. Loading a long session for each event is slow."""
    run = tx.run(machine_id)
    return None if run.ready else _machine_info(run, describe(run))


@contextlib.contextmanager
def _already_sent() -> Iterator[None]:
    """Once the event is committed, a storage fault no longer means that nothing changed."""
    try:
        yield
    except StoreUnavailable as error:
        raise OutcomeUnknown(f"The event was stored, but its outcome could not be read. {error}") from None


async def machine_event(
    engine: Engine,
    machine_id: int,
    event: str,
    payload: Payload = None,
    *,
    idempotency_key: Key | None = None,
    timeout: Duration = 30,
) -> MachineInfo:
    """Send an event and merge its payload's public keys into state. The transition is on disk on return.

    It waits for a running action and for the verdict of guards, but not for the next state's action.
    `EventRejected`, `BudgetExceeded` and `TimeoutError` all mean that the event changed nothing. If the
    caller is cancelled or dies while a guard runs, the event is still decided. Repeating the
    `idempotency_key` of an accepted event does nothing.
    """
    checked = run_id(machine_id)
    settings, seconds = engine.settings, check(SECONDS, timeout, "timeout")
    if (attempt := engine.executor.caller()) and attempt.run.id == checked:
        raise EventRejected("A machine's own handler cannot wait for it. Return {'_event': name} from the action.")
    data = join(encode_mapping(payload, f"the payload of event {event!r}", settings.capacity))
    key = checked_key(idempotency_key, settings)
    name = check(NAME, event, "event")
    async with contextlib.AsyncExitStack() as recorded:
        if attempt:
            replay = attempt.part(Replay)
            if key is None:  # So that a handler which starts again does not send it twice.
                key = replay.key_for(f"event {name!r} of machine {checked}", data)
                await recorded.enter_async_context(replay.failing_alike(key))
            await recorded.enter_async_context(replay.keyed_call())
        sent = MachineEvent(name, data.decode(), key, uuid.uuid4().hex, settings.clock() + seconds + _VERDICT_MARGIN)
        return await _send(engine, checked, sent, seconds)


async def _send(engine: Engine, checked: int, sent: MachineEvent, seconds: float) -> MachineInfo:
    deadline = engine.loop.time() + seconds
    try:
        async with engine.executor.slot_lent(), _turn(engine, checked, deadline):
            verdict = await _decide(engine, checked, sent, deadline)
    except TimeoutError:
        raise TimeoutError(f"Machine {checked} stayed busy for {seconds:g} s. The event was not sent.") from None
    if verdict.refusal:
        raise _REFUSALS[verdict.refusal](verdict.message)
    with _already_sent():
        if info := await submit(engine, checked, _glance) or await machine_status(engine, checked):
            return info
    raise WorkflowNotFound(checked)


@contextlib.asynccontextmanager
async def _turn(engine: Engine, machine_id: int, deadline: float) -> AsyncIterator[None]:
    """This runtime's senders line up, which keeps their order and spares them all racing for each idle moment."""
    line = _SENDERS.setdefault((engine.worker, machine_id), asyncio.Lock())
    async with asyncio.timeout_at(deadline):
        await line.acquire()
    try:
        yield
    finally:
        line.release()


async def _decide(engine: Engine, machine_id: int, event: MachineEvent, deadline: float) -> Verdict:
    ticket = str(event.ticket)
    while (accepted := await submit(engine, machine_id, machines.send, event)) is None:
        if (left := deadline - engine.loop.time()) <= 0:
            raise TimeoutError
        await engine.until(machine_id, lambda run: not machines.is_busy(run) or None, left)
    if accepted:
        return machines.ACCEPTED
    try:
        left = max(0, deadline - engine.loop.time())
        return await engine.until(machine_id, lambda run: machines.verdict(run, ticket), left)
    except TimeoutError:
        with _already_sent():
            return await submit(engine, machine_id, machines.withdraw, ticket)


async def machine_status(engine: Engine, machine_id: int) -> MachineInfo | None:
    """The machine as last committed by any process, or `None` if no machine has this id."""
    try:
        run = await load(engine, machine_id)
    except WorkflowNotFound:
        return None
    if run.definition.form != "machine":
        return None
    return _machine_info(run, await status_of(engine, run))
