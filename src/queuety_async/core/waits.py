"""Opening, closing and timing out a run's waits, whatever they wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from queuety_async.core import flow, webhooks
from queuety_async.core.kinds import current
from queuety_async.core.run import HUMAN_GATES, Run, Wait, WaitType
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.steps import Waiting

_LISTED = 100


def open_wait(
    tx: Tx,
    run: Run,
    wait_type: WaitType,
    *,
    timeout: float | None = None,
    targets: Sequence[int] = (),
    request: bytes | None = None,
    **details: Any,
) -> Wait:
    token = f"{run.visit}-{tx.random.getrandbits(48):012x}"
    wait = Wait(wait_type, token, tx.now, None if timeout is None else tx.now + timeout, **details)
    run.waits.append(wait)
    waiting_for = wait.names or [str(target) for target in targets[:_LISTED]]
    tx.log(run, "waiting", run.step, run.visit, wait_type, waiting_for, wait.gate and token, request)
    if wait.gate in HUMAN_GATES and tx.policy:
        webhooks.notify(tx, run, "gate_opened", wait)
    return wait


def close(tx: Tx, run: Run, wait: Wait, outcome: str) -> None:
    run.waits.remove(wait)
    tx.log(run, "woke", run.step, run.visit, wait.type, wait.since, outcome)


def poke(tx: Tx, run: Run, wait: Wait) -> None:
    """Let the current step look at its wait again, unless that has closed meanwhile."""
    if wait in run.waits and not run.paused:
        kind, step = current(run)
        kind.poke(tx, run, step, wait)


def time_out(tx: Tx, run: Run, step: Waiting, wait: Wait) -> None:
    if step.on_timeout is None:
        close(tx, run, wait, "timeout")
        raise Failure(run, "WaitTimeout", f"Step {step.name!r} waited {step.timeout:g} s in vain.")
    merge = flow.weigh(tx, run, {})
    close(tx, run, wait, "timeout")
    # What the step waited for never came, so there is nothing to undo, unless a nested run had begun.
    flow.complete(tx, run, merge, step.on_timeout, undoable=step.undo_if_started and run.nested is not None)
