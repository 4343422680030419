"""Limits that runs share: concurrency groups, rate limits and cost budgets. Each is one record.

A limit's use changes in the same commit as the claim that holds it, so it cannot leak. Tasks wait in a lane
of the limit's own, which workers pass over while the limit is closed; other work never queues behind them.

In a record, `used` is what running tasks hold, and `window` lists what was spent, with the time at which each
amount stops counting. `waiting` has the weights of the holders that have waited for something.
"""

from __future__ import annotations

import hashlib
import math
import string
from typing import Any, Final, NamedTuple

from queuety_async.core import lanes, webhooks
from queuety_async.core.records import CLOCK_SLACK, Record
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


def _group(run: Run, template: str, *, strict: bool) -> str:
    parts = []
    for literal, key, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if key is not None:
            if strict and key not in run.state:
                raise Failure(run, "InvalidState", f"The state has no key {key!r} for concurrency group {template!r}.")
            parts.append(str(decode(run.state.get(key, b'""'))))
    return "".join(parts)


def scope_of(run: Run, call: Call, *, strict: bool = False) -> str:
    if call.concurrency_group:
        return f"group:{_group(run, call.concurrency_group, strict=strict)}"
    return f"handler:{call.handler}"


def applying(tx: Tx, run: Run, task: Task, call: Call, queue: str) -> list[Limit] | None:
    """The shared limits on a task."""
    if not (call.concurrency_group or call.concurrency_limit or call.rate_limit or tx.policy):
        return None
    scope = scope_of(run, call, strict=not run.outcome)
    budgets = tx.policy.get("budgets", {})
    found = []
    # A group with nothing else to limit it runs one at a time.
    if call.concurrency_limit or (call.concurrency_group and not call.rate_limit and scope not in budgets):
        found.append(Limit(record_name("running", scope), call.concurrency_limit or 1, 1, None))
    if call.rate_limit:
        count, period = call.rate_limit
        found.append(Limit(record_name(f"rate{period:g}", scope), count, 1, period))
    for budgeted in (f"queue:{queue}", scope) if budgets and not run.outcome else ():
        capacity, period = budgets.get(budgeted, (None, None))
        if capacity and call.cost_units:
            if call.cost_units > capacity:
                message = f"The cost budget of {budgeted} is {capacity}, and one call costs {call.cost_units}."
                raise Failure(run, "BudgetExceeded", message)
            found.append(Limit(record_name("budget", budgeted), capacity, call.cost_units, period))
        if period and call.handler != webhooks.HANDLER:
            found.append(Limit(record_name("gate", budgeted), 1, 0, period))  # See `allowances`.
    return found


def contents(record: Record) -> Any:
    record.value = record.value or {"used": 0, "window": []}
    return record.value


def spent(tx: Tx, record: Record) -> int:
    return sum(weight for ends, weight in record.value["window"] if ends > tx.now) if record.value else 0


def time_to_shed(tx: Tx, record: Record, excess: int) -> float | None:
    """When this much will have left the window, or `None` if there is no excess."""
    if excess <= 0:
        return None
    for ends, weight in contents(record)["window"]:
        if ends > tx.now and (excess := excess - weight) <= 0:
            return float(ends)
    return NEVER


def no_room_until(tx: Tx, record: Record, limit: Limit) -> float | None:
    taken = record.value["used"] + spent(tx, record) if record.value else 0
    return time_to_shed(tx, record, taken + max(limit.weight, 1) - limit.capacity)


def spend(tx: Tx, record: Record, weight: int, period: float) -> None:
    """Count the weight for one period from now."""
    value = contents(record)
    ends, grain = tx.now + period, period / _BUCKETS
    window = [entry for entry in value["window"] if entry[0] > tx.now]
    if window and math.floor(window[-1][0] / grain) >= math.floor(ends / grain):
        window[-1] = [max(ends, window[-1][0]), window[-1][1] + weight]
    else:
        window.append([ends, weight])
    set_window(record, window, period)


