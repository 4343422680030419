"""Waits on other runs. A waiter is listed in each run it awaits, and both sides change in one commit,
so an ending cannot slip past a waiter that is just registering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from pydantic_core import from_json, to_json

from queuety_async.core import cleanup, control, cycles, flow, waits
from queuety_async.core.data import SCRATCH, STATE, Data
from queuety_async.core.kinds import KINDS
from queuety_async.core.run import Run, Wait
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.steps import WaitForRuns

WATCHERS: Final = "watchers"
"""The token of each waiter's wait, by the waiter's id."""
GROUPS: Final = "groups"
"""The ids in each started group."""
COPIED: Final = "copied"
"""Present in a fork or a replay. The runs older than it belong to the original, so it never cancels them."""
TARGETS: Final = SCRATCH + "targets"
CALLED_OFF: Final = SCRATCH + "cancelled_remaining"
"""The awaited runs that `cancel_remaining` cancelled. A retry takes them up again."""
OUTCOMES: Final = SCRATCH + "outcomes"
"""For each awaited run that has finished, when and how."""


def targets(run: Run) -> list[int]:
    ids: list[int] = from_json(run.data.get(TARGETS, "") or b"[]")
    return ids


def open_targets(run: Run) -> list[int]:
    """The awaited runs that have yet to finish."""
    done = run.data.space(OUTCOMES)
    return [target for target in targets(run) if str(target) not in done]


def outcomes(run: Run) -> dict[int, tuple[float, str]]:
    return {int(key): from_json(value) for key, value in run.data.space(OUTCOMES).items()}


def _note(run: Run, wait: Wait, target_id: int, target: Run | None) -> None:
    """Count a target's outcome, or take it back if the target has been given something to do again."""
    key = str(target_id)
    if previous := run.data.get(OUTCOMES, key):
        completed = from_json(previous)[1] == "completed"
        wait.succeeded -= completed
        wait.failed -= not completed
    if target and not target.finished:
        run.data.pop(OUTCOMES, key)
        return
    outcome = target.outcome if target else "unknown"
    wait.succeeded += outcome == "completed"
    wait.failed += outcome != "completed"
    run.data.put(OUTCOMES, key, to_json([target.ended_at if target else 0, outcome]))


def watch(tx: Tx, run: Run, ids: Sequence[int], mode: str, quorum: int | None = None, **details: Any) -> Wait:
    """Open a wait on these runs, which the caller must have asked `tx.need` for."""
    if run.id in ids:
        raise Failure(run, "DependencyFailed", f"Workflow {run.id} cannot wait for itself.")
    needed = {"all": len(ids), "any": 1, "quorum": quorum or 0, "settled": 0}[mode]
    run.data.drop(OUTCOMES)
    run.data.put(TARGETS, "", to_json(ids))
    wait = waits.open_wait(tx, run, "workflow", targets=ids, mode=mode, needed=needed, total=len(ids), **details)
    token = to_json(wait.token)
    chained = False
    for target_id in ids:
        target = tx.find(target_id)
        if target is None or target.finished:
            _note(run, wait, target_id, target)
        if target:
            # Listed even in a run that has finished, so that purging spares it while this one lives.
            target.data.put(WATCHERS, str(run.id), token)
            chained = chained or cycles.blocking_wait(target) is not None
    tx.then(_review, run, wait)
    if chained and WATCHERS in run.data.spaces:
        tx.then(cycles.check, run, wait)
    return wait


def announce(tx: Tx, run: Run) -> None:
    """Tell every waiter that the run has finished, or is no longer finished."""
    for waiter_id, token in run.data.space(WATCHERS).items():
        tx.then(_hear, int(waiter_id), from_json(token), run)


def _hear(tx: Tx, waiter_id: int, token: str, target: Run) -> None:
    waiter = tx.find(waiter_id)
    if waiter is None:
        return
    if waiter.outcome and target.finished:
        tx.then(cleanup.advance, waiter)
    elif waiter.held_back and waiter.wake_at is None:  # It may be waiting for this run to be undone.
        flow.proceed(tx, waiter)
    for wait in waiter.waits:
        if wait.token == token:
            _note(waiter, wait, target.id, target)
            if verdict(wait) is not None:
                tx.then(_review, waiter, wait)
            elif wait.looped:
                tx.then(cycles.check, waiter, wait)


