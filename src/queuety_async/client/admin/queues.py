"""`q.queues`: pausing queues, their cost budgets, and how much work they hold."""

from __future__ import annotations

from collections import Counter

from pydantic import Field

from queuety_async.client.binding import Area, in_any_handler
from queuety_async.client.model import Model
from queuety_async.client.runs.workers import workers
from queuety_async.core.commands import queues
from queuety_async.core.model import lanes
from queuety_async.core.model.kinds import call_of, queue_of
from queuety_async.definition.arguments import COUNT, NAME, PERIOD, Duration, check
from queuety_async.definition.money import Money
from queuety_async.store.queries import lanes as queries


class CostBudget(Model):
    """At most `cost_units` running at once, or with `per`, declared and charged in any `per` seconds."""

    cost_units: int
    per: float | None


class QueueStats(Model):
    """The work in one queue, over all processes."""

    name: str
    paused: bool = False
    ready: int = 0
    """Calls that wait for a slot, a shared limit or the end of a pause. A fan-out counts as one."""
    running: int = 0
    """Calls that a live worker holds. Those of a dead one are `ready`."""
    waiting: int = 0
    """Runs that are delayed, backing off, paused, or waiting for a signal or other runs."""
    failed: int = 0
    """Failed runs that are still stored, each under the queue of the call that failed it."""
    budget: CostBudget | None = None
    capped: list[str] = Field(default_factory=list)
    """The counts that may be higher than they say, because `cap` was reached."""


class Queues(Area):
    """Each change is on disk on return and binds every process from then on. A queue needs no declaring."""

    @in_any_handler
    async def pause(self, name: str) -> None:
        """Start no more handlers from this queue. Running ones finish, and dispatches are still accepted."""
        await self._engine.writer.call(None, queues.set_paused, check(NAME, name, "queue"), True)

    @in_any_handler
    async def resume(self, name: str) -> None:
        """Let a paused queue go on."""
        await self._engine.writer.call(None, queues.set_paused, check(NAME, name, "queue"), False)

    @in_any_handler
    async def set_budget(self, name: str, cost_units: int | None, per: Duration | None = None) -> None:
        """Bound the declared cost that runs at once from a queue, or with `per`, all cost in any such period.

        With `per`, charges count too, and a reservation waits until it fits. `None` lifts the budget. A call
        that alone costs more than the budget fails its run. What was spent before the budget was set does not count.
        """
        await self._set_budget("queue:" + check(NAME, name, "queue"), cost_units, per)

    @in_any_handler
    async def set_group_budget(self, name: str, cost_units: int | None, per: Duration | None = None) -> None:
        """Like `set_budget`, for one concurrency group, named with its template filled in: `"tenant:acme"`."""
        await self._set_budget("group:" + check(NAME, name, "group"), cost_units, per)

    async def _set_budget(self, scope: str, cost_units: int | None, per: Duration | None) -> None:
        units = None if cost_units is None else check(COUNT, cost_units, "cost_units")
        period = None if per is None else check(PERIOD, per, "per")
        await self._engine.writer.call(None, queues.set_budget, scope, units, period, isinstance(cost_units, Money))

    @in_any_handler
    async def stats(self, name: str | None = None, *, cap: int | None = None) -> list[QueueStats]:
        """The queue of this name, or by name every queue that has work, failures, a pause or a budget.

        `cap` bounds the work: only so many runs of each status, and ready calls of each handler, are counted.
        """
        reader = self._engine.reader
        most = 2**63 - 1 if cap is None else check(COUNT, cap, "cap")
        found = {} if name is None else {check(NAME, name, "queue"): QueueStats(name=name)}

        def of(queue: str) -> QueueStats:
            queue = queue or "default"  # A job dispatched by name learns its queue from the worker that finds it.
            return found.get(queue) or found.setdefault(queue, QueueStats(name=queue))

        for lane, count in await queries.ready_by_lane(reader.fetch, most):
            stats = of(lanes.route(lane).queue)
            stats.ready += count
            if count == most:
                stats.capped = ["ready"]
        counted = Counter(running=await queries.count_running(reader.fetch, most))
        for status, queue, count in await queries.stopped(reader.fetch, most):
            counted[status] += count
            if status == "failed":
                of(queue).failed += count
            else:
                of(queue).waiting += count
        if counted["running"] < most:
            for queue, count in await queries.backing_off(reader.fetch):
                of(queue).waiting += count
        claimed = await reader.runs(await reader.claimed(), {}, data=False)
        live = {worker.id for worker in await workers(self._engine)} if claimed else set()
        for run in filter(None, claimed.values()):
            for task in run.claimed.values():
                stats = of(task.queue or queue_of(run, call_of(run, task)))
                stats.running += task.worker in live
                stats.ready += task.worker not in live
        policy = await reader.policy()
        for queue in policy.paused:
            of(queue).paused = True
        for scope, (cost_units, per, _) in policy.budgets.items():
            if scope.startswith("queue:"):
                of(scope.removeprefix("queue:")).budget = CostBudget(cost_units=cost_units, per=per)
        capped = {"failed" if status == "failed" else "waiting" for status, count in counted.items() if count == most}
        for stats in found.values():
            stats.capped += sorted(capped)
        return [stats for queue, stats in sorted(found.items()) if name in (None, queue)]
