"""A thread that notices when the event loop is blocked, and names the handler that is blocking it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from queuety_async.runtime.engine import Engine

log = logging.getLogger("queuety_async")


class Watchdog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._patience = min(0.5, engine.settings.lease / 4)
        self._stop = threading.Event()
        self._answered = threading.Event()
        threading.Thread(target=self._watch, name="queuety-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _still_running(self, task: object) -> bool:
        """A loop that is late because of many short handlers is not the fault of the one that happens to be on."""
        return not self._answered.wait(self._patience / 4) and asyncio.current_task(self._engine.loop) is task

    def _watch(self) -> None:
        engine = self._engine
        with contextlib.suppress(RuntimeError):  # The loop was closed without a `stop`.
            while not self._stop.is_set():
                self._answered.clear()
                engine.loop.call_soon_threadsafe(self._answered.set)
                warned = False
                while (
                    not self._stop.wait(self._patience) and not self._answered.is_set() and not engine.loop.is_closed()
                ):
                    task = asyncio.current_task(engine.loop)
                    if task is not engine.writer_task:
                        engine.store.stalled()
                    attempt = engine.executor.coroutines.get(task) if task and not warned else None
                    if attempt and self._still_running(task):
                        warned = True
                        log.warning(
                            "Step %r of workflow %d is blocking the event loop. Await its I/O, or make "
                            "handler %r a plain def so that it runs in a thread.",
                            attempt.step_name,
                            attempt.claim.run,
                            attempt.call.handler,
                        )
