"""Limits that runs share: concurrency groups, rate limits and cost budgets. Each is one record.

A limit's use changes in the same commit as the claim that holds it, so it cannot leak. Tasks wait in a lane
of the limit's own, which workers pass over while the limit is closed; other work never queues behind them.
"""

from __future__ import annotations

import hashlib
import math
import string
from typing import Final, NamedTuple

from queuety_async.core import lanes
from queuety_async.core.records import Record
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.steps import Call
from queuety_async.values import decode

PREFIX: Final = "limit:"
NEVER: Final = 1e18

_BUCKETS = 100
"""A window remembers starts in at most this many groups, each dated by its latest."""


class Limit(NamedTuple):
    name: str
    capacity: int
    weight: int
    period: float | None
    """Without one, the limit is on what runs at once."""


def record_name(kind: str, scope: str) -> str:
    if len(scope) > 80 or not scope.isprintable():
        scope = "#" + hashlib.sha256(scope.encode()).hexdigest()
    return f"{PREFIX}{kind}:{scope}"


def _group(run: Run, template: str) -> str:
    parts = []
    for literal, key, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if key is not None:
            if key not in run.state and not run.outcome:
                raise Failure(run, "InvalidState", f"The state has no key {key!r} for concurrency group {template!r}.")
            parts.append(str(decode(run.state.get(key, b'""'))))
    return "".join(parts)


def applying(tx: Tx, run: Run, task: Task, call: Call, queue: str) -> list[Limit] | None:
    """The shared limits on a task."""
    if not (call.concurrency_group or call.concurrency_limit or call.rate_limit or tx.policy):
        return None
    group = call.concurrency_group and _group(run, call.concurrency_group)
    scope = f"group:{group}" if call.concurrency_group else f"handler:{call.handler}"
    budgets = tx.policy.get("budgets", {})
    found = []
    # A group with nothing else to limit it runs one at a time.
    if call.concurrency_limit or (call.concurrency_group and not call.rate_limit and scope not in budgets):
        found.append(Limit(record_name("running", scope), call.concurrency_limit or 1, 1, None))
    if call.rate_limit:
        count, period = call.rate_limit
        found.append(Limit(record_name(f"rate{period:g}", scope), count, 1, period))
    for budgeted in (f"queue:{queue}", scope) if call.cost_units and not run.outcome else ():
        if budget := budgets.get(budgeted):
            if call.cost_units > budget[0]:
                message = f"The cost budget of {budgeted} is {budget[0]}, and one call costs {call.cost_units}."
                raise Failure(run, "BudgetExceeded", message)
            found.append(Limit(record_name("budget", budgeted), budget[0], call.cost_units, budget[1]))
    return found


def _closed_until(tx: Tx, record: Record, limit: Limit) -> float | None:
    value = record.value or {"used": 0, "window": []}
    if limit.period is None:
        return NEVER if value["used"] + limit.weight > limit.capacity else None
    excess = sum(weight for ends, weight in value["window"] if ends > tx.now) + limit.weight - limit.capacity
    for ends, weight in value["window"]:
        if excess > 0 and ends > tx.now and (excess := excess - weight) <= 0:
            return float(ends)
    return None


def admit(tx: Tx, run: Run, task: Task, shared: list[Limit]) -> bool:
    """Take the task's place in every limit, or move it to the lane of one that has no room."""
    tx.need_records(limit.name for limit in shared)
    queued_at = lanes.route(task.lane) if task.lane else None
    for limit in shared:
        record = tx.record(limit.name)
        # Closed for one is closed for all, or a stream of light calls would starve a heavy one.
        closed = record.closed_until and record.closed_until > tx.now
        until = record.closed_until if closed else _closed_until(tx, record, limit)
        # Room that has just come free goes to the head of the lane in the next commit, not to whoever freed it.
        if until or limit.name in tx.reopened:
            if until:
                record.closed_until = until
            if queued_at:
                kind = lanes.SOLO if queued_at.kind == lanes.SOLO else lanes.LIMITED
                task.lane = lanes.task_lane(kind, limit.name, queued_at.queue, queued_at.handler)
            return False
    task.limits = [(limit.name, limit.weight) for limit in shared if limit.period is None]
    for limit in shared:
        record = tx.record(limit.name)
        value = record.value = record.value or {"used": 0, "window": []}
        record.closed_until = None
        if limit.period is None:
            value["used"] += limit.weight
            continue
        ends, grain = tx.now + limit.period, limit.period / _BUCKETS
        window = value["window"] = [entry for entry in value["window"] if entry[0] > tx.now]
        if window and math.floor(window[-1][0] / grain) >= math.floor(ends / grain):
            window[-1] = [max(ends, window[-1][0]), window[-1][1] + limit.weight]
        else:
            window.append([ends, limit.weight])
        record.due = window[-1][0] + 1
    return True


def note_waiting(tx: Tx, run: Run, task: Task) -> None:
    """List the task, until it is released, among the holders that have waited for other runs."""
    for name, _ in task.limits or ():
        tx.record(name).value.setdefault("waiting", {})[f"{run.id}:{task.id}"] = run.id


def waiting_holders(record: Record) -> list[int]:
    """The runs that hold a limit's places, if it is full and every holder is on that list."""
    waiting = record.value.get("waiting", {}) if record.closed_until == NEVER else {}
    return [*waiting.values()] if waiting and len(waiting) == record.value["used"] else []


def release(tx: Tx, run: Run, task: Task) -> None:
    """The records must be loaded: see `attempts.find`."""
    for name, weight in task.limits or ():
        record = tx.record(name)
        record.value["used"] -= weight
        if "waiting" in record.value:
            record.value["waiting"].pop(f"{run.id}:{task.id}", None)
        reopen(tx, record)
    task.limits = None


def reopen(tx: Tx, record: Record) -> None:
    if record.closed_until:
        tx.reopened.add(record.name)
    record.closed_until = None
    if record.value and not record.value["used"] and not record.value["window"]:
        record.value = None


def change_period(record: Record, old: float | None, new: float | None) -> None:
    """Count the starts that a window remembers for the new period instead of the old."""
    if record.value:
        kept = [[ends - old + new, weight] for ends, weight in record.value["window"]] if old and new else []
        record.value["window"] = kept
        record.due = kept[-1][0] + 1 if kept else None


def expire(tx: Tx, record: Record) -> None:
    """Forget a window that has run out, so that limits per tenant do not pile up."""
    record.value["window"] = []
    record.due = None
    reopen(tx, record)