def verdict(wait: Wait) -> bool | None:
    """Whether the wait is satisfied, has failed, or (`None`) must go on."""
    if wait.mode == "settled":
        return wait.succeeded + wait.failed == wait.total or None
    if wait.succeeded >= wait.needed:
        return True
    return False if wait.total - wait.failed < wait.needed else None


def failure(tx: Tx, run: Run, wait: Wait) -> Failure:
    failed = [(target, how) for target, (_, how) in outcomes(run).items() if how != "completed"]
    tx.need(target for target, _ in failed[:20])
    causes = []
    for target_id, how in failed[:20]:
        target = tx.find(target_id)
        error = f" ({target.error[0]}: {target.error[1]:.300})" if target and target.error else ""
        causes.append(f"workflow {target_id} is {how}{error if how == 'failed' else ''}")
    if len(failed) > 20:
        causes.append(f"and {len(failed) - 20} more")
    listing = ": " + ", ".join(causes) if causes else ""
    message = f"{wait.needed} of the {wait.total} awaited workflows must complete, which is out of reach{listing}."
    return Failure(run, "DependencyFailed", message)


def _review(tx: Tx, run: Run, wait: Wait) -> None:
    if not wait.before_start:
        waits.poke(tx, run, wait)
    elif wait in run.waits and (satisfied := verdict(wait)) is not None:
        if not satisfied:
            raise failure(tx, run, wait)
        waits.close(tx, run, wait, "done")
        run.data.drop(flow.AFTER)
        flow.proceed(tx, run)


def wait_before_start(tx: Tx, run: Run) -> None:
    ids = [int(key) for key in run.data.space(flow.AFTER)]
    tx.need(ids)
    # A buffered tick of a schedule only keeps out of the way of earlier ticks; it does not depend on them.
    watch(tx, run, ids, "all" if run.origin.scheduled_at is None else "settled", before_start=True)


def cancel_remaining(tx: Tx, run: Run) -> None:
    for target in open_targets(run):
        if target > run.id or COPIED not in run.data.spaces:
            tx.then(control.cancel_quietly, target, False, False)
            run.data.put(CALLED_OFF, str(target), b"1")


def _fail_nested(tx: Tx, nested_id: int, message: str) -> None:
    if nested := tx.find(nested_id):
        flow.fail(tx, nested, "DependencyFailed", message)


def _needed_in(past: Data | None, run: Run, step: WaitForRuns) -> bool:
    """Whether the run, once rewound to `past`, still knows the runs that this step waits for."""
    if past is None or isinstance(step.workflows, tuple):
        return past is not None
    place = (STATE, step.workflows) if step.workflows else (GROUPS, step.group_key or "")
    return run.data.get(*place) == past.get(*place)


def abandon(tx: Tx, run: Run, past: Data | None = None) -> None:
    """The run is ending without completing, or going back to `past`: stop the runs that only its step needs."""
    undoing = run.outcome == "cancelled" or run.definition.compensate_on_failure
    if run.nested and not undoing and past is None and run.error:
        # Failed, not cancelled, so that it keeps its work for a retry as its parent does.
        tx.then(_fail_nested, run.nested, f"Workflow {run.id}, in which it is nested, failed with {run.error[0]}.")
    elif run.nested:
        tx.then(control.cancel_quietly, run.nested, False, undoing or past is not None)
        if past:
            cleanup.leave_nested_behind(run)
    step = next(iter(run.definition.steps[run.step :]), None)
    begun = flow.AFTER not in run.data.spaces  # Until then, its targets are the runs it was to start after.
    if begun and isinstance(step, WaitForRuns) and step.cancel_remaining and not _needed_in(past, run, step):
        cancel_remaining(tx, run)
    KINDS[run.definition.steps[0].kind].abandon(tx, run)
