"""The live workers, and what they say about a run that is not moving."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from queuety_async.client.model import Model
from queuety_async.core import lanes
from queuety_async.core.records import WORKER
from queuety_async.core.run import Run
from queuety_async.runtime.engine import Engine


class WorkerInfo(Model):
    """A live runtime that runs handlers."""

    id: str
    host: str
    pid: int
    started_at: datetime
    concurrency: int
    queues: list[str] | None
    """`None` is every queue."""
    handlers: list[str]


async def workers(engine: Engine) -> list[WorkerInfo]:
    """The live workers on this database."""
    listed = {record.name.removeprefix(WORKER): record.value for record in await engine.reader.records_under(WORKER)}
    listed.pop(engine.worker, None)
    dead = await engine.store.dead([*listed]) if listed else ()
    if engine.scheduler.active:
        listed[engine.worker] = engine.lookout.details()
    return [WorkerInfo(id=worker, **details) for worker, details in listed.items() if worker not in dead]


def _behind_thread(run: Run) -> bool:
    return any(task.hung for task in run.revoked.values()) and (bool(run.outcome) or not run.claimed)


def _reason(run: Run, workers: Sequence[WorkerInfo], paused: Sequence[str]) -> str | None:
    if not workers:
        return "No live worker is running."
    if _behind_thread(run):
        return (
            "An attempt has timed out, but its thread is still running. What would overlap it waits until it returns."
        )
    live = {worker.id for worker in workers}
    if any(task.worker not in live for task in run.claimed.values()):
        return "Its worker has died; another is about to take over."
    for route in {lanes.route(task.lane) for task in run.ready}:
        able = [worker for worker in workers if route.handler in worker.handlers]
        if not able:
            return f"No live worker has the handler {route.handler!r}."
        if route.queue and not any(worker.queues is None or route.queue in worker.queues for worker in able):
            return f"No live worker that has the handler {route.handler!r} serves the queue {route.queue!r}."
        if route.queue in paused:
            return f"The queue {route.queue!r} is paused."
    return None


async def stalled_reasons(engine: Engine, runs: Sequence[Run]) -> dict[int, str | None]:
    now = engine.settings.clock()
    # A run that this process is working on needs no explanation.
    due = [
        run
        for run in runs
        if not run.paused
        and not engine.executor.is_running(run.id)
        and (
            run.ready
            or run.claimed
            or _behind_thread(run)
            or run.stored_lanes.get(lanes.TIMER, lanes.NO_RANK) < lanes.time_rank(now)
        )
    ]
    if not due:
        return {}
    live = await workers(engine)
    policy = await engine.reader.policy()
    return {run.id: _reason(run, live, policy.get("paused", ())) for run in due}
