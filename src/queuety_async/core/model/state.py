"""Changing a run's state: merging, pruning, and the running count of its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from pydantic_core import to_json

from queuety_async.core.model.errors import Cause
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import PRUNING, STATE
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.values import Encoded, decode, raised_by

NEXT_STEP: Final = "_next_step"
EVENT: Final = "_event"
"""The keys by which an output steers a workflow or a machine."""


@dataclass(slots=True)
class Merge:
    """A change to the state that has been checked, and the sizes after it."""

    output: Encoded
    removed: Sequence[str]
    public_bytes: int
    state_bytes: int
    pruning: bool


def reported_bytes(public_bytes: int) -> int:
    # Each key is counted with a comma; the braces replace the last one.
    return public_bytes + 1 if public_bytes else 2


def _expired(run: Run, output: Encoded, keep: int) -> list[str]:
    writers = run.data.raw(PRUNING)
    oldest = int(writers.get("_", 0)) + 1 - keep
    flags = run.definition.loop_flags
    return [
        key
        for key, ordinal in writers.items()
        if int(ordinal) <= oldest and key not in output and key[:1] != "_" and run.step not in flags.get(key, ())
    ]


def check(tx: Tx, run: Run, output: Encoded, counted: bool = False) -> Merge:
    """Work out a merge without applying it, or fail the run if the state would grow too large."""
    state = run.state
    public, whole = run.public_bytes, run.state_bytes
    for key, value in output.items():
        old = state.get(key)
        growth = len(value) + len(to_json(key)) + 2 if old is None else len(value) - len(old)
        whole += growth
        if key[:1] != "_":
            public += growth
    keep = run.definition.prune_after if counted else None
    removed = _expired(run, output, keep) if keep else ()
    for key in removed:
        size = len(state[key]) + len(to_json(key)) + 2
        public, whole = public - size, whole - size
    if run.limits and (limit := run.limits.get("max_state_bytes")) and reported_bytes(public) > limit:
        message = f"max_state_bytes is {limit}, and the public state would take {reported_bytes(public)} bytes."
        raise Failure(run, Cause.BUDGET_EXCEEDED, message)
    check_size(tx, run, whole, "The state")
    return Merge(output, removed, public, whole, keep is not None)


def check_size(tx: Tx, run: Run, size: int, what: str) -> None:
    if size > tx.capacity.state_bytes:
        message = (
            f"{what} would take {size:,} bytes and the limit is {tx.capacity.state_bytes:,} "
            f"{raised_by('state_bytes')}. Keep large values in artifacts, or prune the state."
        )
        raise Failure(run, Cause.INVALID_PAYLOAD, message)


def apply(run: Run, merge: Merge) -> None:
    data, output, removed = run.data, merge.output, merge.removed
    run.public_bytes, run.state_bytes = merge.public_bytes, merge.state_bytes
    if merge.pruning:
        state, writers = run.state, data.raw(PRUNING)
        ordinal = (data.get(PRUNING, "_") or 0) + 1
        # A key in the state that no step wrote came with the payload, and stays.
        for key in ["_", *[key for key in output if key[:1] != "_" and (key in writers or key not in state)]]:
            data.put(PRUNING, key, ordinal)
    if output or removed:
        data.detach_state()
        for key in removed:
            data.pop(STATE, key)
            data.pop(PRUNING, key)
            if key in run.definition.loop_flags:
                data.put(PRUNING, "_" + key, 0)
        for key, value in output.items():
            data.put(STATE, key, value)


def replace(tx: Tx, run: Run, state: Mapping[str, bytes]) -> None:
    """Make `state` the run's whole state."""
    run.data.detach_state()
    for key in [*run.state]:
        run.data.pop(STATE, key)
    run.public_bytes = run.state_bytes = 0
    apply(run, check(tx, run, dict(state)))


def pruning_hint(run: Run) -> str:
    return " It may have been pruned." if run.definition.prune_after else ""


def read(run: Run, key: str, purpose: str) -> Any:
    """The value of a key that a step cannot do without."""
    if key not in run.state:
        raise Failure(run, Cause.INVALID_STATE, f"The state has no key {key!r} for {purpose}.{pruning_hint(run)}")
    return decode(run.state[key])


def read_flag(run: Run, key: str) -> Any:
    """The value that a loop tests. One that was never written is `None`."""
    if key not in run.state and "_" + key in run.data.raw(PRUNING):
        message = (
            f"The loop's flag {key!r} was pruned while `_next_step` had the run outside the loop. "
            f"Write it again before the check, or make it private: '_{key}'."
        )
        raise Failure(run, Cause.INVALID_STATE, message)
    return decode(run.state.get(key, b"null"))


def read_items(tx: Tx, run: Run, key: str) -> list[Any]:
    items = read(run, key, "the items")
    if not isinstance(items, list):
        raise Failure(run, Cause.INVALID_STATE, f"State key {key!r} must be a list, not {type(items).__name__}.")
    if len(items) > tx.capacity.items:
        message = (
            f"State key {key!r} has {len(items):,} items and the limit is {tx.capacity.items:,} {raised_by('items')}."
        )
        raise Failure(run, Cause.INVALID_STATE, message)
    return items


def read_quorum(run: Run, quorum: int | str) -> int:
    number = read(run, quorum, "the quorum") if isinstance(quorum, str) else quorum
    if type(number) is not int or number < 1:
        raise Failure(
            run,
            Cause.INVALID_STATE,
            f"The quorum in {quorum!r} must be a whole number from 1, not {number!r:.60}.",
        )
    return number


def same(left: Any, right: Any) -> bool:
    """JSON equality, in which `true` is not `1`."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(value, right[key]) for key, value in left.items())
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)