def set_window(record: Record, window: list[Any], period: float | None) -> None:
    contents(record).update(window=window, period=period)
    record.due = window[-1][0] + 1 if window else None


def follow_clock(tx: Tx, record: Record, period: float | None) -> None:
    """What a clock that ran fast dated in the future was spent by now at the latest."""
    window = record.value["window"] if record.value else ()
    if not period or not window:
        return
    record.value["period"] = period
    if window[-1][0] > tx.now + period + CLOCK_SLACK:
        set_window(record, [[min(ends, tx.now + period), weight] for ends, weight in window], period)
        reopen(tx, record)


def admit(tx: Tx, run: Run, task: Task, shared: list[Limit]) -> bool:
    """Take the task's place in every limit, or move it to the lane of one that has no room."""
    tx.need_records(limit.name for limit in shared)
    queued_at = lanes.route(task.lane) if task.lane else None
    for limit in shared:
        record = tx.record(limit.name)
        follow_clock(tx, record, limit.period)
        # Closed for one is closed for all, or a stream of light calls would starve a heavy one.
        closed = record.closed_until and record.closed_until > tx.now
        until = record.closed_until if closed else no_room_until(tx, record, limit)
        # Room that has just come free goes to the head of the lane in the next commit, not to whoever freed it.
        if until or limit.name in tx.reopened:
            if until:
                record.closed_until = until
            if queued_at:
                task.lane = lanes.task_lane(lanes.LIMITED, limit.name, queued_at.queue, queued_at.handler)
            return False
    task.limits = [(limit.name, limit.weight) for limit in shared if limit.period is None]
    for limit in shared:
        record = tx.record(limit.name)
        record.closed_until = None
        if limit.period is None:
            contents(record)["used"] += limit.weight
        elif limit.weight:
            spend(tx, record, limit.weight, limit.period)
    return True


def holder(run: Run, task: Task) -> str:
    return f"{run.id}:{task.id}"


def held(task: Task, name: str) -> int:
    return next((weight for each, weight in task.limits or () if each == name), 0)


def hold(tx: Tx, run: Run, task: Task, record: Record, weight: int) -> None:
    """Change what a running task holds of a limit. It is no longer listed there once that is nothing."""
    change = weight - held(task, record.name)
    others = [(name, each) for name, each in task.limits or () if name != record.name]
    task.limits = [*others, (record.name, weight)] if weight else others
    value = contents(record)
    value["used"] += change
    if value.get("waiting", {}).pop(holder(run, task), None) and weight:
        value["waiting"][holder(run, task)] = weight
    if change < 0 or not weight:
        reopen(tx, record)


def note_waiting(tx: Tx, run: Run, task: Task) -> None:
    """List the task, until it is released, among the holders that have waited."""
    for name, weight in task.limits or ():
        record = tx.record(name)
        waiting = record.value.setdefault("waiting", {})
        if holder(run, task) not in waiting and name.startswith(record_name("budget", "")):
            reopen(tx, record)  # The heavy call that closed it may have been cancelled since.
        waiting[holder(run, task)] = weight


def waiting_holders(record: Record) -> list[int]:
    """The runs that hold some of a limit, if every holder is on that list."""
    waiting = record.value.get("waiting", {}) if record.value else {}
    everyone = waiting and sum(waiting.values()) == record.value["used"]
    return [int(key.partition(":")[0]) for key in waiting] if everyone else []


def release(tx: Tx, run: Run, task: Task) -> None:
    """The records must be loaded: see `attempts.find`. What is still reserved may have been used, so it is spent."""
    for name, weight in task.limits or ():
        record = tx.record(name)
        if "asking" in record.value:
            record.value["asking"].pop(holder(run, task), None)
        elif period := record.value.get("period"):
            spend(tx, record, weight, period)
        hold(tx, run, task, record, 0)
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
        set_window(record, kept, new)


def expire(tx: Tx, record: Record) -> None:
    """Forget a window that has run out, so that limits per tenant do not pile up."""
    record.value["window"] = []
    record.due = None
    reopen(tx, record)
