"""Commands that a running handler sends through its context. Each carries the attempt's claim."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from queuety_async.core.lifecycle import attempts, parking, tags
from queuety_async.core.lifecycle.attempts import Claim
from queuety_async.core.model import codec, memos
from queuety_async.core.model.events import ArtifactPut, Emitted, Memoised
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.spaces import PROGRESS
from queuety_async.core.model.tx import Failure, Tx, refusing
from queuety_async.core.waiting import deadlocks
from queuety_async.errors import ClaimLost, InvalidPayload
from queuety_async.values import decode, raised_by

R = TypeVar("R")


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
    tx.log(run, Memoised, task.step, task.visit, task.branch, key)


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
        result: R = decode(stored)
        return result
    try:
        result = command(tx, *args)
    except Failure:  # It fails the run that it is about, as a rejection does, and so has been carried out.
        memos.apply(run, task, [*also, memos.Change(key, b"null", note)])
        raise
    memos.apply(run, task, [*also, memos.Change(key, codec.encode(result), note)])
    return result


def emit(tx: Tx, claim: Claim, chunks: Sequence[bytes]) -> None:
    """Journal the chunks buffered by the time this is decided. Those of a cancelled attempt are dropped."""
    found = attempts.find(tx, claim)
    if found and chunks and found[1].id in found[0].claimed:
        run, task = found
        # Kept with the `once` values, because `retry_workflow` makes a new task for the same visit.
        space = memos.space(task)
        stream = memos.stream_of(run.data.raw(space))
        number = task.starts - task.parks  # To a reader, an attempt goes on across its waits.
        if (stream.task, stream.number) != (task.id, number):
            offset = stream.offset + stream.number * (stream.task != task.id)
            stream = memos.Stream(stream.first_version or run.version + 1, task.id, number, offset)
            run.data.put(space, memos.STREAM, codec.encode(stream))
        texts = [chunk.decode() for chunk in chunks]
        tx.log(run, Emitted, task.step, task.visit, task.branch, stream.offset + number, texts)


def ask(tx: Tx, claim: Claim, requests: Sequence[parking.Request], changes: Sequence[memos.Change]) -> dict[str, bytes]:
    """Open the waits of a handler that goes on running, and return the answers that there are."""
    run, task = attempts.require(tx, claim)
    if task.id in run.revoked:
        return {}
    memos.apply(run, task, changes)
    return parking.open_waits(tx, run, task, requests)


def give_up(tx: Tx, claim: Claim, key: str) -> None:
    parking.give_up(tx, *attempts.require(tx, claim), key)


def note_awaited(tx: Tx, claim: Claim, awaited: Sequence[int]) -> deadlocks.Answer:
    found = attempts.find(tx, claim)
    return deadlocks.note_awaited(tx, *found, awaited) if found else deadlocks.Answer()


def put_artifact(tx: Tx, claim: Claim, key: str, kind: str, form: str, content: bytes, metadata: bytes) -> None:
    run, task = _may_store(tx, claim)
    if len(content) > tx.capacity.value_bytes:
        raise InvalidPayload(
            f"Artifact {key!r} takes {len(content):,} bytes and the limit is {tx.capacity.value_bytes:,} "
            f"{raised_by('value_bytes')}."
        )
    tx.artifacts[run.id, key] = (run.id, key, kind, form, metadata.decode(), tx.now, content)
    tx.log(run, ArtifactPut, task.step, key)


def tag(tx: Tx, claim: Claim, given: Mapping[str, str]) -> None:
    with refusing():
        tags.add(tx, _may_store(tx, claim)[0], given)


def progress(tx: Tx, claim: Claim, value: bytes) -> None:
    if (found := attempts.find(tx, claim)) and found[1].id in found[0].claimed:
        found[0].data.put(PROGRESS, "", value)
