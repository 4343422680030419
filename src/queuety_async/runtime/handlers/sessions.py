"""The application's sessions, async or blocking, as one thing to await. And clearing the receipts that they hold."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio.to_thread

from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.handlers.threads import in_thread
from queuety_async.runtime.process import Process
from queuety_async.store import receipts

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("queuety_async")

_SWEEP_EVERY = 600.0
_STRANGERS_KEPT = 30 * 86400
"""Seconds. A receipt whose run is not here may belong to another runtime, which has yet to resume that run."""
_LAST_CLEARING = 2.0


class Session:
    def __init__(self, theirs: Any, in_a_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self.theirs = theirs
        self._in_a_thread = in_a_thread
        self.holds_our_lock = False

    async def run(self, function: Callable[Concatenate[Any, P], T], *args: P.args, **_: P.kwargs) -> T:
        result: T
        if hasattr(self.theirs, "run_sync"):
            result = await self.theirs.run_sync(function, *args)
        else:
            result = await self._in_a_thread(functools.partial(function, self.theirs, *args))
        return result


class Sessions:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._turns: dict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)
        """SQLite has one writer, and its own waiting is unfair and gives up after a few seconds."""
        self._to_clear: dict[Any, set[str]] = defaultdict(set)
        self._next_sweep: dict[Any, float] = defaultdict(float)
        self._clearing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def _in_a_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        return anyio.to_thread.run_sync(function, limiter=self._process.threads)

    def _spawn(self, coroutine: Any) -> asyncio.Task[None]:
        self._tasks.add(task := self._process.loop.create_task(coroutine, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task

    @contextlib.asynccontextmanager
    async def writing(self, maker: Any, attempt: Attempt | None = None) -> AsyncIterator[Session]:
        """A session in a transaction, which is rolled back at the end unless it has been committed."""
        theirs = maker()
        session = Session(theirs, functools.partial(in_thread, attempt) if attempt else self._in_a_thread)
        engine = theirs.get_bind()
        turn = self._turns[engine] if engine.dialect.name == "sqlite" else None

        async def close() -> None:
            try:
                if attempt and attempt.threads:  # One that has outlived the timeout is still using it.
                    await asyncio.wait(attempt.threads)
                await Session(theirs, self._in_a_thread).run(lambda each: each.close())
            except Exception as error:
                log.warning("Could not close a task's session: %s.", type(error).__name__)
            finally:
                if turn:
                    turn.release()

        if turn:
            await turn.acquire()
        try:
            session.holds_our_lock = await session.run(receipts.begin, self._process.settings.identity)
            yield session
        finally:
            closing = self._spawn(close())
            if not (attempt and attempt.threads):
                await asyncio.shield(closing)

    def clear_soon(self, maker: Any, keys: Collection[str]) -> None:
        """Their results are stored. Those that a crash has left behind are looked for now and then."""
        self._to_clear[maker].update(keys)
        if self._clearing is None or self._clearing.done():
            self._clearing = self._spawn(self._clear())

    async def _clear(self) -> None:
        while self._to_clear:
            maker, keys = self._to_clear.popitem()
            try:
                if sweeping := self._next_sweep[maker] <= time.monotonic():
                    self._next_sweep[maker] = time.monotonic() + _SWEEP_EVERY
                if keys or sweeping:
                    async with self.writing(maker) as session:
                        await session.run(receipts.clear, keys | await self._left_behind(session) if sweeping else keys)
            except Exception as error:
                log.warning(
                    "Could not clear the receipts of finished tasks, which is tried later: %s.", type(error).__name__
                )

    async def _left_behind(self, session: Session) -> set[str]:
        """A run that has failed keeps its receipts, for a retry."""
        rows = await session.run(receipts.listed)
        runs = await self._process.reader.runs({row[1] for row in rows}, {}, data=False)
        unneeded = set()
        for key, run_id, written_at in rows:
            if (run := runs.get(run_id)) and key.startswith(run.key_prefix):
                if run.finished and run.outcome != "failed":
                    unneeded.add(key)
            elif written_at < time.time() - _STRANGERS_KEPT:
                unneeded.add(key)
        return unneeded

    async def finish(self) -> None:
        if self._tasks:
            for task in (await asyncio.wait(self._tasks, timeout=_LAST_CLEARING))[1]:
                task.cancel()
