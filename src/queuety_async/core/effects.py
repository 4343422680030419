"""Commands that a running handler sends through its context. Each carries the attempt's claim."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final

from pydantic_core import from_json, to_json

from queuety_async.core import attempts, tasks
from queuety_async.core.attempts import Claim
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Tx
from queuety_async.definition.values import raised_by
from queuety_async.errors import ClaimLost, InvalidPayload

PROGRESS: Final = "progress"
EMITTED: Final = ""
"""The key, among a task's `once` values, that says where its chunks begin. No handler can choose it."""


def _may_store(tx: Tx, claim: Claim) -> tuple[Run, Task]:
    """A cancelled attempt may still save its work, until a later one could have stored something of its own."""
    run, task = attempts.require(tx, claim)
    if task.id in run.revoked and (task.superseded or task.visit != run.visit or run.outcome in (None, "completed")):
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled, and the run has gone on without it.")
    return run, task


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
