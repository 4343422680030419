"""A runtime that records what is dispatched and runs no handler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from queuety_async.client.dispatching import commit_runs
from queuety_async.client.model import moment
from queuety_async.client.options import Prepared, Target, definition_of
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import DEBOUNCED
from queuety_async.core.model.tx import Tx
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import Registered
from queuety_async.runtime.engine import Engine
from queuety_async.store.interface import Session
from queuety_async.testing.memory import MemoryQueuety
from queuety_async.values import decode_mapping, encode_mapping


@dataclass(frozen=True, slots=True)
class Dispatch:
    """One run that was dispatched."""

    workflow_id: int
    name: str
    payload: dict[str, Any]
    idempotency_key: str | None
    queue: str
    priority: Priority
    at: datetime | None
    """When it was to start, if it was given `delay` or `at`."""
    tags: dict[str, str]


def _describe(run: Run) -> Dispatch:
    origin, payload, at = run.origin, decode_mapping(run.state), moment(run.origin.not_before)
    return Dispatch(run.id, run.definition.name, payload, origin.key, run.queue, origin.priority, at, run.tags)


class FakeQueuety(MemoryQueuety):
    """For testing the code that dispatches. Arguments and keys are checked as usual, and no handler runs."""

    def __init__(self, **options: Any) -> None:
        super().__init__(worker=False, **options)
        self._recorded: dict[int, Dispatch] = {}
        self._settings.commit_dispatch = self._commit

    async def _commit(
        self,
        engine: Engine,
        new_runs: Sequence[NewRun],
        session: Session | None,
        parent: Run | None,
        command: Callable[..., list[int]],
    ) -> list[int]:
        made: list[Dispatch] = []

        def record(tx: Tx, new_runs: Sequence[NewRun], parent_id: int | None) -> list[int]:
            # A batch or a chain returns one id for its many runs, and a used key makes none.
            before = {*tx.runs}
            ids = command(tx, new_runs, parent_id)
            debounced = {run_id for run_id in ids if (run := tx.runs.get(run_id)) and run.data.has(DEBOUNCED)}
            new = {run.id for run in tx.runs.values() if run.id not in before and not run.version}
            made[:] = [_describe(tx.runs[run_id]) for run_id in sorted(new | debounced)]
            return ids

        ids = await commit_runs(engine, new_runs, session, parent, record)
        self._recorded |= {each.workflow_id: each for each in made}
        return ids

    def dispatched(self, target: Target | None = None, payload: Mapping[str, Any] | None = None) -> list[Dispatch]:
        """The runs started, oldest first: all, or those of a builder, handler or name whose payload has these items."""
        name = target if target is None or isinstance(target, str) else definition_of(target).name
        capacity = self._settings.capacity
        if isinstance(target, Registered) and payload:
            encoded = target._handler.parameters.encode(payload, capacity)
        else:
            encoded = encode_mapping(payload, "the payload", capacity)
        wanted = decode_mapping(target.arguments | encoded if isinstance(target, Prepared) else encoded).items()
        return [
            each for each in self._recorded.values() if name in (None, each.name) and wanted <= each.payload.items()
        ]

    def assert_dispatched(self, target: Target, payload: Mapping[str, Any] | None = None, *, times: int = 1) -> None:
        """Raise `AssertionError`, listing what was dispatched, unless exactly `times` runs match."""
        __tracebackhide__ = True
        if (found := len(self.dispatched(target, payload))) != times:
            name = target if isinstance(target, str) else definition_of(target).name
            listing = "".join(f"\n  {each.name} {each.payload!r:.200}" for each in self.dispatched()[:20])
            wanted = f"{name!r} with {dict(payload)!r}" if payload else repr(name)
            raise AssertionError(f"Expected {times} of {wanted} and found {found}. Dispatched:{listing or ' nothing'}")
