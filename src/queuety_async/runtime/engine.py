"""One started runtime: its parts, and the task that owns them from opening the store to closing it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import random
from collections.abc import Callable, Container
from typing import Any, TypeVar

import anyio
from opentelemetry import context as tracing

from queuety_async.core.commands import control, workers
from queuety_async.core.journal import Changes
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Tx
from queuety_async.errors import MissingKey, NotRunning, QueuetyError, StoreUnavailable, WorkflowFailed
from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.runtime.handlers import exits
from queuety_async.runtime.handlers.replay import Replay
from queuety_async.runtime.process import Process
from queuety_async.runtime.scheduling.executor import Executor
from queuety_async.runtime.scheduling.poller import Poller
from queuety_async.runtime.scheduling.scheduler import Scheduler
from queuety_async.runtime.scheduling.watchdog import Watchdog
from queuety_async.runtime.services import retention
from queuety_async.runtime.services.activity import ActivityCounter
from queuety_async.runtime.services.failures import log_failures
from queuety_async.runtime.services.telemetry import Telemetry
from queuety_async.runtime.settings import Settings
from queuety_async.runtime.waiters import Waiters
from queuety_async.store.deciding import Command
from queuety_async.store.interface import Store

T = TypeVar("T")

log = logging.getLogger("queuety_async")

_LAST_COMMIT = 2.0
_CLOSING = 4.0


def _programs_context() -> contextvars.Context:
    """The caller's variables, less what says where the caller is: in a span, or in a handler of another runtime."""
    kept = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if not variable.name.startswith("queuety_"):
            kept.run(variable.set, value)
    kept.run(tracing.attach, tracing.Context())
    return kept


