"""Group commit: one task takes every command that is waiting and commits them in one transaction.

A batch is first decided on cached runs, with no lock. If another process got there first, it is decided
again with everything it touched locked and refreshed. Nothing is published before the commit.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from queuety_async.core import journal
from queuety_async.core.commands import control, salvage
from queuety_async.core.journal import Changes
from queuety_async.core.model.records import POLICY, UNIQUE
from queuety_async.core.model.tx import Tx
from queuety_async.errors import (
    IncompatibleDatabase,
    MissingKey,
    NonRetryable,
    NotRunning,
    OutcomeUnknown,
    StoreUnavailable,
)
from queuety_async.store.cache import Cache
from queuety_async.store.deciding import Command, PartlyApplied, decide
from queuety_async.store.encryption.rows import encrypted
from queuety_async.store.interface import PATIENCE, Blocked, Conflict, Locked, Store
from queuety_async.store.sidelines import Sidelines
from queuety_async.values import storable

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("queuety_async")

_LARGEST_BATCH = 256
_HALF = 16
"""The smallest half of a batch that is worth a commit of its own."""
_QUICK = 50e-6
"""Seconds of a commit for each of its commands: about what this process itself spends on one."""
_LOCKED_BATCHES = 16
"""After a conflict, this many batches take locks from the start."""
_SHARED_KEPT = 32
_CONFLICTS_IN_A_ROW = 10
_LONGEST_PAUSE = 0.5
_REVIEW_EVERY = 60.0
"""Seconds between a worker's looks at whether the runs that were set aside can be read again."""


HOLDS_THE_LOCK: ContextVar[str | None] = ContextVar("queuety_holds_the_lock", default=None)
"""In a task whose transaction is on the runtime's own SQLite file, that file."""


class Host(Protocol):
    """The runtime, as the writer sees it."""

    def begin(self) -> Tx: ...

    def has_due_work(self) -> bool:
        """Whether stored work is due for this process: claims, timers or takeovers."""

    async def due_work(self, tx: Tx) -> list[Command]:
        """The commands that do that work. Called with locks held."""

    def abandon(self) -> None:
        """Those commands were not committed."""

    def publish(self, tx: Tx, changes: Changes) -> None: ...

    def runs_in_use(self) -> Container[int]: ...


