"""A fan-out. It keeps a cursor and makes tasks as slots take them, so a branch commits in constant time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from pydantic_core import to_json

from queuety_async.core.lifecycle import endings, shelf, tasks, transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause, RunError, type_name
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Fan, Run, Task
from queuety_async.core.model.spaces import OUTPUTS, declare
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.spending import budgets
from queuety_async.definition.steps import Call, ForEach
from queuety_async.values import Encoded, decode, encode_again, join, join_list
from queuety_async.values.sharing import LARGE, SharedState

ERRORS: Final = declare("errors", dict[str, str | None], "visit")

WINDOW: Final = 2000
"""The most branches that may be running, backing off or parked at once."""


def _items(run: Run, step: ForEach) -> list[Any]:
    if run.items is None:
        run.items = decode(run.state[step.items_key])
    return run.items or []


def _aggregate(run: Run, step: ForEach) -> bytes:
    items, outputs, errors = _items(run, step), run.data.raw(OUTPUTS), run.data.raw(ERRORS)

    def entry(key: str, label: bytes, value: bytes) -> bytes:
        return b'{"index":%d,"item":%b,"%b":%b}' % (int(key), encode_again(items[int(key)]), label, value)

    return join(
        {
            "mode": to_json(step.mode),
            "quorum": to_json(step.quorum and state.read_quorum(run, step.quorum)),
            "total": to_json(len(items)),
            "succeeded": to_json(len(outputs)),
            "failed": to_json(len(errors)),
            "winner": next((entry(key, b"output", value) for key, value in outputs.items()), b"null"),
            "results": join_list([entry(key, b"output", outputs[key]) for key in sorted(outputs, key=int)]),
            "failures": join_list([entry(key, b"error", errors[key]) for key in sorted(errors, key=int)]),
        }
    )


def _complete(tx: Tx, run: Run, step: ForEach, reduced: Encoded) -> None:
    reduced, jump = transitions.steer(run, reduced)
    output = {step.result_key or f"{step.name}_results": _aggregate(run, step)} | reduced
    transitions.complete(tx, run, transitions.check(tx, run, output), jump)


def _is_settled(run: Run, step: ForEach) -> bool:
    assert run.fan
    total, needed = run.fan.total, run.fan.needed
    succeeded = len(run.data.raw(OUTPUTS))
    return succeeded + len(run.data.raw(ERRORS)) == total if step.mode == "settled" else succeeded >= needed


def _settle(tx: Tx, run: Run, step: ForEach) -> None:
    """Cancel the other branches now; finish in a follow-up, so that the last branch is paid for first."""
    endings.halt(tx, run, "done")
    tx.then(_reduce, run, step, run.turn)


def _reduce(tx: Tx, run: Run, step: ForEach, turn: int) -> None:
    if run.turn != turn:
        return
    if step.reducer:
        tasks.start(tx, run, "reducer", step.reducer)
    else:
        _complete(tx, run, step, {})


class ForEachKind(Kind[ForEach], kind="for_each"):
    def begin(self, tx: Tx, run: Run, step: ForEach) -> None:
        items = run.items = state.read_items(tx, run, step.items_key)
        total = len(items)
        budgets.check_transition(run)
        budgets.check_items(run, total)
        quorum = state.read_quorum(run, step.quorum) if step.quorum else None
        needed = quorum or {"all": total, "first_success": 1, "settled": 0}[step.mode]
        if needed > total:
            message = (
                f"Mode {step.mode} needs a quorum of {needed}, out of reach with {total} items in {step.items_key!r}."
            )
            raise Failure(run, Cause.FOR_EACH_FAILED, message)
        run.fan = Fan(0, total, needed)
        run.fan_bytes = sum(map(len, run.data.raw(OUTPUTS).values()))
        tolerated = step.max_failures is None or len(run.data.raw(ERRORS)) <= step.max_failures
        if tolerated and _is_settled(run, step):
            _settle(tx, run, step)
            return
        run.data.drop(ERRORS)  # After `retry_workflow`, the branches that failed run again.
        certain = max(0, needed - len(run.data.raw(OUTPUTS)))
        budgets.check_cost(tx, run, certain * step.call.cost_units + (step.reducer.cost_units if step.reducer else 0))
        run.width = step.concurrency or 0
        tasks.offer(tx, run)

    def spawn(self, tx: Tx, run: Run, step: ForEach) -> Task | None:
        assert run.fan
        index = run.fan.next
        done = run.data.raw(OUTPUTS)
        while str(index) in done:
            index += 1
        if index >= run.fan.total or len(run.claimed) + shelf.count_idle(run) >= WINDOW:
            run.fan.next = index
            return None
        run.fan.next = index + 1
        return tasks.add(tx, run, "branch", index)

    def call(self, step: ForEach, task: Task) -> Call:
        return step.reducer if step.reducer and task.role == "reducer" else step.call

    def state(self, run: Run, task: Task) -> Mapping[str, bytes]:
        if task.role != "branch" or run.state_bytes < LARGE:
            return run.state
        if run.shared is None or run.shared != run.state:
            run.shared = SharedState(run.state)
        return run.shared

    def arguments(self, run: Run, step: ForEach, task: Task) -> tuple[bytes, ...]:
        if task.role == "reducer":
            return (_aggregate(run, step),)
        return encode_again(_items(run, step)[task.index]), b"%d" % task.index

    def result(self, tx: Tx, run: Run, step: ForEach, task: Task, output: Any) -> None:
        if task.role == "reducer":
            _complete(tx, run, step, output)
            return
        run.fan_bytes += len(output)
        state.check_size(tx, run, run.fan_bytes, "The branches' outputs")  # Now, before more of them fill the memory.
        run.data.put(OUTPUTS, str(task.index), output)
        if _is_settled(run, step):
            _settle(tx, run, step)

    def failure(self, tx: Tx, run: Run, step: ForEach, task: Task, failure: Failure) -> None:
        if task.role == "reducer":
            raise failure
        assert run.fan
        total, needed, kind, message = run.fan.total, run.fan.needed, type_name(failure.kind), failure.message
        run.data.put(ERRORS, str(task.index), RunError(kind, message, step.name).described())
        failed = len(run.data.raw(ERRORS))
        last = f"The last was item {task.index}: {kind}: {message}"
        if step.mode == "all":
            raise Failure(run, failure.kind, f"Item {task.index}: {message}")
        if step.max_failures is not None and failed > step.max_failures:
            raise Failure(
                run,
                Cause.FOR_EACH_FAILED,
                f"{failed} branches failed and max_failures is {step.max_failures}. {last}",
            )
        if total - failed < needed:
            raise Failure(
                run,
                Cause.FOR_EACH_FAILED,
                f"{failed} of {total} branches failed, so a quorum of {needed} is out of reach. {last}",
            )
        if _is_settled(run, step):
            _settle(tx, run, step)
