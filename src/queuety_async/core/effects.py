"""Commands that a running handler sends through its context. Each carries the attempt's claim."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.core import attempts, budgets, tasks
from queuety_async.core.attempts import Claim
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx
from queuety_async.definition.values import raised_by
from queuety_async.errors import ClaimLost, InvalidPayload

PROGRESS: Final = "progress"
EMITTED: Final = ""
"""The key, among a task's `once` values, that says where its chunks begin. No handler can choose it."""


def _claimed(tx: Tx, claim: Claim) -> tuple[Run, Task]:
    found = attempts.find(tx, claim)
    if found is None:
        raise ClaimLost(f"This attempt at workflow {claim.run} has ended or was taken over.")
    return found


def _may_store(tx: Tx, claim: Claim) -> tuple[Run, Task]:
    """A cancelled attempt may still save its work, until a later one could have stored something of its own."""
    run, task = _claimed(tx, claim)
    if task.id in run.revoked and (task.superseded or task.visit != run.visit or run.outcome in (None, "completed")):
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled, and the run has gone on without it.")
    return run, task


def charge(tx: Tx, claim: Claim, units: int, drawn: int, handler: str) -> str | None:
    """Record spend, of which `drawn` was reserved. Returns the breach, if this passed a limit.

    Money spent is spent, so even an attempt that lost its claim is heard. Its reservation was forfeited then.
    """
    found = attempts.find(tx, claim)
    run, task = found or (tx.run(claim.run), None)
    if task is None or task.id in run.revoked:
        units, drawn = units - drawn, 0
    if task:
        budgets.unreserve(tx, run, task, drawn)
    budgets.post(tx, run, units)
    place = (task.step, task.visit, tasks.branch_of(task)) if task else (run.step, run.visit, None)
    tx.log(run, "charge", *place, handler, units, False)
    if task is None or run.outcome or not units or task.id in run.revoked:
        return None
    task.breach = budgets.overspent(tx, run) or task.breach
    return task.breach


def reserve(tx: Tx, claim: Claim, units: int, enclosing: int, stuck: int) -> bool | str:
    """Set units aside; or return False if other reservations are in the way for now, or else the refusal.

    `stuck` is held around the attempt's other waiting requests, and `enclosing` around this one alone.
    """
    run, task = _claimed(tx, claim)
    if task.id in run.revoked:
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled.")
    verdict = budgets.fits(tx, run, task, units, enclosing + stuck)
    if verdict:
        budgets.stop_waiting(tx, run, task, stuck)
    if verdict is True:
        task.reserved += units
        budgets.post(tx, run, reserved=units)
    return verdict


def withdraw_request(tx: Tx, claim: Claim) -> None:
    if found := attempts.find(tx, claim):
        budgets.stop_waiting(tx, *found)


def close_reservation(tx: Tx, claim: Claim, left: int, cut_short: bool) -> None:
    """What is left of a block that was cut short may have been used, so it counts as spent."""
    if (found := attempts.find(tx, claim)) and found[1].id in found[0].claimed:
        budgets.unreserve(tx, *found, left)
        if cut_short:
            budgets.post(tx, found[0], left)
            tasks.log_forfeit(tx, *found, left)


def remaining(tx: Tx, claim: Claim) -> int | None:
    """What the tightest limit still allows this task, its own open reservations included."""
    run, task = _claimed(tx, claim)
    room = [
        limit - ledger.spent - ledger.held - ledger.reserved + task.reserved
        for ledger, owner, name in budgets.ledgers(tx, run)
        if (limit := owner.limits.get(name)) is not None
    ]
    return max(0, min(room)) if room else None


def memoise(tx: Tx, claim: Claim, key: str, value: bytes) -> None:
    run, task = _may_store(tx, claim)
    run.data.put(tasks.memo_space(task), key, value)
    tx.log(run, "once", task.step, task.visit, tasks.branch_of(task), key)


def emit(tx: Tx, claim: Claim, chunks: Sequence[bytes]) -> None:
    """Journal the chunks buffered by the time this is decided. Those of a cancelled attempt are dropped."""
    found = attempts.find(tx, claim)
    if found and chunks and found[1].id in found[0].claimed:
        run, task = found
        # Kept with the `once` values, because `retry_workflow` makes a new task for the same visit.
        space = tasks.memo_space(task)
        first, emitter, starts, offset = from_json(run.data.get(space, EMITTED) or b"[0,0,0,0]")
        if (emitter, starts) != (task.id, task.starts):
            offset += starts if emitter != task.id else 0
            run.data.put(space, EMITTED, to_json((first or run.version + 1, task.id, task.starts, offset)))
        tx.log(run, "chunks", task.step, task.visit, tasks.branch_of(task), offset + task.starts, chunks)


def first_chunk(memos: Mapping[str, bytes]) -> int:
    """The version of the run at which this visit first emitted, or 0."""
    return int(from_json(memos[EMITTED])[0]) if EMITTED in memos else 0


def put_artifact(tx: Tx, claim: Claim, key: str, kind: str, form: str, content: bytes, metadata: bytes) -> None:
    run, task = _may_store(tx, claim)
    if len(content) > tx.capacity.value_bytes:
        raise InvalidPayload(
            f"Artifact {key!r} takes {len(content):,} bytes and the limit is {tx.capacity.value_bytes:,} "
            f"{raised_by('value_bytes')}."
        )
    tx.artifacts[run.id, key] = (run.id, key, kind, form, metadata.decode(), tx.now, content)
    tx.log(run, "artifact", task.step, key)


def progress(tx: Tx, claim: Claim, value: bytes) -> None:
    if (found := attempts.find(tx, claim)) and found[1].id in found[0].claimed:
        found[0].data.put(PROGRESS, "", value)
