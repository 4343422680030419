"""The signals that a run has been sent and has yet to consume."""

from __future__ import annotations

from collections.abc import Callable

from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import INBOX
from queuety_async.core.model.tx import Tx
from queuety_async.errors import InvalidPayload
from queuety_async.values import raised_by


def oldest(run: Run, name: str, accepts: Callable[[bytes], bool] | None = None) -> tuple[str, bytes] | None:
    """Its place in the order of arrival, and its data."""
    kept = run.data.raw(INBOX[name]).items()
    return next((entry for entry in kept if accepts is None or accepts(entry[1])), None)


def next_arrival(run: Run) -> str:
    run.signal_count += 1
    return f"{run.signal_count:012}"


def _count(run: Run, data: bytes, change: int) -> None:
    run.unconsumed_signals += change
    run.unconsumed_bytes += change * len(data)


def keep(tx: Tx, run: Run, name: str, data: bytes) -> None:
    count, size = run.unconsumed_signals, run.unconsumed_bytes
    if count >= tx.capacity.signals or size + len(data) > tx.capacity.state_bytes:
        raise InvalidPayload(
            f"Workflow {run.id} already has {count:,} unconsumed signals of {size:,} bytes; "
            f"the limits are {tx.capacity.signals:,} {raised_by('signals')} and {tx.capacity.state_bytes:,}."
        )
    _count(run, data, 1)
    run.data.put(INBOX[name], next_arrival(run), data)


def consume(run: Run, name: str, arrival: str) -> None:
    if (data := run.data.get(INBOX[name], arrival)) is not None:
        _count(run, data, -1)
        run.data.pop(INBOX[name], arrival)


def put_back(run: Run, name: str, arrival: str, data: bytes) -> None:
    _count(run, data, 1)
    run.data.replace(INBOX[name].name, dict(sorted({**run.data.raw(INBOX[name]), arrival: data}.items())))


def everything(run: Run) -> list[tuple[str, str, bytes]]:
    """The place, name and data of each, oldest first."""
    names = [name.removeprefix(INBOX.name) for name in run.data.spaces if INBOX.covers(name)]
    return sorted((arrival, name, data) for name in names for arrival, data in run.data.raw(INBOX[name]).items())
