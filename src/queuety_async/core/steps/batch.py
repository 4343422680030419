"""The step that waits for the jobs of a batch. Its callbacks are the steps after it, and the run's hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from pydantic_core import from_json, to_json

from queuety_async.core import cleanup, control, dependencies, flow, state
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Tx
from queuety_async.definition.steps import Batch
from queuety_async.values import Encoded, split

JOBS: Final = "jobs"
"""The name of the step, and of the started group that lists the jobs."""
_TALLY: Final = "tally"
"""The counts once the wait is over. They go into the state too, but there a callback could overwrite them."""


def _job_ids(run: Run) -> list[int]:
    ids: list[int] = from_json(run.data.get(dependencies.GROUPS, JOBS) or b"[]")
    return ids


def _heard(run: Run) -> dict[int, str | None]:
    return {job: how for job, (_, how) in dependencies.outcomes(run).items()}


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
    ids, final = _job_ids(run), run.data.get(_TALLY, "")
    counts: dict[str, Any] = from_json(final) if final else _count(_heard(run))
    return {"batch_id": run.id, "total": len(ids), "job_ids": ids} | counts


def _close_tally(run: Run, outcomes: Mapping[int, str | None]) -> Encoded:
    run.data.put(_TALLY, "", to_json(_count(outcomes)))
    return split(progress(run))


def _call_off(tx: Tx, run: Run) -> None:
    if not run.outcome:
        return
    outcomes = _heard(run)
    remaining = [job for job in _job_ids(run) if job not in outcomes]
    tx.need(remaining)
    for job_id in remaining:
        control.cancel_quietly(tx, job_id, False, False)
        outcomes[job_id] = job.outcome if (job := tx.find(job_id)) else "unknown"
    state.apply(run, state.weigh(tx, run, _close_tally(run, outcomes)))


def _spare_hooks(tx: Tx, run: Run) -> None:
    """A callback has failed. `catch` is about jobs, and `finally_` is not run again for its own failure."""
    names = [step.name for step in run.definition.steps if step.name in ("catch", "finally_")]
    for index, name in enumerate(names):
        if name in ("catch", run.definition.step_name(run.step)):
            run.data.pop(cleanup.HOOKS, str(index))


class BatchKind(Kind[Batch], kind="batch"):
    def begin(self, tx: Tx, run: Run, step: Batch) -> None:
        ids = _job_ids(run)
        tx.need(ids)
        run.data.drop(_TALLY)
        for job_id in ids:
            if (job := tx.find(job_id)) and job.parent == run.id:
                control.take_up_again(tx, job, even_cancelled=True)
        dependencies.watch(tx, run, ids, "settled" if step.allow_failures else "all")

    def poke(self, tx: Tx, run: Run, step: Batch, wait: Wait) -> None:
        satisfied = dependencies.verdict(wait)
        if satisfied:
            merge = flow.weigh(tx, run, _close_tally(run, _heard(run)))
            flow.complete(tx, run, merge, step.on_failures if wait.failed else None)
        elif satisfied is not None:
            raise dependencies.failure(tx, run, wait)

    def abandon(self, tx: Tx, run: Run) -> None:
        tx.then(_spare_hooks if run.step else _call_off, run)
