"""The step that waits for the jobs of a batch. Its callbacks are the steps after it, and the run's hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from queuety_async.core.lifecycle import endings, retries, transitions
from queuety_async.core.model import state
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import GROUPS, HOOKS, declare
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import RunsWait
from queuety_async.core.waiting import dependencies
from queuety_async.definition.enums import WaitMode
from queuety_async.definition.steps import Batch
from queuety_async.values import Encoded, split

JOBS: Final = "jobs"
"""The name of the step, and of the started group that lists the jobs."""
_COUNTS: Final = declare("tally", dict[str, int | list[int]], "run")
"""The counts once the wait is over. They go into the state too, but there a callback could overwrite them."""


def _job_ids(run: Run) -> list[int]:
    return run.data.get(GROUPS, JOBS) or []


def _heard(run: Run) -> dict[int, str | None]:
    return {job: ending.how for job, ending in dependencies.outcomes(run).items()}


def _count(outcomes: Mapping[int, str | None]) -> dict[str, Any]:
    failed = sorted(job for job, how in outcomes.items() if how in ("failed", "unknown"))
    endings = [*outcomes.values()]
    return {
        "completed": endings.count("completed"),
        "failed": len(failed),
        "cancelled": endings.count("cancelled"),
        "failed_job_ids": failed,
    }


def progress(run: Run) -> dict[str, Any]:
    """The batch's jobs and how they have ended."""
    ids = _job_ids(run)
    counts = run.data.get(_COUNTS) or _count(_heard(run))
    return {"batch_id": run.id, "total": len(ids), "job_ids": ids} | counts


def _close_counts(run: Run, outcomes: Mapping[int, str | None]) -> Encoded:
    run.data.put(_COUNTS, "", _count(outcomes))
    return split(progress(run))


def _call_off(tx: Tx, run: Run) -> None:
    if not run.outcome:
        return
    outcomes = _heard(run)
    remaining = [job for job in _job_ids(run) if job not in outcomes]
    tx.need(remaining)
    for job_id in remaining:
        endings.cancel(tx, job_id, False, False)
        outcomes[job_id] = job.outcome if (job := tx.find(job_id)) else "unknown"
    state.apply(run, state.check(tx, run, _close_counts(run, outcomes)))


def _spare_hooks(tx: Tx, run: Run) -> None:
    """A callback has failed. `catch` is about jobs, and `finally_` is not run again for its own failure."""
    names = [step.name for step in run.definition.steps if step.name in ("catch", "finally_")]
    for index, name in enumerate(names):
        if name in ("catch", run.definition.step_name(run.step)):
            run.data.pop(HOOKS, str(index))


class BatchKind(Kind[Batch, RunsWait], kind="batch"):
    def begin(self, tx: Tx, run: Run, step: Batch) -> None:
        ids = _job_ids(run)
        tx.need(ids)
        run.data.drop(_COUNTS)
        for job_id in ids:
            if (job := tx.find(job_id)) and job.parent == run.id:
                retries.take_up_again(tx, job, even_cancelled=True)
        dependencies.watch(tx, run, ids, WaitMode.SETTLED if step.allow_failures else WaitMode.ALL)

    def poke(self, tx: Tx, run: Run, step: Batch, wait: RunsWait) -> None:
        satisfied = dependencies.verdict(wait)
        if satisfied:
            merge = transitions.check(tx, run, _close_counts(run, _heard(run)))
            transitions.complete(tx, run, merge, step.on_failures if wait.failed else None)
        elif satisfied is not None:
            raise dependencies.failure(tx, run, wait)

    def abandon(self, tx: Tx, run: Run) -> None:
        tx.then(_spare_hooks if run.step else _call_off, run)
