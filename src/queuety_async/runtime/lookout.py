"""Learning what other processes have done: new work, changed runs, and deaths."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from queuety_async.core import clocks, control, lanes, staffing
from queuety_async.core.limits import NEVER
from queuety_async.core.records import CLOCK_SLACK, WORKER
from queuety_async.definition.handlers import REGISTRY
from queuety_async.errors import StoreUnavailable
from queuety_async.store import schema
from queuety_async.store.deciding import Command
from queuety_async.store.interface import Row
from queuety_async.store.queries import pages, runs
from queuety_async.store.queries.lanes import lane_heads, notable_records

if TYPE_CHECKING:
    from queuety_async.runtime.engine import Engine

log = logging.getLogger("queuety_async")

_ROUND = 0.5
"""Seconds between looks when no hint arrives; also how often workers are checked for signs of life."""
_SECONDS_PER_ROW = 20e-6
"""The rest after a look grows with the rows it examined, so that looking cannot crowd out work."""


class Lookout:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._hinted = asyncio.Event()
        self._next_round = 0.0
        self._announced = -1
        self._started_at = 0.0
        self._workers: set[str] = set()
        self._unseen_news = True
        self._reach: dict[str, float] = {}
        """For each record that is dated ahead, how far ahead it may rightly be."""

    def hint(self) -> None:
        self._hinted.set()

    async def serve(self) -> None:
        while True:
            timer = self._engine.loop.call_later(_ROUND, self.hint)
            await self._hinted.wait()
            timer.cancel()
            self._hinted.clear()
            with contextlib.suppress(StoreUnavailable):
                await asyncio.sleep(min(_ROUND, await self._look()))

    async def _look(self) -> float:
        """Returns how long to rest."""
        engine = self._engine
        self._unseen_news = await engine.store.has_news() or self._unseen_news
        periodic = time.monotonic() >= self._next_round
        if periodic and (engine.scheduler.active or engine.writer.fault):
            await self._check_format()
        rows = 0
        engine.telemetry.refresh()
        if engine.scheduler.active and (self._unseen_news or engine.scheduler.wants_survey or periodic):
            rows += await self.survey()
        if self._unseen_news:
            rows += await self._check_runs()
        self._unseen_news = False
        if periodic and engine.scheduler.active:
            self._next_round = time.monotonic() + _ROUND * 0.8
            await self._check_workers()
            engine.scheduler.set_alarm(engine.settings.clock())
            engine.writer.kick()
        return 0.002 + rows * _SECONDS_PER_ROW

    async def _check_format(self) -> None:
        """A store refuses every commit once a newer release has begun to migrate. This finds out that that is why."""
        if newer := await self._engine.store.read(schema.OUTDATED):
            self._engine.writer.halt(schema.newer("The database", newer[0][0]))

    async def survey(self) -> int:
        """Find the head of every lane, and the records that matter to the scheduler."""
        engine = self._engine
        engine.scheduler.begin_survey()
        try:
            heads = await lane_heads(engine.store.read)
            records = await notable_records(engine.store.read, engine.settings.clock())
        except BaseException:
            engine.scheduler.wants_survey = True
            raise
        self._workers = {row[0][1:] for row in heads if row[0][0] == lanes.WORKER}
        self._workers |= {row[0].removeprefix(WORKER) for row in records if row[0].startswith(WORKER)}
        self._workers.discard(engine.worker)
        engine.scheduler.surveyed(heads, records, engine.settings.clock())
        self._check_dates(records)
        if self._announced and not any(row[0] == WORKER + engine.worker for row in records):
            self._announced = -1  # Others took this worker for dead.
        return len(heads) + len(records)

    def _check_dates(self, records: Sequence[Row]) -> None:
        """Have the writer look at the records that a fast clock, in any process, may have dated."""
        horizon = self._engine.settings.clock() + CLOCK_SLACK
        ahead = {name: until - horizon for name, _, until, _ in records if until and horizon < until < NEVER}
        self._reach = {name: self._reach.get(name, 0) for name in ahead}
        for name, seconds in ahead.items():
            if seconds > self._reach[name]:
                self._reach[name] = NEVER  # Until the answer is in.
                self._engine.writer.submit(Command(clocks.follow, (name,), on_done=self._note_reach, record=name))

    def _note_reach(self, command: Command) -> None:
        if command.error is None:
            self._reach[command.args[0]] = command.result

    async def _check_runs(self) -> int:
        """Have the writer refresh the runs that handlers or waiters here care about and that have moved."""
        engine = self._engine
        seen = engine.executor.versions | engine.waiters.versions
        for page in pages(seen, 2000):
            for run_id in await runs.moved(engine.store.read, {i: seen[i] for i in page}):
                self.observe(run_id)
        return len(seen)

    def observe(self, run_id: int) -> None:
        self._engine.writer.submit(Command(control.observe, (run_id,), run_id))

    async def _check_workers(self) -> None:
        engine = self._engine
        if self._announced != len(REGISTRY):
            self.announce()
        dead = await engine.store.dead([*self._workers]) if self._workers else ()
        if dead:
            log.info("Taking over from dead workers: %s.", ", ".join(dead))
            self._workers.difference_update(dead)
            engine.scheduler.dead.update(dead)

    def details(self) -> dict[str, Any]:
        settings = self._engine.settings
        self._started_at = self._started_at or settings.clock()
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started_at": self._started_at,
            "concurrency": settings.concurrency,
            "queues": None if settings.queues is None else sorted(settings.queues),
            "handlers": sorted(REGISTRY),
        }

    def announce(self) -> None:
        """Say what this worker can run, which lets a status tell why a run is stalled."""
        self._announced = len(REGISTRY)
        self._engine.writer.submit(Command(staffing.announce, (WORKER + self._engine.worker, self.details())))
