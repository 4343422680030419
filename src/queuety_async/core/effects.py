"""Commands that a running handler sends through its context. Each carries the attempt's claim."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeVar

from pydantic_core import from_json, to_json

from queuety_async.core import attempts, memos, tasks
from queuety_async.core.attempts import Claim
from queuety_async.core.run import Run, Task
from queuety_async.core.tx import Failure, Tx
from queuety_async.errors import ClaimLost, InvalidPayload
from queuety_async.values import raised_by

R = TypeVar("R")

PROGRESS: Final = "progress"


def _may_store(tx: Tx, claim: Claim) -> tuple[Run, Task]:
    run, task = attempts.require(tx, claim)
    if not attempts.may_store(run, task):
        raise ClaimLost(f"This attempt at workflow {claim.run} was cancelled, and the run has gone on without it.")
    return run, task


def remember(tx: Tx, claim: Claim, changes: Sequence[memos.Change]) -> None:
    memos.apply(*_may_store(tx, claim), changes)


def memoise(tx: Tx, claim: Claim, key: str, changes: Sequence[memos.Change], reached: int) -> None:
    """Store the value of a `once`, which is the attempt's `reached`th call or wait."""
    run, task = _may_store(tx, claim)
    memos.apply(run, task, changes)
    attempts.note_progress(task, reached)
    tx.log(run, "once", task.step, task.visit, tasks.branch_of(task), key)


def recording(
    claim: Claim,
    key: str,
    note: memos.Note,
    also: Sequence[memos.Change],
    command: Callable[..., R],
    tx: Tx,
    *args: Any,
) -> R:
    """Run a command for a handler and store its result as a memo, in one commit; or return the memo."""
    run, task = attempts.require(tx, claim)
    if not attempts.may_store(run, task):
        return command(tx, *args)
    if (stored := run.data.get(memos.space(task), key)) is not None:
        result: R = from_json(stored)
        return result
    try:
        result = command(tx, *args)
    except Failure:  # It fails the run that it is about, as a rejection does, and so has been carried out.
        memos.apply(run, task, [*also, memos.Change(key, b"null", note)])
        raise
    memos.apply(run, task, [*also, memos.Change(key, to_json(result), note)])
    return result


def emit(tx: Tx, claim: Claim, chunks: Sequence[bytes]) -> None:
    """Journal the chunks buffered by the time this is decided. Those of a cancelled attempt are dropped."""
    found = attempts.find(tx, claim)
    if found and chunks and found[1].id in found[0].claimed:
        run, task = found
        # Kept with the `once` values, because `retry_workflow` makes a new task for the same visit.
        space = memos.space(task)
        first, emitter, starts, offset = from_json(run.data.get(space, memos.STREAM) or b"[0,0,0,0]")
        number = task.starts - task.parks  # To a reader, an attempt goes on across its waits.
        if (emitter, starts) != (task.id, number):
            offset += starts if emitter != task.id else 0
            run.data.put(space, memos.STREAM, to_json((first or run.version + 1, task.id, number, offset)))
        tx.log(run, "chunks", task.step, task.visit, tasks.branch_of(task), offset + number, chunks)


def first_chunk(stored: Mapping[str, bytes]) -> int:
    """The version of the run at which this visit first emitted, or 0."""
    return int(from_json(stored[memos.STREAM])[0]) if memos.STREAM in stored else 0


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
