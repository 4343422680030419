"""Limits that runs share: concurrency groups, rate limits and cost budgets. Each is an account in a record.

A limit's use changes in the same commit as the claim that holds it, so it cannot leak. Tasks wait in a lane
of the limit's own, which workers pass over while the limit is closed; other work never queues behind them.
"""

from __future__ import annotations

import hashlib
import string
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

from queuety_async.core.model import hidden, lanes
from queuety_async.core.model.accounts import SharedAccount, Spend
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.records import CLOCK_SLACK, LIMIT, Record
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.definition.steps import Call
from queuety_async.values import decode

LimitRecord: TypeAlias = Record[SharedAccount]

WEBHOOK_HANDLER: Final = "queuety.webhook"
"""Its calls pass a budget that is used up, because they tell of it."""


class Limit(NamedTuple):
    name: str
    capacity: int
    weight: int
    period: float | None
    """Without one, the limit is on what runs at once."""


def record_name(kind: str, scope: str) -> str:
    if len(scope) > 80 or not scope.isprintable():
        scope = "#" + hashlib.sha256(scope.encode()).hexdigest()
    return f"{LIMIT.name}{kind}:{scope}"


def _group(run: Run, template: str, *, strict: bool) -> str:
    parts = []
    for literal, key, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if key is not None:
            if strict and key not in run.state:
                raise Failure(
                    run, Cause.INVALID_STATE, f"The state has no key {key!r} for concurrency group {template!r}."
                )
            parts.append(str(decode(run.state.get(key, b'""'))))
    return "".join(parts)


def scope_of(run: Run, call: Call, *, strict: bool = False) -> str:
    if call.concurrency_group:
        return f"group:{_group(run, call.concurrency_group, strict=strict)}"
    return f"handler:{call.handler}"


def _rate_name(scope: str, period: float) -> str:
    return record_name(f"rate{period:g}", scope)


def applying(tx: Tx, run: Run, task: Task, call: Call, queue: str) -> list[Limit] | None:
    """The shared limits on a task."""
    if not (call.concurrency_group or call.concurrency_limit or call.rate_limit or tx.policy.budgets):
        return None
    scope = scope_of(run, call, strict=not run.outcome)
    budgets = tx.policy.budgets
    found = []
    # A group with nothing else to limit it runs one at a time.
    if call.concurrency_limit or (call.concurrency_group and not call.rate_limit and scope not in budgets):
        found.append(Limit(record_name("running", scope), call.concurrency_limit or 1, 1, None))
    if call.rate_limit:
        count, period = call.rate_limit
        found.append(Limit(_rate_name(scope, period), count, 1, period))
    for budgeted in (f"queue:{queue}", scope) if budgets and not run.outcome else ():
        capacity, per, _ = budgets.get(budgeted, (None, None, False))
        if capacity and call.cost_units:
            if call.cost_units > capacity:
                message = f"The cost budget of {budgeted} is {capacity}, and one call costs {call.cost_units}."
                raise Failure(run, Cause.BUDGET_EXCEEDED, message)
            found.append(Limit(record_name("budget", budgeted), capacity, call.cost_units, per))
        if per and call.handler != WEBHOOK_HANDLER:
            found.append(Limit(record_name("gate", budgeted), 1, 0, per))  # See `periods`.
    return found


def record_of(tx: Tx, name: str) -> LimitRecord:
    return tx.record_named(name)


def is_forecast(record: LimitRecord) -> bool:
    return record.name.startswith(record_name("forecast", ""))


def view(record: LimitRecord, capacity: int | None = None) -> SharedAccount:
    """To look at: an account that nobody uses has no record. The capacity is the caller's to know."""
    account = record.value or SharedAccount()
    account.limit = capacity or account.limit
    return account


def opened(record: LimitRecord) -> SharedAccount:
    """To change."""
    record.value = view(record)
    return record.value


def set_window(record: LimitRecord, window: list[Spend], period: float | None) -> None:
    account = opened(record)
    account.window, account.period = window, period
    record.due = window[-1].counts_until + 1 if window else None


def charge(tx: Tx, record: LimitRecord, units: int, period: float) -> None:
    """Count the units for one period from now."""
    account = opened(record)
    account.period = period
    account.charge(units, tx.now)
    set_window(record, account.window, period)


def follow_clock(tx: Tx, record: LimitRecord, period: float | None) -> None:
    """What a clock that ran fast dated in the future was spent by now at the latest."""
    account = view(record)
    if period and account.window:
        account.period, latest = period, tx.now + period
        if account.window[-1].counts_until > latest + CLOCK_SLACK:
            set_window(record, [Spend(min(each.counts_until, latest), each.units) for each in account.window], period)
            reopen(tx, record)


def turns_away(tx: Tx, task: Task, record: LimitRecord, until: float | None) -> bool:
    """Move the task to the lane of a limit that has no room `until` then."""
    # Room that has just come free goes to the head of the lane in the next commit, not to whoever freed it.
    if not until and record.name not in tx.reopened:
        return False
    record.closed_until = until or record.closed_until
    if task.lane:
        queued_at = lanes.route(task.lane)
        task.lane = lanes.task_lane(lanes.LIMITED, record.name, queued_at.queue, queued_at.handler, queued_at.key)
    return True


