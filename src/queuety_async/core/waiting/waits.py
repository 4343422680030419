"""Opening and closing a run's waits, whatever they wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from queuety_async.core.model.events import WaitClosed, WaitOpened, WaitOutcome
from queuety_async.core.model.kinds import current
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.core.model.waits import Wait

W = TypeVar("W", bound=Wait)

_LISTED = 100


class Overdue(Exception):
    """A timeout comes first. Commit a tick for the run, then send again."""


def open_wait(
    tx: Tx, run: Run, wait: W, timeout: float | None = None, targets: Sequence[int] = (), request: bytes | None = None
) -> W:
    wait.token = wait.token or f"{run.visit}-{tx.random.getrandbits(48):012x}"
    wait.since, wait.until = tx.now, None if timeout is None else tx.now + timeout
    run.waits.append(wait)
    waiting_for = wait.names or [str(target) for target in targets[:_LISTED]]
    shown = request.decode() if request else None
    tx.log(run, WaitOpened, run.step, run.visit, wait.type, waiting_for, wait.gate and wait.token, shown)
    return wait


def close(tx: Tx, run: Run, wait: Wait, outcome: WaitOutcome) -> None:
    run.waits.remove(wait)
    tx.log(run, WaitClosed, run.step, run.visit, wait.type, wait.since, outcome)


def poke(tx: Tx, run: Run, wait: Wait) -> None:
    """Let the current step look at its wait again, unless that has closed meanwhile."""
    if wait in run.waits and not (run.paused or wait.before_start):
        kind, step = current(run)
        kind.poke(tx, run, step, wait)


def is_overdue(run: Run, at: float) -> bool:
    """Whether a deadline or a signal's timeout had passed by then that no worker has acted on yet."""
    times = [run.deadline, *(wait.until for wait in run.waits if wait.type == "signal")]
    return any(time is not None and time <= at for time in times)


def require_on_time(tx: Tx, run: Run) -> None:
    if not tx.in_time and is_overdue(run, tx.now):
        raise Overdue