class Engine(Process):
    def __init__(self, settings: Settings, store: Store, owner: Any) -> None:
        super().__init__(settings, store, owner, self)
        self.random = random.Random()
        self.telemetry = Telemetry(settings)
        self.activity = ActivityCounter(self.writer, self.cache)
        self.waiters = Waiters(strict=settings.verify_replay)
        self.bodies = Bodies(settings)
        self.executor = Executor(self, self.telemetry, self.bodies)
        self.scheduler = Scheduler(self, self.bodies)
        self.poller = Poller(self, self.scheduler, self.executor, self.waiters, self.telemetry)
        self._ready: asyncio.Future[None] = self.loop.create_future()
        self._stopping = asyncio.Event()
        settings.context = _programs_context()
        # A task of its own, so that start and stop may come from different tasks.
        self._supervisor = self.loop.create_task(self._supervise(), context=settings.context.copy(), name="queuety")

    async def started(self) -> None:
        try:
            await asyncio.shield(self._ready)
        except asyncio.CancelledError:
            self._stopping.set()
            raise

    async def stop(self) -> None:
        self.scheduler.active = False
        self._stopping.set()
        await asyncio.shield(self._supervisor)

    async def _supervise(self) -> None:
        watchdog = Watchdog(self, self.executor.coroutines, self.bodies)
        failure = None
        guard = contextlib.ExitStack()
        try:
            if self.settings.worker:
                guard.enter_context(exits.guarding(self.loop))
            await self.store.open(create=self.settings.create, on_notification=self.poller.hint)
            if self.settings.worker or self.store.keys.label:
                await self._check_keys()
            if self.settings.worker:
                await self.store.enlist(self.worker)
                self.poller.announce()
            await self.telemetry.count_waiting(self.reader)
            async with anyio.create_task_group() as group:
                group.start_soon(self.telemetry.keep_counting, self.reader)
                group.start_soon(self.writer.serve)
                group.start_soon(self.poller.serve)
                group.start_soon(self.activity.serve)
                if self.settings.worker and self.settings.retention:
                    group.start_soon(retention.serve, self)
                self.poller.hint()
                self._ready.set_result(None)
                await self._stopping.wait()
                await self._wind_down()
                group.cancel_scope.cancel()
        except Exception as error:
            failure = error
            if self.writer.halted:
                # A client's callers hear of a missing key. One that only took a backup meets it when it stops.
                if self.settings.worker or not isinstance(self.writer.halted, MissingKey):
                    log.critical("The runtime has stopped. %s", self.writer.halted)
            elif self._ready.done():
                log.critical(
                    "The runtime broke down. Its runs resume in another worker or at the next start.",
                    exc_info=True,
                )
        finally:
            self.closed = True
            self.scheduler.active = False
            self.scheduler.set_alarm(0)
            watchdog.stop()
            guard.close()
            for attempt in self.executor.attempts():
                attempt.interrupt("stopping")
            self.waiters.fail_all(
                lambda: (
                    self.writer.halted
                    or NotRunning("The runtime stopped. The run is stored and goes on at the next start.")
                )
            )
            self.bodies.close()
            self.executor.children.close()
            self.cache.runs.clear()  # A stopped runtime may live on in its owner.
            await asyncio.wait([self.loop.create_task(self.store.close())], timeout=_CLOSING)
            if not self._ready.done():
                self._ready.set_exception(failure or NotRunning("The runtime was cancelled while starting."))

    async def _check_keys(self) -> None:
        keys = self.store.keys
        with contextlib.suppress(StoreUnavailable):  # The first commit checks too.
            if encryption := (await self.cache.loader.policy()).encryption:
                keys.require(encryption.keys)
        if self.settings.worker:
            # Wherever it meets one, so that no handler is failed for what it could not read.
            keys.on_missing = self.writer.halt

    async def _wind_down(self) -> None:
        self.scheduler.active = False
        with contextlib.suppress(TimeoutError, QueuetyError):
            # A batch already in hand may still claim. Once it is through, no more handlers start.
            await asyncio.wait_for(self.writer.call_with_retry(None, lambda tx: None), _LAST_COMMIT / 2)
        await self.executor.drain(self.settings.shutdown_grace)
        self.activity.flush()  # It shares the last commit.
        with contextlib.suppress(TimeoutError, QueuetyError):
            await asyncio.wait_for(self.writer.call_with_retry(None, workers.retire, self.worker), _LAST_COMMIT)

    async def until(
        self,
        run_id: int,
        look: Callable[[Run], T | None],
        timeout: float | None = None,
        *,
        for_end: bool = False,
    ) -> T:
        """Wait for `look` to return something but `None` for a committed version of the run, from any process.

        With `for_end`, `look` only wants the run finished, so there is nothing to see while it runs here.
        """
        attempt = self.executor.caller() if for_end else None
        if attempt and attempt.part(Replay).may_retry(run_id):
            claim, by_hand = attempt.claim, attempt.attempt == 1
            await self.writer.call_with_retry(
                claim.run, control.retry_for_handler, claim, run_id, attempt.started_at, by_hand
            )
        future = self.waiters.add(run_id, look)
        try:
            if not (for_end and self.executor.is_running(run_id)):
                self.poller.observe(run_id)
            async with self.executor.slot_lent():
                if timeout is None:
                    return await future
                if not (await asyncio.wait([future], timeout=timeout))[0]:
                    # One last look, so that a short timeout does not hide what has already happened.
                    seen = self.writer.call_with_retry(run_id, control.observe, run_id)
                    await asyncio.wait([seen], timeout=0.25)
                    seen.cancel()
                if not future.done():
                    raise TimeoutError(f"Workflow {run_id} did not get there within {timeout:g} s. It goes on.")
                return future.result()
        except WorkflowFailed as error:
            if attempt:
                attempt.part(Replay).awaited_run_failed(error)
            raise
        finally:
            future.cancel()
            self.waiters.remove(run_id, future)

    # What the writer asks of its host.

    def begin(self) -> Tx:
        now = self.settings.clock()
        self.bodies.forget_uncommitted()
        return Tx(
            now,
            self.random,
            self.settings.capacity,
            self.scheduler.slots(now),
            self.cache.runs,
            self.cache.records,
        )

    def has_due_work(self) -> bool:
        return self.scheduler.has_due_work(self.settings.clock())

    async def due_work(self, tx: Tx) -> list[Command]:
        return await self.scheduler.due_work(tx)

    def abandon(self) -> None:
        self.scheduler.abandoned()
        self.poller.hint()

    def runs_in_use(self) -> Container[int]:
        return self.executor.by_run

    def publish(self, tx: Tx, changes: Changes) -> None:
        executor, waiters, telemetry = self.executor, self.waiters, self.telemetry
        raised = executor.raised | self.bodies.raised
        self.activity.committed(tx)
        for run_id, run in tx.runs.items():
            if run_id in tx.deleted:
                continue
            if run_id in executor.by_run:
                executor.reconcile(run, run_id)
            if run_id in waiters.by_run:
                waiters.show(run, run_id)
            if telemetry.enabled:
                telemetry.committed(run)
            log_failures(run, raised.get(run_id))  # Whatever its status: it may have been retried already.
            run.events = []
        for refused in tx.refused_signals:
            log.warning("Workflow %d: the signal %r, sent in a transaction, was dropped: %s.", *refused)
        executor.raised.clear()
        self.bodies.committed(tx)
        if changes.began_waiting:
            telemetry.move_waiting(changes.began_waiting)
        for run, task in tx.claims:
            executor.start(run, task)
        for run_id in tx.absent | tx.deleted:
            executor.reconcile(None, run_id)
            if run_id in waiters.by_run:
                waiters.show(None, run_id)
        self.slots.readmit()
        self.scheduler.committed(tx, changes)
        if self.scheduler.wants_survey:
            self.poller.hint()