def admit(tx: Tx, task: Task, shared: list[Limit]) -> bool:
    """Take the task's place in every limit, or move it to the lane of one that has no room."""
    names = hidden.need(tx, [limit.name for limit in shared])
    if tx.policy.encryption:
        shared = [limit._replace(name=name) for limit, name in zip(shared, names, strict=True)]
    for limit in shared:
        record = record_of(tx, limit.name)
        follow_clock(tx, record, limit.period)
        # Closed for one is closed for all, or a stream of light calls would starve a heavy one.
        if not (until := record.closed_until) or until <= tx.now:
            account = view(record, limit.capacity)
            until = account.time_to_shed(max(limit.weight, 1) - account.room(tx.now), tx.now)
        if turns_away(tx, task, record, until):
            return False
    task.limits = {limit.name: limit.weight for limit in shared if limit.period is None}
    for limit in shared:
        record = record_of(tx, limit.name)
        record.closed_until = None
        if limit.period is None:
            opened(record).reserve(limit.weight)
        elif limit.weight:
            charge(tx, record, limit.weight, limit.period)
    return True


def start_late(tx: Tx, run: Run, call: Call, admitted_at: float, started_at: float | None) -> float:
    """Count a call from when it `started_at` instead of its admission, or else return when it may start."""
    assert call.rate_limit
    count, period = call.rate_limit
    record = record_of(tx, *hidden.need(tx, [_rate_name(scope_of(run, call), period)]))
    if started_at is not None and started_at + period <= tx.now:
        return started_at
    account = record.value = view(record, count)
    if still_counted := tx.now < admitted_at + period:
        own = next((each for each in account.window if each.counts_until >= admitted_at + period and each.units), None)
        if own:
            own.units -= 1
    turn = tx.now if still_counted else account.time_to_shed(1 - account.room(tx.now), tx.now) or tx.now
    if started_at is None and turn > tx.now:
        until = max([turn + period, *(each.counts_until for each in account.window)])
        set_window(record, [*account.window, Spend(until, 1)], period)
    else:
        account.period = period
        account.charge(1, tx.now if started_at is None else started_at)
        set_window(record, account.window, period)
    return turn


def holder(run: Run, task: Task) -> str:
    return f"{run.id}:{task.id}"


def held(task: Task, record: LimitRecord) -> int:
    return (task.limits or {}).get(record.name, 0)


def need_held(tx: Tx, tasks: Sequence[Task]) -> None:
    """Ask for the limits that these hold."""
    hidden.need(tx, [name for task in tasks for name in task.limits or ()])
    for task in tasks if tx.policy.encryption else ():
        task.limits = task.limits and {hidden.name(tx.policy, name): units for name, units in task.limits.items()}


def held_by(tx: Tx, task: Task) -> list[LimitRecord]:
    """They must be loaded: see `attempts.find`."""
    return [record_of(tx, name) for name in task.limits or ()]


def hold(tx: Tx, run: Run, task: Task, record: LimitRecord, weight: int) -> None:
    """Change what a running task holds of a limit. It is no longer listed there once that is nothing."""
    account, before = opened(record), held(task, record)
    account.release(before)
    account.reserve(weight)
    task.limits = {name: each for name, each in {**(task.limits or {}), record.name: weight}.items() if each}
    if account.waiting.pop(holder(run, task), None) and weight:
        account.waiting[holder(run, task)] = weight
    if weight < before or not weight:
        reopen(tx, record)


def note_waiting(tx: Tx, run: Run, task: Task) -> None:
    """List the task, until it is released, among the holders that have waited."""
    for record in held_by(tx, task):
        waiting = view(record).waiting
        weighs = is_forecast(record) or record.name.startswith(record_name("budget", ""))
        if holder(run, task) not in waiting and weighs:
            reopen(tx, record)  # The heavy call that closed it may have been cancelled since.
        waiting[holder(run, task)] = held(task, record)


def waiting_holders(record: LimitRecord) -> list[int]:
    """The runs that hold some of a limit, if every holder is on that list."""
    account = view(record)
    everyone = sum(account.waiting.values()) == account.held
    return [int(key.partition(":")[0]) for key in account.waiting] if everyone else []


def release(tx: Tx, run: Run, task: Task) -> None:
    """What is still reserved may have been used, so it is spent."""
    for record in held_by(tx, task):
        account = view(record)
        if account.asking is not None:
            account.asking.pop(holder(run, task), None)
        elif account.period:
            charge(tx, record, held(task, record), account.period)
        hold(tx, run, task, record, 0)
    task.limits = None


def reopen(tx: Tx, record: LimitRecord) -> None:
    if record.closed_until:
        tx.reopened.add(record.name)
    record.closed_until = None
    if record.value and record.value.held <= 0 and not (record.value.window or record.value.usual):
        record.value = None


def change_period(record: LimitRecord, old: float | None, new: float | None) -> None:
    """Count what a window remembers for the new period instead of the old."""
    if record.value:
        kept = [Spend(each.counts_until - old + new, each.units) for each in record.value.window] if old and new else []
        set_window(record, kept, new)


def expire(tx: Tx, record: LimitRecord) -> None:
    """Forget a window that has run out, so that limits per tenant do not pile up."""
    set_window(record, [], view(record).period)
    reopen(tx, record)
