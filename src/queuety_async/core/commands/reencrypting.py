"""The parts of a re-encryption that change more than how a row is stored."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from queuety_async.core.model import hidden, lanes
from queuety_async.core.model.records import Encryption, Sweep
from queuety_async.core.model.run import Run, Task
from queuety_async.core.model.tx import Tx
from queuety_async.errors import InvalidTransition


def _encryption(tx: Tx) -> Encryption:
    assert tx.policy.encryption  # A process that has keys lists its own before it decides.
    return tx.policy.encryption


def list_key(tx: Tx) -> None:
    tx.set_policy(tx.policy)


def begin(tx: Tx, key: str) -> Encryption:
    """Start a sweep, or join the one that is under way."""
    known = _encryption(tx)
    known = replace(known, sweep=known.sweep or Sweep(key, tx.random.getrandbits(62)))
    tx.set_policy(replace(tx.policy, encryption=known))
    return known


def finish(tx: Tx, sweep: Sweep) -> None:
    """Every row has been looked at, so no other key is needed, unless one has been written with since."""
    known = _encryption(tx)
    if known.sweep != sweep and (known.plain or known.keys != (sweep.key,)):
        raise InvalidTransition(
            "Another process has written with another key meanwhile, so the old keys are still needed. "
            "Give every process the same first key, then re-encrypt again."
        )
    tx.set_policy(replace(tx.policy, encryption=Encryption(known.secret, (sweep.key,))))


def revealing_tasks(run: Run) -> list[Task]:
    """Those that have queued at a concurrency group since before encryption."""
    return [task for task in (*run.ready, *run.idle) if task.lane and hidden.reveals(lanes.route(task.lane).limit)]


def hide_lanes(tx: Tx, run_ids: Collection[int]) -> None:
    tx.need(run_ids)
    for run in filter(None, map(tx.find, run_ids)):
        for task in revealing_tasks(run):
            kind, limit, queue, handler, key = lanes.route(task.lane)
            task.lane = lanes.task_lane(kind, hidden.name(tx.policy, limit), queue, handler, key)


def hide_records(tx: Tx, names: Collection[str]) -> None:
    hidden.need(tx, names)
