"""A thread that notices when the event loop is blocked, and names the handler that is blocking it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import threading
from collections.abc import Mapping

from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.runtime.functions.matching import place_of
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.process import Process

log = logging.getLogger("queuety_async")


class Watchdog:
    def __init__(self, process: Process, coroutines: Mapping[asyncio.Task[None], Attempt], bodies: Bodies) -> None:
        self._bodies = bodies
        self._thread = threading.get_ident()
        self._coroutines = coroutines
        self._process = process
        self._patience = min(0.5, process.settings.lease / 4)
        self._stop = threading.Event()
        self._answered = threading.Event()
        threading.Thread(target=self._watch, name="queuety-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _still_running(self, task: object) -> bool:
        """A loop that is late because of many short handlers is not the fault of the one that happens to be on."""
        return not self._answered.wait(self._patience / 4) and asyncio.current_task(self._process.loop) is task

    def _watch(self) -> None:
        process = self._process
        with contextlib.suppress(RuntimeError):  # The loop was closed without a `stop`.
            while not self._stop.is_set():
                self._answered.clear()
                process.loop.call_soon_threadsafe(self._answered.set)
                warned = False
                while (
                    not self._stop.wait(self._patience) and not self._answered.is_set() and not process.loop.is_closed()
                ):
                    task = asyncio.current_task(process.loop)
                    if task is not process.writer.task:
                        process.store.stalled()
                    warned = warned or self._name_the_cause(task)

    def _name_the_cause(self, task: asyncio.Task[None] | None) -> bool:
        if (body := self._bodies.running) and (frame := sys._current_frames().get(self._thread)):
            log.warning(
                "Workflow %d is blocking the event loop at %s. Move I/O and long computations into a task.",
                *(body.run_id, place_of(frame)),
            )
            return True
        attempt = self._coroutines.get(task) if task else None
        if not attempt or attempt.task.role == "turn" or not self._still_running(task):
            return False
        log.warning(
            "Step %r of workflow %d is blocking the event loop. Await its I/O, or make "
            "handler %r a plain def so that it runs in a thread.",
            *(attempt.step_name, attempt.claim.run, attempt.call.handler),
        )
        return True