class Writer:
    def __init__(self, store: Store, cache: Cache, host: Host, database: str | None) -> None:
        self._database = database
        self._store = store
        self._cache = cache
        self._host = host
        self._waiting: deque[Command] = deque()
        self._batch: list[Command] = []
        self._wake: asyncio.Future[None] | None = None
        self._locked_batches = 0
        self._was_quick = False
        self._shared_runs: list[int] = []
        self._shared_records: list[str] = []
        self._closed = False
        self._sidelines = Sidelines(store, self.submit)
        self._next_review = 0.0 if cache.worker else math.inf
        self.task: asyncio.Task[None] | None = None
        self.committing = False
        self.fault: StoreUnavailable | None = None
        self.halted: IncompatibleDatabase | None = None

    @property
    def idle(self) -> bool:
        return self._wake is not None and not self._wake.done()

    def is_behind_own_lock(self) -> bool:
        return (file := HOLDS_THE_LOCK.get()) is not None and file == self._database

    def refuse_behind_own_lock(self) -> None:
        if self.is_behind_own_lock():
            raise NonRetryable(
                "This task's transaction holds the write lock of the runtime's own SQLite file, so this call could "
                "never commit, and no run that it waits for could move. Give a dispatch or a signal "
                "connection=Context.current().session, or keep the runtime in a file of its own."
            )

    def kick(self) -> None:
        wake = self._wake
        if wake is not None and not wake.done():
            wake.set_result(None)

    def halt(self, reason: IncompatibleDatabase) -> None:
        """Have `serve` raise this between two commits, and give it to every caller."""
        self.halted = reason
        self.kick()

    def submit(self, command: Command) -> None:
        if self._closed:
            _refuse(command, self.halted or NotRunning("The runtime has stopped."))
        else:
            self._waiting.append(command)
            self.kick()

    def call(
        self, run_id: int | None, function: Callable[Concatenate[Tx, P], R], *args: P.args, **_: P.kwargs
    ) -> asyncio.Future[R]:
        """Commit a command for a caller, who waits out a storage fault only so long. Cancelling does not stop it."""
        return self._promise(Command(function, args, run_id, None, time.monotonic() + PATIENCE))

    def call_with_retry(
        self, run_id: int | None, function: Callable[Concatenate[Tx, P], R], *args: P.args, **_: P.kwargs
    ) -> asyncio.Future[R]:
        """Commit a command however long the database is away."""
        return self._promise(Command(function, args, run_id))

    def _promise(self, command: Command) -> asyncio.Future[Any]:
        self.refuse_behind_own_lock()
        future = asyncio.get_running_loop().create_future()

        def resolve(done: Command) -> None:
            if future.done():
                return
            if done.error is None:
                future.set_result(done.result)
            else:
                future.set_exception(done.error)

        command.on_done = resolve
        self.submit(command)
        return future

    def _has_work(self) -> bool:
        """A worker's poller kicks the writer every round, so the review needs no timer."""
        if self._next_review <= (now := time.monotonic()):
            self._next_review = now + _REVIEW_EVERY
            self._waiting.append(Command(salvage.review, ()))
        return bool(self._waiting or self.halted) or self._host.has_due_work()

    def _overlaps(self) -> bool:
        """Whether to work in two halves. That costs twice the commits, so they must be quick and need no locks."""
        return self._store.is_server and self._was_quick and not (self._locked_batches or self._host.has_due_work())

    async def serve(self) -> None:
        waiting, self.task = self._waiting, asyncio.current_task()
        gathered = True
        try:
            while True:
                while not self._has_work():
                    self._wake = asyncio.get_running_loop().create_future()
                    await self._wake
                size = min(len(waiting), _LARGEST_BATCH)
                if gathered and size >= 2 * _HALF and self._overlaps():
                    size //= 2
                self._batch = [waiting.popleft() for _ in range(size)]
                self.committing = True
                await self._commit()
                self.committing = False
                # Handlers that were just started get to finish, so that their results share the next commit. Or else
                # there are two halves, and they run while the server commits the other.
                if gathered := not (len(waiting) >= _HALF and self._overlaps()):
                    await asyncio.sleep(0)
        finally:
            self._closed = True
            self._sidelines.close()
            for command in self._batch:
                _refuse(command, self.halted or OutcomeUnknown("The runtime stopped during the commit."))
            for command in waiting:
                _refuse(command, self.halted or NotRunning("The runtime stopped before the call was committed."))

    async def _commit(self) -> None:
        """Give every command in the batch its verdict."""
        runs, records = set(self._shared_runs), {POLICY.name, *self._shared_records}
        pause = 0.01
        conflicts = 0
        while True:
            if self.halted:
                raise self.halted
            if self._cache.damaged:
                self._cache.forget_damaged()
            tx = self._host.begin()
            due_work: list[Command] = []
            has_due_work = self._host.has_due_work()
            locked = has_due_work or self._locked_batches > 0
            try:
                if locked:
                    runs.update(command.run_id for command in self._batch if command.run_id)
                    await self._store.lock(runs, records)
                    due_work = await self._host.due_work(tx) if has_due_work else []
                    runs.update(command.run_id for command in due_work if command.run_id)
                    records.update(command.record for command in due_work if command.record)
                    await self._cache.refresh(tx, runs, records)
                await decide(tx, self._cache, self._batch, due_work, locked=locked)
                changes = journal.collect(tx)
                self._cache.omit_stored_definitions(changes)
                await self._write(changes)
                break
            except Exception as error:
                names = Sidelines.wanted_by(tx)
                journal.rollback(tx)
                touched = {run_id: run.version for run_id, run in tx.runs.items() if run.version}
                # What the core raises on a mix of stale and fresh rows says nothing about the command.
                fresh = locked and touched.keys() <= runs and tx.records.keys() <= records
                stale = isinstance(error, PartlyApplied) and not (fresh and await self._unmoved(tx, touched))
                await self._store.unlock()
                if has_due_work:
                    self._host.abandon()
                if isinstance(error, MissingKey):
                    self.halt(error)  # No command is at fault, so no run may be failed for it.
                elif stale or isinstance(error, Conflict):
                    self._locked_batches = _LOCKED_BATCHES
                    runs.update(touched)
                    records.update(tx.records)
                    if isinstance(error, Blocked):
                        self._batch = await self._sidelines.take_from(self._batch, dict(tx.new_keys), names)
                        records = {name for name in records if not name.startswith(UNIQUE.name)}
                    if (conflicts := conflicts + 1) > _CONFLICTS_IN_A_ROW:
                        fault = StoreUnavailable("Another transaction keeps holding rows that this one needs.")
                        pause = await self._wait_out(fault, pause)
                elif isinstance(error, StoreUnavailable):
                    pause = await self._wait_out(error, pause)
                elif not await self._isolate(error, due_work):
                    return
        if self._locked_batches:
            self._note_shared(tx, due_work)
        if self.fault:
            log.warning("The database is available again.")
            self.fault = None
        journal.confirm(tx, changes)
        for command in self._batch:
            if command.on_done:
                command.on_done(command)
        self._batch = []  # Freed before the next handlers are made, which spares the garbage collector a pass.
        self._host.publish(tx, changes)
        self._cache.committed(tx, changes, self._host.runs_in_use())

    async def _unmoved(self, tx: Tx, runs: dict[int, int]) -> bool:
        """Locks can be lost unnoticed, so even rows that were read under them may not belong together."""
        records = {name: record.version for name, record in tx.records.items()}
        try:
            await self._store.commit(Changes(checks=runs, record_checks=records))
        except (Conflict, StoreUnavailable):
            return False
        return True

    async def _isolate(self, error: Exception, due_work: list[Command]) -> bool:
        """Come closer to failing only the command at fault. Returns whether to go on with the batch."""
        if isinstance(error, PartlyApplied):
            self._reject(error.command, error.error)
            if error.command not in due_work:
                return True
            self._requeue(0)  # So that the failure of its run is committed before it is tried again.
            if not error.command.run_id:
                await asyncio.sleep(_LONGEST_PAUSE)
            return False
        if len(self._batch) > 1:  # The database refused something.
            self._requeue(len(self._batch) // 2)
        elif self._batch:
            self._reject(self._batch[0], error)
        else:
            log.error("Could not take up stored work; trying again.", exc_info=error)
            await asyncio.sleep(_LONGEST_PAUSE)
            return False
        return True

    def _note_shared(self, tx: Tx, due_work: list[Command]) -> None:
        """Parents, tree roots and limits are reached through other runs, so the next batch will want them too."""
        self._locked_batches -= 1
        reached = {run_id for run_id, run in tx.runs.items() if run.version}
        reached.difference_update(command.run_id for command in (*due_work, *self._batch))
        kept = _SHARED_KEPT if self._locked_batches else 0
        records = [name for name in tx.records if not name.startswith(UNIQUE.name)]  # A caller may come to hold one.
        self._shared_runs, self._shared_records = sorted(reached)[:kept], records[:kept]

    async def _write(self, changes: Changes) -> None:
        try:
            began = time.monotonic()
            await self._store.commit(encrypted(self._store.keys, changes))
            self._was_quick = time.monotonic() - began < _QUICK * len(self._batch)
        except OutcomeUnknown as unknown:
            pause = 0.01
            while True:
                try:
                    landed = await self._store.landed()
                    break
                except StoreUnavailable:
                    pause = await self._wait_out(unknown, pause)
            if not landed:
                raise StoreUnavailable(str(unknown)) from None

    async def _wait_out(self, fault: StoreUnavailable, pause: float) -> float:
        """Answer the callers whose patience has run out, and rest. Returns the next pause."""
        if not self.fault:
            log.warning("The database is unavailable; results are held until it is back. %s", fault)
        self.fault = fault
        now = time.monotonic()

        def keep(command: Command, kind: type[StoreUnavailable]) -> bool:
            if command.deadline is None or command.deadline > now:
                return True
            _refuse(command, kind(str(fault)))
            return False

        self._batch = [command for command in self._batch if keep(command, type(fault))]
        unsent = Locked if isinstance(fault, Locked) else StoreUnavailable
        kept = [command for command in self._waiting if keep(command, unsent)]
        self._waiting.clear()
        self._waiting.extend(kept)
        await asyncio.sleep(pause)
        return min(2 * pause, _LONGEST_PAUSE)

    def _requeue(self, keep: int) -> None:
        self._waiting.extendleft(reversed(self._batch[keep:]))
        del self._batch[keep:]

    def _reject(self, command: Command, error: Exception) -> None:
        """Fail one command. If no caller is there to hear of it, fail its run rather than leave it hanging."""
        if command in self._batch:
            self._batch.remove(command)
        if command.deadline is None:
            log.error("Could not advance workflow %s.", command.run_id, exc_info=error)
            if command.run_id and command.function is not control.break_down:
                message = storable(f"{type(error).__name__}: {error}")
                self._waiting.appendleft(Command(control.break_down, (command.run_id, message), command.run_id))
        _refuse(command, error)


def _refuse(command: Command, error: Exception) -> None:
    command.error = error
    if command.on_done:
        command.on_done(command)
