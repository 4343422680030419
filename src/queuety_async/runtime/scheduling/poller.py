"""Learning what other processes have done: new work, changed runs, and deaths."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Sequence

from queuety_async.core.commands import control, timers, workers
from queuety_async.core.model import lanes
from queuety_async.core.model.accounts import NEVER
from queuety_async.core.model.records import CLOCK_SLACK, WORKER, Worker
from queuety_async.definition.handlers import REGISTRY
from queuety_async.errors import MissingKey, StoreUnavailable
from queuety_async.runtime.process import Process
from queuety_async.runtime.scheduling.executor import Executor
from queuety_async.runtime.scheduling.scheduler import Scheduler
from queuety_async.runtime.services.telemetry import Telemetry
from queuety_async.runtime.waiters import Waiters
from queuety_async.store import schema
from queuety_async.store.deciding import Command
from queuety_async.store.interface import Row
from queuety_async.store.queries import pages, runs
from queuety_async.store.queries.lanes import first_ranks, notable_records

log = logging.getLogger("queuety_async")

_ROUND = 0.5
"""Seconds between looks when no hint arrives; also how often workers are checked for signs of life."""
_SECONDS_PER_ROW = 20e-6
"""The rest after a look grows with the rows it examined, so that looking cannot crowd out work."""


class Poller:
    def __init__(
        self, process: Process, scheduler: Scheduler, executor: Executor, waiters: Waiters, telemetry: Telemetry
    ) -> None:
        self._process = process
        self._scheduler = scheduler
        self._executor = executor
        self._waiters = waiters
        self._telemetry = telemetry
        self._hinted = asyncio.Event()
        self._next_round = 0.0
        self.surveyed_at = time.monotonic()
        self._announced = -1
        self._started_at = 0.0
        self._workers: set[str] = set()
        self._notified = True
        self._reach: dict[str, float] = {}
        """For each record that is dated ahead, how far ahead it may rightly be."""

    def hint(self) -> None:
        self._hinted.set()

    async def serve(self) -> None:
        self.surveyed_at = time.monotonic()  # Opening may have taken long.
        while True:
            timer = self._process.loop.call_later(_ROUND, self.hint)
            await self._hinted.wait()
            timer.cancel()
            self._hinted.clear()
            with contextlib.suppress(StoreUnavailable, MissingKey):  # A missing key halts the writer.
                await asyncio.sleep(min(_ROUND, await self._look()))

    async def _look(self) -> float:
        """Returns how long to rest."""
        process = self._process
        self._notified = await process.store.take_notification() or self._notified
        periodic = time.monotonic() >= self._next_round
        may_be_shut_out = periodic and (self._scheduler.active or process.writer.fault)
        if may_be_shut_out and (reason := await schema.overtaken(process.store.read)):
            process.writer.halt(reason)
        rows = 0
        self._telemetry.refresh()
        if self._scheduler.active and (self._notified or self._scheduler.wants_survey or periodic):
            rows += await self.survey()
        if self._notified:
            rows += await self._check_runs()
        self._notified = False
        if periodic and self._scheduler.active:
            self._next_round = time.monotonic() + _ROUND * 0.8
            await self._check_workers()
            self._scheduler.set_alarm(process.settings.clock())
            process.writer.kick()
        return 0.002 + rows * _SECONDS_PER_ROW

    async def survey(self) -> int:
        """Find the first rank of every lane, and the records that matter to the scheduler."""
        process = self._process
        self._scheduler.begin_survey()
        try:
            ranks = await first_ranks(process.store.read)
            records = await notable_records(process.reader, process.settings.clock())
        except BaseException:
            self._scheduler.wants_survey = True
            raise
        self._workers = {row[0][1:] for row in ranks if row[0][0] == lanes.WORKER}
        self._workers |= {row[0].removeprefix(WORKER.name) for row in records if row[0].startswith(WORKER.name)}
        self._workers.discard(process.worker)
        self._scheduler.in_company = bool(self._workers)
        self._scheduler.surveyed(ranks, records, process.settings.clock())
        self.surveyed_at = time.monotonic()
        self._check_dates(records)
        if self._announced and not any(row[0] == WORKER.name + process.worker for row in records):
            self._announced = -1  # Others took this worker for dead.
        return len(ranks) + len(records)

    def _check_dates(self, records: Sequence[Row]) -> None:
        """Have the writer look at the records that a fast clock, in any process, may have dated."""
        horizon = self._process.settings.clock() + CLOCK_SLACK
        ahead = {name: until - horizon for name, _, until, _ in records if until and horizon < until < NEVER}
        self._reach = {name: self._reach.get(name, 0) for name in ahead}
        for name, seconds in ahead.items():
            if seconds > self._reach[name]:
                self._reach[name] = NEVER  # Until the answer is in.
                self._process.writer.submit(
                    Command(timers.follow_clock, (name,), on_done=self._note_reach, record=name)
                )

    def _note_reach(self, command: Command) -> None:
        if command.error is None:
            self._reach[command.args[0]] = command.result

    async def _check_runs(self) -> int:
        """Have the writer refresh the runs that handlers or waiters here care about and that have moved."""
        process = self._process
        seen = self._executor.versions | self._waiters.versions
        for page in pages(seen, 2000):
            for run_id in await runs.moved(process.store.read, {i: seen[i] for i in page}):
                self.observe(run_id)
        return len(seen)

    def observe(self, run_id: int) -> None:
        self._process.writer.submit(Command(control.observe, (run_id,), run_id))

    async def _check_workers(self) -> None:
        process = self._process
        if self._announced != len(REGISTRY):
            self.announce()
        dead = await process.store.dead([*self._workers]) if self._workers else ()
        if dead:
            log.info("Taking over from dead workers: %s.", ", ".join(dead))
            self._workers.difference_update(dead)
            self._scheduler.dead.update(dead)

    def details(self) -> Worker:
        settings = self._process.settings
        self._started_at = self._started_at or settings.clock()
        queues = None if settings.queues is None else sorted(settings.queues)
        return Worker(
            socket.gethostname(), os.getpid(), self._started_at, settings.concurrency, queues, sorted(REGISTRY)
        )

    def announce(self) -> None:
        """Say what this worker can run, which lets a status tell why a run is stalled."""
        self._announced = len(REGISTRY)
        self._process.writer.submit(Command(workers.announce, (self._process.worker, self.details())))
