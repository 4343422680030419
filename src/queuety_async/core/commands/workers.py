"""Commands by which workers take up tasks, report on them, and say what they can run."""

from __future__ import annotations

from queuety_async.core.damage import DamagedRun
from queuety_async.core.lifecycle import attempts, tasks
from queuety_async.core.lifecycle.attempts import Claim, Report
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.records import ROSTER, WORKER, Worker
from queuety_async.core.model.tx import Tx
from queuety_async.core.spending import limits
from queuety_async.errors import DamagedData


def claim(tx: Tx, run_id: int, granted: int, up_to: int = 0) -> bool:
    """Take a run's tasks whose turn has come, as in `tasks.offer`. Returns whether there was a slot left for it."""
    had_slot = tx.slots.free > 0
    if had_slot and (run := tx.find(run_id)) and run.ready:
        run.streak = tx.now
        tasks.offer(tx, run, granted, up_to)
    return had_slot


def put_on_trial(tx: Tx, claim: Claim, on_trial: bool) -> None:
    """A suspect's handler is about to begin, or has come through its trial."""
    _, task = attempts.require(tx, claim)
    task.tried, task.on_trial = True, on_trial
    task.blames *= on_trial


def start_late(tx: Tx, claim: Claim, admitted_at: float, started_at: float | None) -> float:
    """A handler with a rate limit has started, or is about to, some time after its claim."""
    run, task = attempts.require(tx, claim)
    return limits.start_late(tx, run, call_of(run, task), admitted_at, started_at)


def report(tx: Tx, claim: Claim, result: Report, frees_slot: bool = True) -> None:
    """An attempt of this process has ended."""
    result.accepted = False  # It may have been, by a decision that was not committed.
    found = attempts.find(tx, claim)
    if not found and isinstance(run := tx.find(claim.run), DamagedRun) and not run.outcome:
        raise DamagedData(run.reason)  # The claim may stand again once the run is restored.
    result.run_is_gone = not found and tx.find(claim.run) is None
    tx.slots.free += frees_slot
    if found:
        attempts.settle(tx, *found, result)


def recover(tx: Tx, run_id: int, worker: str) -> None:
    """Take back what a dead worker held in this run."""
    if run := tx.find(run_id):
        held = [task for task in (*run.claimed.values(), *run.revoked.values()) if task.worker == worker]
        limits.need_held(tx, held)
        for task in held:
            tx.then(report, Claim(run_id, task.id, task.starts), Report("crashed"), False)


def live(tx: Tx) -> dict[str, Worker]:
    ids = tx.record(ROSTER).value or ()
    tx.need_records(WORKER.name + each for each in ids)
    return {each: worker for each in ids if (worker := tx.record(WORKER, each).value)}


def announce(tx: Tx, worker_id: str, worker: Worker) -> None:
    record, others = tx.record(WORKER, worker_id), live(tx)
    record.value = worker
    tx.record(ROSTER).value = sorted({worker_id, *others})


def retire(tx: Tx, worker_id: str) -> None:
    tx.record(WORKER, worker_id).value = None
