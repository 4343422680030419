"""Giving a body its inputs, and carrying out the operations that it begins."""

from __future__ import annotations

from typing import Any

from queuety_async.core.lifecycle import deliveries, endings, tags, tasks, transitions
from queuety_async.core.model import codec, lanes, state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Attempted, DataChanged, Emitted, Misfit, Rewound, Stalled, WaitOutcome
from queuety_async.core.model.functions import (
    AGAIN,
    AWAITING,
    CALLS,
    CANCELLED,
    EMITTED,
    FAULT,
    HIDDEN,
    INPUTS,
    LATE,
    MISFITS,
    OPERATIONS,
    OWNED,
    PUBLISHED,
    Aborted,
    BodyState,
    Command,
    Fault,
    Input,
    InputKind,
    Operation,
    Raised,
    Restarted,
    Returned,
    Start,
    Turn,
    unwrap,
    wrap,
)
from queuety_async.core.model.kinds import queue_of
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import DELETING, REQUESTS, WATCHERS
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import BodyGate, BodyRuns, BodySignals, TimerWait
from queuety_async.core.steps.function import calls, cycles
from queuety_async.core.waiting import inbox, waits
from queuety_async.definition.steps import FunctionBody
from queuety_async.errors import ReplayDiverged
from queuety_async.values import decode, join

MOST_FREE_CALLS = 1000
_TURNS_PER_TX = 1000
_MARKS_KEPT = 1500
"""Characters of `refused_by`, which is part of a lane's name."""
_LISTED = 100


def step_of(run: Run) -> FunctionBody:
    step: Any = run.definition.steps[0]
    return step  # type: ignore[no-any-return]


def lifetime(run: Run) -> int:
    """Differs once the body has ended or begun anew, so that stale follow-ups can tell."""
    return run.body.epoch if run.body and not run.body.over else -1


def tell(tx: Tx, run: Run, kind: InputKind, operation: int = 0, value: bytes = b"null", name: str = "") -> None:
    """Add an input. The body gets it in this commit if it can."""
    # A run that has failed keeps signals and results for its retry. One that is rewound has no record yet.
    if run.body and (not run.body.over or (kind in ("signal", "result") and run.data.has(INPUTS))):
        run.data.put(INPUTS, str(run.data.count(INPUTS)), Input(kind, tx.now, operation, wrap(value), name))
        tx.then(advance, run)


def tell_error(tx: Tx, run: Run, operation: int, error: Raised) -> None:
    tell(tx, run, "error", operation, codec.encode(error))


def advance(tx: Tx, run: Run) -> None:
    """Take one turn here, or add a task for a worker that has the code."""
    body = run.body
    if not body or body.over or body.waking or (given := run.data.get(INPUTS, str(body.seen))) is None:
        return
    moves = tx.moves[-run.id] = tx.moves.get(-run.id, 0) + 1
    call, turn = step_of(run).call, None
    queue = queue_of(run, call)
    if (
        moves <= _TURNS_PER_TX
        and not run.paused
        and tx.slots.serves(queue, call.handler)
        and queue not in tx.policy.paused
    ):
        try:
            turn = tx.slots.take_turn(run, given, tx.now)
        except ReplayDiverged as error:
            stall(tx, run, str(error))
            return
    if turn is None:
        wake(tx, run)
        return
    if given.at != tx.now:
        run.data.put(LATE, str(body.seen), tx.now)
    _carry_out(tx, run, body, turn)


def wake(tx: Tx, run: Run) -> None:
    assert run.body
    run.body.waking = True
    tasks.add(tx, run, "turn")
    tx.then(tasks.offer, run)


def woken(tx: Tx, run: Run) -> None:
    """The turn follows at once, so that no call that was held for it is claimed first."""
    if run.body:
        run.body.waking = False
        advance(tx, run)


def stall(tx: Tx, run: Run, reason: str) -> None:
    """This worker's code does not fit the record. Any other may try."""
    assert run.body
    marks = run.body.refused_by + lanes.mark(tx.slots.worker, step_of(run).call.handler)
    run.body.stalled, run.body.refused_by = reason, marks[-_MARKS_KEPT:]
    tx.log(run, Stalled, reason)
    wake(tx, run)


