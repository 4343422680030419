"""A client on an event loop and a thread of its own. It opens at the first call, and closes before a fork.

A forked child must not inherit an open SQLite connection, and cannot use an inherited loop or socket.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from queuety_async.runtime.handlers.concurrency import IN_THREAD
from queuety_async.store.calling_thread import CallingThread

T = TypeVar("T")

_LAST_CALLS = 15.0
"""Seconds that closing waits for calls in flight. If one takes longer, the client stays open."""


class Displaced(Exception):
    """The client closed under a call that only waits, which can be made again."""


class _Session:
    """From opening to closing."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._calls: set[asyncio.Task[Any]] = set()
        self._waits: set[asyncio.Task[Any]] = set()
        self._starting: asyncio.Task[None] | None = None
        self._closing = False
        self.loop = asyncio.new_event_loop()
        self._ended = asyncio.Event()
        # A daemon, as its own threads then are, or the interpreter would wait for them before `atexit` closes them.
        self.thread = threading.Thread(target=self._run, name="queuety-client", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._ended.wait(), context=contextvars.Context())

    async def call(self, work: Callable[[Any], Awaitable[T]], only_waits: bool) -> T:
        IN_THREAD.set(False)  # The caller may be a handler of another runtime.
        task, tasks = asyncio.current_task(), self._waits if only_waits else self._calls
        assert task
        tasks.add(task)
        try:
            if self._starting is None or (self._starting.done() and not self._is_started()):
                self._starting = self.loop.create_task(self._runtime.start(), context=contextvars.Context())
            if not self._starting.done():
                await asyncio.shield(self._starting)
            return await work(self._runtime)
        except asyncio.CancelledError:
            if only_waits and self._closing:
                raise Displaced from None
            raise
        finally:
            tasks.discard(task)

    def _is_started(self) -> bool:
        return self._runtime._started is not None and not self._runtime._started.closed

    async def _stop(self) -> bool:
        writes = {*self._calls, *filter(None, [self._starting])}
        if writes and (await asyncio.wait(writes, timeout=_LAST_CALLS))[1]:
            return False
        self._closing = True
        for task in self._waits:
            task.cancel()
        await asyncio.gather(*self._waits, return_exceptions=True)
        await self._runtime.stop()
        return True

    def close(self) -> bool:
        if threading.current_thread() is self.thread:
            return False
        if stopped := asyncio.run_coroutine_threadsafe(self._stop(), self.loop).result():
            self.loop.call_soon_threadsafe(self._ended.set)
            self.thread.join()
        return stopped


class Portal:
    """Shared by all blocking clients with one database and equal options, so making one for each request is free."""

    def __init__(self, runtime: Any) -> None:
        self.runtime = runtime
        self._session: _Session | None = None
        runtime._portal = self

    def call(self, work: Callable[[Any], Awaitable[T]], only_waits: bool) -> T:
        thread = CallingThread()
        with _gate:
            if (session := self._session) is None:
                session = self._session = _Session(self.runtime)
                _OPEN.add(self)
                IN_USE.add(self)
            call = thread.submit(session.loop, session.call(work, only_waits))
        return thread.wait(session.loop, call)

    def close(self, *, forget: bool = False) -> None:
        with _gate:
            if self._session and self._session.close():
                self._session = None
                _OPEN.discard(self)
            if forget:
                IN_USE.discard(self)

    def disown(self) -> None:
        """In a forked child. Collecting what the parent left open would unregister its sockets there too."""
        _INHERITED.append((self._session, self.runtime._started))
        self._session = self.runtime._started = None


_SHARED: weakref.WeakValueDictionary[Hashable, Portal] = weakref.WeakValueDictionary()
IN_USE: set[Portal] = set()
"""Those that `dispatch_sync` chooses from."""
_OPEN: set[Portal] = set()
_INHERITED: list[object] = []
_gate = threading.RLock()
"""Held to begin a call, and from closing until the fork is over."""


def portal_for(runtime: Any, key: Hashable) -> Portal:
    with _gate:
        IN_USE.add(portal := _SHARED.setdefault(key, Portal(runtime)))
        return portal


@atexit.register
def _close_all() -> None:
    for portal in [*_OPEN]:
        portal.close()


def _before_fork() -> None:
    _gate.acquire()
    for portal in [*_OPEN]:
        if portal.runtime._settings.identity:  # Closing a database in memory would lose it.
            portal.close()


def _in_child() -> None:
    global _gate
    _gate = threading.RLock()
    while _OPEN:
        _OPEN.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_in_child)
