"""Tasks: adding them, claiming them for the deciding process, and taking them back."""

from __future__ import annotations

from queuety_async.core.lifecycle import places, shelf
from queuety_async.core.model import hidden, lanes
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.events import Role
from queuety_async.core.model.functions import BodyState
from queuety_async.core.model.kinds import call_of, current, queue_of
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import ENDING
from queuety_async.core.model.tx import Failure, Missing, Tx
from queuety_async.core.spending import budgets, forecasts, funds, limits, named
from queuety_async.definition.handlers import REGISTRY, present_call, present_definition
from queuety_async.definition.steps import Call

_FUNDS_RECHECK = 0.1
_MOST_PARKED = 32
"""With this many of a function's calls at a named budget, the next waits unstarted, so that the header stays small."""


def add(tx: Tx, run: Run, role: Role, index: int = 0) -> Task:
    run.task_count += 1
    task = Task(run.task_count, role, run.step, run.visit, index)
    make_ready(tx, run, task)
    return task


def start(tx: Tx, run: Run, role: Role, call: Call, index: int = 0) -> None:
    """Add the one task that the current step needs, if it can be paid for."""
    if run.limits or run.origin.caps or run.origin.budgets:
        budgets.check_transition(run)
        budgets.check_cost(tx, run, call.cost_units)
    add(tx, run, role, index)
    offer(tx, run)


def make_ready(tx: Tx, run: Run, task: Task) -> None:
    """Put a task in line. It gets its lane in `offer`, unless it is claimed straight away."""
    task.due = None
    task.lane = task.worker = ""
    task.since = 0.0
    task.rank = places.rank(run, places.take(tx, run))
    task.behind = bool(run.revoked) and _would_overlap(run, task)
    (run.idle if task.behind else run.ready).append(task)


def _would_overlap(run: Run, task: Task) -> bool:
    """Whether an attempt that timed out or was cancelled is still doing this task's work."""
    place = (task.step, task.role, task.index)
    return any((other.step, other.role, other.index) == place for other in run.revoked.values())


def _line_up(tx: Tx, run: Run, task: Task, call: Call) -> None:
    """Choose the lane in which an unclaimed task waits."""
    queue = queue_of(run, call)
    shared = limits.applying(tx, run, task, call, queue)
    kind = lanes.LIMITED if shared else lanes.READY
    refused_by = run.body.refused_by if run.body and task.role == "turn" else ""
    limit = hidden.name(tx.policy, shared[0].name) if shared else refused_by
    task.lane = lanes.task_lane(kind, limit, queue, call.handler, run.origin.fairness_key)
    task.since = task.since or tx.now
    if shared:  # A limit may have one place, which a loop or a fan-out must not keep.
        task.rank = places.rank(run, task.since)


def offer(tx: Tx, run: Run, granted: int = 0, up_to: int = lanes.NO_RANK) -> None:
    """Claim what this process can of the run's tasks, and leave the rest to others.

    The first `granted` have had their turn in line. Any more must be next in it, and ranked no later than `up_to`.
    """
    if not run.held_back:
        run.wake_at = None
    if ending := ENDING.name in run.data.spaces:
        _set_aside_all_but_the_unsure(tx, run)
    waiting, run.ready = run.ready, []
    open_ = True
    try:
        while waiting or (run.fan and open_ and not (run.ready or ending) and _spawn(tx, run, waiting)):
            task = waiting[0]
            call = call_of(run, task)
            open_ = open_ and not run.paused and not 0 < run.width <= len(run.claimed)
            try:
                if open_ and (granted > 0 or task.rank <= up_to) and _claim(tx, run, task, call, granted > 0):
                    granted -= 1
                    del waiting[0]
                    if task.call and task.starts == 1 and current(run)[0].follower(tx, run, task):
                        waiting.append(run.ready.pop())
                    continue
            except Missing as missing:
                tx.deferred.append((missing, (offer, (run, granted, up_to))))
                open_ = False
            if not task.lane:
                _line_up(tx, run, task, call)
            run.ready.append(waiting.pop(0))
    except Failure as failure:
        if not waiting or waiting[0].role not in ("guard", "call"):
            raise
        kind, step = current(run)  # The machine refuses its event, or the body gets the error, and the run goes on.
        kind.failure(tx, run, step, waiting.pop(0), failure)
    finally:
        run.ready += waiting


def offer_soon(tx: Tx, run: Run) -> None:
    """More of its calls may report in this batch, and one offer after them all does for each."""
    if not run.claimed:
        tx.then(offer, run)
    elif run.id not in tx.offers_owed:
        tx.offers_owed.add(run.id)
        tx.deferred.append((Missing(), (_offer_owed, (run,))))