def _carry_out(tx: Tx, run: Run, body: BodyState, turn: Turn) -> None:
    data = run.data
    tx.changes += 1
    body.seen += 1
    if body.stalled:
        body.stalled, body.refused_by = None, ""
    if turn.revised:
        _revise(run, body, turn)
    for name, arrival in turn.consumed:
        inbox.consume(run, name, f"{arrival:012}")
    most = step_of(run).max_operations
    if body.seen > most + 1 or body.operations + len(turn.begun) > most:
        _check_length(tx, run, body, turn, most)
    for number, operation, command in turn.again:
        if str(number) in data.raw(AGAIN):
            data.pop(AGAIN, str(number))
            _begin(tx, run, number, operation, command)
    if emitted := data.get(EMITTED):
        data.drop(EMITTED)
    begun, cancelled = [], set()
    for number, operation, extra in turn.begun:
        body.operations = number
        if operation.kind == "call":
            if operation.call not in data.raw(CALLS):
                data.put(CALLS, operation.call, extra)
            if operation.free or run.outcome:
                body.free_calls += 1
                operation.free = body.free_calls <= MOST_FREE_CALLS
            begun.append((number, operation))
        elif operation.kind == "cancel":
            cancelled.add(int(operation.name))
        elif operation.kind == "emit" and emitted and emitted[0] == unwrap(operation.arguments["chunk"]).decode():
            del emitted[0]
        elif not (turn.ending and _is_moot(operation, turn.ending)):
            _begin(tx, run, number, operation, extra)
        data.put(OPERATIONS, str(number), operation)
    if turn.ending or (run.outcome and body.free_calls > MOST_FREE_CALLS):
        _end(tx, run, turn.ending)
        return
    if begun:
        calls.enqueue(tx, run, begun)
    if cancelled:
        _cancel(tx, run, cancelled)
    if run.waits or turn.listening or turn.until is not None or data.has(AWAITING):
        _show_waits(tx, run, turn)
        cycles.check_soon(tx, run)
    if body.seen < data.count(INPUTS):
        tx.then(advance, run)
    elif run.ready and run.id not in tx.offers_owed:
        tasks.offer(tx, run)


def _is_moot(operation: Operation, ending: Returned | Restarted | Aborted) -> bool:
    """A retry takes the turn of a failure again, and would repeat a command of it."""
    failed = isinstance(ending, Aborted) and ending.error
    return operation.kind in ("gate", "await", "child") or bool(failed and operation.kind == "command")


def _revise(run: Run, body: BodyState, turn: Turn) -> None:
    """A call that has yet to start gets its new arguments. The record keeps those that any other was given."""
    unseen = (run.data.get(INPUTS, str(index)) for index in range(body.seen, len(run.data.raw(INPUTS))))
    started = {given.operation for given in unseen if given and given.kind != "signal"}
    started |= {task.index for task in run.claimed.values() if task.call}
    for number, operation in turn.revised:
        if number not in started:
            run.data.put(OPERATIONS, str(number), operation)


