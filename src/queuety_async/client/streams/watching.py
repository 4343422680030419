"""How far the journals that a stream follows have got: asked of the store, then heard from the engine."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, TypeVar

from queuety_async.core.damage import DamagedRun
from queuety_async.core.model.run import Run
from queuety_async.definition.models import Definition
from queuety_async.errors import DamagedData, NotRunning, StoreUnavailable
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.deadlocks import unless_stuck

T = TypeVar("T")

_PAUSE = 0.25


class RunView(NamedTuple):
    """A run at one commit."""

    id: int
    version: int
    outcome: str | None
    """Set once it has finished."""
    definition: Definition
    parent: int | None
    created_at: float
    ended_at: float | None
    damage: str | None
    """Why the run cannot be read."""

    @classmethod
    def of(cls, run: Run) -> RunView:
        outcome, damage = run.outcome if run.finished else None, run.reason if isinstance(run, DamagedRun) else None
        return cls(run.id, run.version, outcome, run.definition, run.parent, run.created_at, run.ended_at, damage)


class Watcher:
    """Keeps only the latest view of each watched run, so nothing piles up behind a stalled reader."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.fetch = functools.partial(self._patiently, engine.store.read)
        self._watches: dict[int, asyncio.Future[None]] = {}
        self._moved: dict[int, RunView | None] = {}
        self._heard: dict[int, int] = {}
        self._changed = asyncio.Event()

    def _check_running(self) -> None:
        if self._engine.closed:
            raise NotRunning("The runtime stopped. Resume the stream from its last cursor.")

    async def _patiently(self, read: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """Read, waiting out storage faults for as long as the runtime runs."""
        while True:
            self._check_running()
            try:
                return await read(*args, **options)
            except DamagedData:
                raise
            except StoreUnavailable:
                await asyncio.sleep(_PAUSE)

    async def read(self, ids: Collection[int]) -> dict[int, RunView]:
        """Views of those of the runs that exist."""
        runs = await self._patiently(self._engine.reader.runs, ids, {}, data=False)
        return {run_id: RunView.of(run) for run_id, run in runs.items() if run}

    def watch(self, run_id: int) -> None:
        if run_id not in self._watches:
            # `_hear` never ends the wait, so it ends only if the run is purged or the runtime stops.
            watch: asyncio.Future[None] = self._engine.waiters.add(run_id, self._hear)
            self._watches[run_id] = watch
            watch.add_done_callback(lambda _: self._lose(run_id, watch))
            self._engine.poller.observe(run_id)

    def _hear(self, run: Run) -> None:
        if self._heard.get(run.id) != run.version:  # A commit that only read the run has not moved it.
            self._heard[run.id] = run.version
            self._moved[run.id] = RunView.of(run)
            self._changed.set()

    def _lose(self, run_id: int, watch: asyncio.Future[None]) -> None:
        if not watch.cancelled() and watch.exception():
            self._moved[run_id] = None
            self._changed.set()

    def forget(self, run_id: int) -> None:
        if watch := self._watches.pop(run_id, None):
            watch.cancel()
            self._heard.pop(run_id, None)
            self._engine.waiters.remove(run_id, watch)

    async def moved(self) -> dict[int, RunView | None]:
        """Wait until a watched run moves. `None` stands for a run that was purged."""
        self._check_running()
        if not self._moved:
            self._engine.writer.refuse_behind_own_lock()
            self._changed.clear()
            async with self._engine.executor.slot_lent(), unless_stuck(self._engine, self._watches):
                await self._changed.wait()
            self._check_running()
        moved, self._moved = self._moved, {}
        return moved

    def close(self) -> None:
        for run_id in [*self._watches]:
            self.forget(run_id)
