"""Going on with a record after a retry, or in a fork: from the turn in which the failure reached the body."""

from __future__ import annotations

from collections import Counter

from queuety_async.core.lifecycle import retries
from queuety_async.core.model.data import Data
from queuety_async.core.model.functions import (
    AGAIN,
    AWAITING,
    CANCELLED,
    EMITTED,
    FAULT,
    INPUTS,
    LATE,
    OPERATIONS,
    OWNED,
    BodyState,
    Operation,
    unwrap,
)
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import REQUESTS
from queuety_async.core.model.tx import Tx
from queuety_async.core.steps.function import calls, turns

_WITH_EFFECTS = ("call", "child", "command")


def operations(data: Data) -> dict[int, Operation]:
    return {int(number): operation for number, operation in data.all(OPERATIONS).items()}


def begun_since_failure(tx: Tx, run: Run) -> list[str]:
    """The calls that may have undone work, in this run and in the children that a retry would take up."""
    fault = run.data.get(FAULT)
    if not (run.body and fault and run.outcome != "completed"):
        return []
    recorded = operations(run.data)
    last = run.body.seen - run.body.over  # What the body began as it ended never started.
    names = [each.name for each in recorded.values() if each.kind in _WITH_EFFECTS and fault.turn <= each.turn < last]
    inputs = [*run.data.all(INPUTS).values()][: fault.turn]
    answered = {each.operation for each in inputs if each.kind != "signal"}
    children = [child for key, child in run.data.all(OWNED).items() if int(key) not in answered]
    tx.need(children)
    return names + [name for child in filter(None, map(tx.find, children)) for name in begun_since_failure(tx, child)]


def resume(tx: Tx, run: Run, body: BodyState) -> None:
    """Forget all that came of the failure, keep every result, and take up the operations that are then open."""
    data, fault = run.data, run.data.get(FAULT)
    cut = min(fault.turn, body.seen) if fault else body.seen
    recorded = operations(data)
    kept = {number: operation for number, operation in recorded.items() if operation.turn < cut}
    if chunks := [each.arguments["chunk"] for each in recorded.values() if (each.kind, each.turn) == ("emit", cut)]:
        data.put(EMITTED, "", [unwrap(chunk).decode() for chunk in chunks])
    cancelled = {int(operation.name) for operation in kept.values() if operation.kind == "cancel"}
    inputs = [
        given
        for index, given in enumerate(data.all(INPUTS).values())
        if index < cut
        or given.kind in ("start", "tick", "signal")
        or (given.operation in kept and (given.kind == "result" or given.operation in cancelled))
    ]
    for space, wanted in ((OPERATIONS, kept), (OWNED, kept), (LATE, range(cut)), (INPUTS, range(len(inputs)))):
        for number in data.ids(space):
            if number not in wanted:
                data.pop(space, str(number))
    for index in range(cut, len(inputs)):
        data.put(INPUTS, str(index), inputs[index])
    for dropped in (FAULT, AGAIN, AWAITING, CANCELLED, REQUESTS, calls.NEXT, calls.TAILS):
        data.drop(dropped)
    run.body = BodyState(cut, body.operations, body.epoch + 1)
    answers = Counter(given.operation for given in inputs if given.kind in ("result", "error", "stopped"))
    answers.subtract(int(unwrap(each.arguments["gate"])) for each in kept.values() if each.kind == "misfit")
    again = []
    for number, operation in kept.items():
        child = data.get(OWNED, str(number))
        if number in cancelled:
            data.flag(CANCELLED, number)
            if not answers[number] and operation.kind in ("call", "child"):
                turns.tell(tx, run, "stopped", number)
        elif answers[number]:
            continue
        elif operation.kind == "call":
            again.append((number, operation))
        elif operation.kind == "gate":
            turns.open_gate(tx, run, number, operation)
        elif child or operation.kind == "await":
            tx.then(_await_again, run, turns.lifetime(run), number, child or int(operation.name))
        elif operation.kind in ("command", "child"):
            data.flag(AGAIN, number)
    for key, value in {each.name: each.arguments["value"] for each in kept.values() if each.kind == "publish"}.items():
        if run.state.get(key) != unwrap(value):  # A limit had refused it, or it was replaced after the cut.
            tx.then(turns.publish, run, key, unwrap(value))
    calls.enqueue(tx, run, again)
    turns.tell(tx, run, "tick")  # By which the body says again what it waits for.


def _await_again(tx: Tx, run: Run, life: int, number: int, target_id: int) -> None:
    target = tx.find(target_id)
    if target and target.parent == run.id and turns.lifetime(run) == life:
        retries.take_up_again(tx, target, even_cancelled=str(number) in run.data.raw(OWNED))
    turns.watch(tx, run, life, number, target_id)
