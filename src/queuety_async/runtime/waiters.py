"""Callers waiting for a run to reach some state. They are futures; the rows are the truth."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from queuety_async.core.model.run import Run
from queuety_async.errors import ReplayDiverged, WorkflowNotFound

T = TypeVar("T")


class Waiters:
    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self.by_run: dict[int, dict[asyncio.Future[Any], Callable[[Run], Any]]] = {}
        self.versions: dict[int, int] = {}
        """The version of each run that its waiters have been shown."""

    def add(self, run_id: int, look: Callable[[Run], T | None]) -> asyncio.Future[T]:
        """`look` sees each version this process learns of. Its first value but `None`, or its error, ends the wait."""
        future = asyncio.get_running_loop().create_future()
        self.by_run.setdefault(run_id, {})[future] = look
        return future

    def remove(self, run_id: int, future: asyncio.Future[Any]) -> None:
        waiting = self.by_run[run_id]
        del waiting[future]
        if not waiting:
            del self.by_run[run_id]
            self.versions.pop(run_id, None)

    def show(self, run: Run | None, run_id: int) -> None:
        self.versions[run_id] = run.version if run else 0
        for future, look in self.by_run[run_id].items():
            if future.done():
                continue
            try:
                if run is None:
                    raise WorkflowNotFound(run_id)
                if self._strict and run.body and run.body.stalled:
                    raise ReplayDiverged(run.body.stalled)
                if (value := look(run)) is not None:
                    future.set_result(value)
            except Exception as error:
                future.set_exception(error)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        for waiting in self.by_run.values():
            for future in waiting:
                if not future.done():
                    future.set_exception(error())
