"""The live workers, and what they say about a run that is not moving."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import asdict

from queuety_async.client.model import Model
from queuety_async.core.model import lanes
from queuety_async.core.model.records import WORKER, Worker, lack_among
from queuety_async.core.model.run import Run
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


async def _live(engine: Engine) -> dict[str, Worker]:
    records = await engine.reader.records_under(WORKER)
    listed = {record.name.removeprefix(WORKER.name): record.value for record in records if record.value}
    listed.pop(engine.worker, None)
    dead = await engine.store.dead([*listed]) if listed else ()
    if engine.scheduler.active:
        listed[engine.worker] = engine.poller.details()
    return {worker_id: worker for worker_id, worker in listed.items() if worker_id not in dead}


async def workers(engine: Engine) -> list[WorkerInfo]:
    """The live workers on this database."""
    return [WorkerInfo(id=worker_id, **asdict(worker)) for worker_id, worker in (await _live(engine)).items()]


def _behind_thread(run: Run) -> bool:
    waiting = any(task.hung for task in run.revoked.values()) or any(task.behind for task in run.idle)
    return waiting and (bool(run.outcome) or not run.claimed)


def _reason(run: Run, live: dict[str, Worker], paused: Sequence[str]) -> str | None:
    if run.outcome and run.ready and (budget := run.ready[0].awaited_budget):
        return f"Its cleanup waits for the budget {budget!r}. Add to that, or it goes on in the next period."
    if not live:
        return "No live worker is running."
    if _behind_thread(run):
        return (
            "An attempt has timed out or was cancelled, but its thread is still running, or its handler is. "
            "What would overlap it waits until it returns."
        )
    if any(task.worker not in live for task in run.claimed.values()):
        return "Its worker has died; another is about to take over."
    for route in {lanes.route(task.lane) for task in run.ready}:
        if lack := lack_among(live.values(), route.queue, route.handler):
            return lack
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
    live = await _live(engine)
    policy = await engine.reader.policy()
    return {run.id: _reason(run, live, policy.paused) for run in due}
