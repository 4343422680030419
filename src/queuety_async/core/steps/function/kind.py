"""The step that is the body of a workflow function. Its tasks are made as the body goes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from queuety_async.core.lifecycle import endings, starts, tasks
from queuety_async.core.model.errors import Cause, type_name
from queuety_async.core.model.events import Stepped
from queuety_async.core.model.functions import (
    CANCELLED,
    FAULT,
    FIRST_TAGS,
    HIDDEN,
    INPUTS,
    OPERATIONS,
    PUBLISHED,
    BodyState,
    Fault,
    Raised,
    unwrap,
)
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import Wait
from queuety_async.core.steps.function import calls, resuming, turns
from queuety_async.core.waiting import inbox, waits
from queuety_async.definition.steps import Call, FunctionBody


class FunctionKind(Kind[FunctionBody], kind="function"):
    def begin(self, tx: Tx, run: Run, step: FunctionBody) -> None:
        if run.body and run.data.has(INPUTS) and run.body.seen:
            resuming.resume(tx, run, run.body)
            return
        by_name = run.body.by_name if run.body else run.task_count > 0
        run.body = BodyState(epoch=run.body.epoch + 1 if run.body else 0, by_name=by_name)
        arguments = {key: value for key, value in run.state.items() if key not in run.data.raw(PUBLISHED)}
        first = run.data.get(INPUTS, "0") or turns.start_input(tx, {**arguments, **run.data.raw(HIDDEN)})
        run.data.drop(INPUTS)
        run.data.put(INPUTS, "0", first)
        if run.origin.tags or run.added_tags:
            run.data.put(FIRST_TAGS, "", run.tags)
        for arrival, name, data in inbox.everything(run) if run.unconsumed_signals else ():
            turns.tell(tx, run, "signal", int(arrival), data, name)
        tx.then(turns.advance, run)

    def call(self, step: FunctionBody, task: Task) -> Call:
        return step.call

    def state(self, run: Run, task: Task) -> Mapping[str, bytes]:
        operation = run.data.get(OPERATIONS, str(task.index)) if task.role == "call" else None
        return {name: unwrap(value) for name, value in operation.arguments.items()} if operation else {}

    def result(self, tx: Tx, run: Run, step: FunctionBody, task: Task, output: Any) -> None:
        if task.role == "call":
            run.transitions += 1
            tx.log(run, Stepped, 0, run.visit, run.transitions, 0)
            turns.tell(tx, run, "result", task.index, output)
        elif run.body:
            tx.then(turns.woken, run)
        else:  # It was dispatched by name, so its first task was made before it was known to be a function.
            starts.proceed(tx, run)

    def failure(self, tx: Tx, run: Run, step: FunctionBody, task: Task, failure: Failure) -> None:
        if task.role == "call":
            if not task.starts:
                calls.follower(tx, run, task)
            cause = failure.kind if isinstance(failure.kind, Cause) else None
            turns.tell_error(
                tx, run, task.index, Raised(type_name(failure.kind), failure.message, failure.exception, cause)
            )
            tx.then(tasks.offer, run)
        elif failure.kind is Cause.REPLAY_DIVERGED:
            turns.stall(tx, run, failure.message)
        else:
            endings.stop_body(tx, run)
            raise failure

    def follower(self, tx: Tx, run: Run, task: Task) -> Task | None:
        return calls.follower(tx, run, task) if run.data.has(calls.NEXT) else None

    def stopped(self, tx: Tx, run: Run, task: Task) -> None:
        if task.visit == run.visit and str(task.index) in run.data.raw(CANCELLED):
            turns.tell(tx, run, "stopped", task.index)

    def heard(self, tx: Tx, run: Run, target: Run) -> None:
        turns.hear(tx, run, target)

    def expire(self, tx: Tx, run: Run, step: FunctionBody, wait: Wait) -> None:
        waits.close(tx, run, wait, "done")
        turns.tell(tx, run, "tick")

    def abandon(self, tx: Tx, run: Run) -> None:
        if not run.outcome:  # It is being rewound.
            endings.stop_body(tx, run)
        elif (body := run.body) and not (body.over or body.cancelled):
            body.cancelled = True
            run.data.put(FAULT, "", Fault(len(run.data.raw(INPUTS))))
            turns.tell(tx, run, "cancel")
