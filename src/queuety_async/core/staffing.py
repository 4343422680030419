"""Whether the live workers can run a definition, judged by the records in which they say what they have."""

from __future__ import annotations

from typing import Any

from queuety_async.core import lanes, tasks
from queuety_async.core.records import ROSTER, Record
from queuety_async.core.run import Run
from queuety_async.core.tx import Tx
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Call


def _workers(tx: Tx) -> list[Record]:
    names = tx.record(ROSTER).value or ()
    tx.need_records(names)
    return [record for record in map(tx.record, names) if record.value]


def announce(tx: Tx, name: str, details: dict[str, Any]) -> None:
    """Command: store a worker's record, and put it on the roster."""
    record, workers = tx.record(name), _workers(tx)
    record.value = details
    tx.record(ROSTER).value = sorted({name, *(worker.name for worker in workers)})


def _serves(worker: Record, queue: str, handler: str) -> bool:
    queues = worker.value["queues"]
    return handler in worker.value["handlers"] and (queues is None or queue in (*queues, lanes.ANY_QUEUE))


def lack(tx: Tx, run: Run) -> str | None:
    """What the run could stall for."""
    parts = [*run.definition.parts]
    # The workflows that it starts have queues of their own.
    nests = any(isinstance(part, Definition) for part in parts[1:])
    for call in (part for part in parts if isinstance(part, Call)):
        queue = lanes.ANY_QUEUE if nests else tasks.queue_of(run, call)
        if tx.slots.serves(queue, call.handler):
            continue
        workers = _workers(tx)
        if not any(_serves(worker, lanes.ANY_QUEUE, call.handler) for worker in workers):
            return f"No live worker has the handler {call.handler!r}. Start one that does, or remove the schedule."
        if not any(_serves(worker, queue, call.handler) for worker in workers):
            return f"No live worker that has the handler {call.handler!r} serves the queue {queue!r}."
    return None