def _offer_owed(tx: Tx, run: Run) -> None:
    tx.offers_owed.discard(run.id)
    offer(tx, run)


def _set_aside_all_but_the_unsure(tx: Tx, run: Run) -> None:
    """The run is about to end. In a lane, they would stand in the way of other runs."""
    for task in [task for task in run.ready if not task.unsure]:
        budgets.release(tx, run, task, stopped=False)
        run.ready.remove(task)
        run.idle.append(task)


def _spawn(tx: Tx, run: Run, waiting: list[Task]) -> bool:
    # A fan-out keeps one unclaimed task, by which other processes find it, and makes the next when that is taken.
    kind, step = current(run)
    while not waiting and (task := kind.spawn(tx, run, step)):
        if not task.behind:
            waiting.append(run.ready.pop())
    return bool(waiting)


def _is_barred(tx: Tx, run: Run, body: BodyState, task: Task, call: Call) -> bool:
    """No code diverges twice, and no call begins that the body may no longer want."""
    if task.role == "turn":
        return bool(body.refused_by) and lanes.mark(tx.slots.worker, call.handler) in body.refused_by
    return task.role == "call" and run.holds_calls()


def _claim(tx: Tx, run: Run, task: Task, call: Call, granted: bool) -> bool:
    slots = tx.slots
    if slots.free <= 0 or (run.body and _is_barred(tx, run, run.body, task, call)):
        return False
    if slots.backlog != lanes.NO_RANK and not places.is_next(slots, run, task, granted):
        return False
    # Whoever dispatched the run by name, or retried it, may not have had the handler.
    by_name = run.definition.form == "named_job" and call.handler in REGISTRY
    if by_name or (run.retried and present_call(call) != call):
        run.definition = REGISTRY[call.handler].job if by_name else present_definition(run.definition)
        call = call_of(run, task)
        task.lane = ""
        if run.definition.form == "function" and by_name:
            budgets.set_limits(run, run.definition.limits.given | run.limits)
    queue = queue_of(run, call)
    if not slots.serves(queue, call.handler) or queue in tx.policy.paused:
        return False
    free = run.outcome or task.free
    cost = 0 if free else call.cost_units
    if run.origin.budgets and (task.needs or not free) and task.role != "turn":
        if task.call and not task.starts and len(run.ready) >= _MOST_PARKED:
            task.needs = run.ready[-1].needs
        if empty := budgets.waits_at(tx, run, task, cost + task.needs):
            named.line_up(tx, run, task, empty, cost + task.needs, queue, call.handler)
            return False
        if task.awaited_budget:
            task.lane = ""
    if (run.limits or run.origin.caps or run.origin.budgets) and not free and task.role != "turn":
        if task.role == "call":
            budgets.check_transition(run, sum(other.role == "call" for other in run.claimed.values()))
        if not (verdict := budgets.fits(tx, run, task, cost)):
            if owner := budgets.full_cap(tx, run, cost):
                funds.line_up(tx, run, task, owner, queue, call.handler)
            else:
                run.wake_at = tx.now + _FUNDS_RECHECK
            return False
        funds.leave(task)
        if task.pinning:
            budgets.stop_waiting(tx, run, task)
        if verdict is not True:
            raise Failure(run, Cause.BUDGET_EXCEEDED, verdict)
    if shared := limits.applying(tx, run, task, call, queue):
        forecast = forecasts.over(tx, run, call)
        if not (forecasts.allow(tx, task, call, forecast) and limits.admit(tx, task, shared)):
            return False
        forecasts.hold(tx, run, task, call, forecast)
    budgets.hold_declared(tx, run, task, cost)
    task.worker = slots.worker
    task.starts += 1
    known = REGISTRY.get(call.handler)
    task.unsure = task.unsure + 1 if known and known.transaction else 0
    if task.call:
        task.queue = queue
    task.lane = ""
    run.claimed[task.id] = task
    slots.free -= 1
    tx.claims.append((run, task))
    return True


def revoke_all(tx: Tx, run: Run) -> None:
    """Drop the run's tasks. Running ones stay on record, with their reservations, until their workers let go."""
    for task in (*run.claimed.values(), *run.ready):
        budgets.release(tx, run, task, stopped=False)
    run.revoked.update(run.claimed)
    for held in (run.claimed, run.ready, run.idle):
        held.clear()
    run.data.drop(shelf.SHELF)


def has_begun(run: Run) -> bool:
    """Whether the current step may have had an effect."""
    return bool(run.claimed or run.nested or any(task.starts for task in (*run.ready, *run.idle)))