def _check_length(tx: Tx, run: Run, body: BodyState, turn: Turn, most: int) -> None:
    """Cancelling counts for nothing, and inputs only where they far outnumber operations, as a timer's may."""
    count = run.data.count(OPERATIONS) - run.data.count(CANCELLED)
    count += sum(operation.kind != "cancel" for _, operation, _ in turn.begun)
    if max(count, body.seen // 2) > most and not turn.ending:
        run.data.put(FAULT, "", Fault(body.seen - 1))
        endings.stop_body(tx, run)
        message = (
            f"The function has passed max_operations, which is {most:,}. Call durable.restart(...) now and then, "
            "which starts it over with an empty record, or hand parts of the work to other workflows."
        )
        raise Failure(run, Cause.BUDGET_EXCEEDED, message)


def _begin(tx: Tx, run: Run, number: int, operation: Operation, extra: Any) -> None:
    values = {name: unwrap(value) for name, value in operation.arguments.items()}
    match operation.kind:
        case "child" | "command":
            tx.then(_perform, run, lifetime(run), number, operation.kind == "child", extra)
        case "await":
            tx.then(watch, run, lifetime(run), number, int(operation.name))
        case "gate":
            open_gate(tx, run, number, operation)
        case "misfit":
            reason, gate = decode(values["reason"]), decode(values["gate"])
            tx.log(run, Misfit, operation.name, reason)
            if gate and (asked := run.data.get(OPERATIONS, str(gate))):
                run.data.put(MISFITS, open_gate(tx, run, gate, asked, again=True), reason)
        case "publish":
            tx.then(publish, run, operation.name, values["value"])
        case "emit":
            tx.log(run, Emitted, run.step, run.visit, None, 1, [values["chunk"].decode()])
        case "tag":
            tx.then(tags.add, run, {name: decode(value) for name, value in values.items()})


def publish(tx: Tx, run: Run, key: str, value: bytes) -> None:
    state.apply(run, state.check(tx, run, {key: value}))
    run.data.flag(PUBLISHED, key)
    tx.log(run, DataChanged)


def open_gate(tx: Tx, run: Run, number: int, operation: Operation, *, again: bool = False) -> str:
    """Returns its token, which stays the same when it opens `again` after an input that did not fit."""
    request = unwrap(operation.arguments["request"])
    token = f"{run.visit}-{number}-{int(run.created_at * 1e6) & 0xFFFFFFFF:x}"
    wait = BodyGate("input" if operation.name == "input" else "decision", number, token=token)
    waits.open_wait(tx, run, wait, None, (), request)
    run.waits.insert(0, run.waits.pop())
    run.data.put(REQUESTS, token, request)
    if not again:
        deliveries.notify(tx, run, "gate_opened", wait)
    return token


def close_gate(tx: Tx, run: Run, wait: BodyGate, outcome: WaitOutcome) -> None:
    run.data.pop(REQUESTS, wait.token)
    run.data.pop(MISFITS, wait.token)
    waits.close(tx, run, wait, outcome)


def _perform(tx: Tx, run: Run, life: int, number: int, is_child: bool, command: Command) -> None:
    """A command that the body has begun is carried out even if the body then ends. A child is not."""
    if is_child and (lifetime(run) != life or str(number) in run.data.raw(CANCELLED)):
        return
    result = command(tx, run)
    if not run.body or run.body.epoch != life:
        return
    if isinstance(result, Raised):
        tell_error(tx, run, number, result)
    elif is_child:
        run.data.put(OWNED, str(number), int(result))
        tx.then(watch, run, life, number, int(result))
    else:
        tell(tx, run, "result", number, result)


def watch(tx: Tx, run: Run, life: int, number: int, target_id: int) -> None:
    target, key = tx.find(target_id), str(target_id)
    if lifetime(run) != life:
        return
    if target is None or target is run:
        message = f"There is no other workflow {target_id} in this database."
        tell_error(tx, run, number, Raised("WorkflowNotFound", message))
        return
    run.data.put(AWAITING, key, [*(run.data.get(AWAITING, key) or ()), number])
    target.data.put(WATCHERS, str(run.id), "")
    if target.finished:
        hear(tx, run, target)
    elif not any(isinstance(wait, BodyRuns) for wait in run.waits):
        waits.open_wait(tx, run, BodyRuns(), None, run.data.ids(AWAITING)[:_LISTED])
        run.waits.sort(key=lambda wait: wait.type == "timer")
    if target.waits:
        cycles.check_soon(tx, run)


def _needs_child(run: Run, number: int) -> bool:
    """Whether the operation is a child that the body has not given up."""
    return str(number) in run.data.raw(OWNED) and str(number) not in run.data.raw(CANCELLED) and not run.outcome


def hear(tx: Tx, run: Run, target: Run) -> None:
    for number in run.data.get(AWAITING, str(target.id)) or ():
        if target.outcome == "completed":
            tell(
                tx, run, "result", number, target.output["result"] if target.definition.returns else join(target.output)
            )
        elif target.outcome == "failed" and (error := target.error):
            fault = target.data.get(FAULT)
            tell_error(
                tx, run, number, Raised(error.type, error.message, fault.exception if fault else None, None, error.step)
            )
        elif target.data.has(DELETING) and _needs_child(run, number):
            tell_error(tx, run, number, Raised("WorkflowNotFound", f"Workflow {target.id} was cancelled and deleted."))
        else:
            tell(tx, run, "stopped", number)
    run.data.pop(AWAITING, str(target.id))


def _cancel(tx: Tx, run: Run, numbers: set[int]) -> None:
    """The body is told when each call and each child has stopped."""
    for number in numbers:
        run.data.flag(CANCELLED, number)
    running = calls.cancel(tx, run, numbers)
    for wait in [wait for wait in run.waits if isinstance(wait, BodyGate) and wait.operation in numbers]:
        close_gate(tx, run, wait, "interrupted")
    for number in sorted(numbers - running):
        operation, child = run.data.get(OPERATIONS, str(number)), run.data.get(OWNED, str(number))
        if operation and operation.kind == "await":
            others = [each for each in run.data.get(AWAITING, operation.name) or () if each != number]
            run.data.put(AWAITING, operation.name, others) if others else run.data.pop(AWAITING, operation.name)
        elif operation and operation.kind != "gate" and not (child and endings.cancel_own(tx, run, child)):
            tell(tx, run, "stopped", number)


def _show_waits(tx: Tx, run: Run, turn: Turn) -> None:
    """One wait stands for all the signals that the body awaits, one for all the runs, and one for its first timer."""
    signals = timer = None
    for wait in [*run.waits]:
        if isinstance(wait, BodySignals) and [*wait.signals] == [*turn.listening]:
            signals = wait
        elif isinstance(wait, TimerWait) and wait.until == turn.until:
            timer = wait
        elif isinstance(wait, BodySignals | TimerWait) or (isinstance(wait, BodyRuns) and not run.data.has(AWAITING)):
            waits.close(tx, run, wait, "done")
    if turn.listening and not signals:
        waits.open_wait(tx, run, BodySignals(turn.listening))
        run.waits.sort(key=lambda wait: wait.type != "signal")
    if turn.until is not None and not timer:
        waits.open_wait(tx, run, TimerWait()).until = turn.until


def _end(tx: Tx, run: Run, ending: Returned | Restarted | Aborted | None) -> None:
    assert run.body
    if isinstance(ending, Aborted) and not run.data.has(FAULT):
        run.data.put(FAULT, "", ending.fault)
    elif ending and not run.outcome:
        run.data.put(FAULT, "", Fault(run.body.seen - 1))  # In case its value is refused.
    endings.stop_body(tx, run)
    if not run.outcome:
        tx.then(_conclude, run, run.turn, ending)  # After what it has published.


def _conclude(tx: Tx, run: Run, turn: int, ending: Returned | Restarted | Aborted | None) -> None:
    if run.turn != turn:
        return
    if isinstance(ending, Returned):
        state.apply(run, state.check(tx, run, {"result": ending.value}))
        run.step = 1
        endings.end(tx, run, "completed")
    elif isinstance(ending, Restarted):
        published = {key: value for key, value in run.state.items() if key in run.data.raw(PUBLISHED)}
        state.replace(tx, run, ending.arguments | published)
        run.data.replace(HIDDEN.name, {key: value for key, value in ending.arguments.items() if key in published})
        if not run.revoked:
            run.data.drop(CALLS)
        tx.log(run, Rewound, 0)
        transitions.enter(tx, run, 0)
        run.body = BodyState(epoch=run.body.epoch if run.body else 0, over=True)
        run.data.put(INPUTS, "0", start_input(tx, ending.arguments))
    elif ending and (error := ending.error):
        tx.log(run, Attempted, 0, run.visit, "turn", None, step_of(run).call.handler, 1, None, "failed", error, 0)
        raise Failure(run, error.type, error.message)
    else:
        endings.end(tx, run, "cancelled")


def start_input(tx: Tx, arguments: dict[str, bytes]) -> Input:
    start = Start(tx.random.getrandbits(63), {name: wrap(value) for name, value in arguments.items()})
    return Input("start", tx.now, 0, wrap(codec.encode(start)))
