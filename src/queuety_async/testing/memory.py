"""The real engine, in memory, on a clock that the test moves."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import os
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from queuety_async.app import Queuety
from queuety_async.client.binding import also_on_class
from queuety_async.client.runs.info import WorkflowInfo
from queuety_async.definition.arguments import PERIOD, Duration, check, timestamp, total_seconds
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.definition.handlers import REGISTRY, Function, Handler, registered
from queuety_async.definition.parameters import Parameters, Typed
from queuety_async.definition.signature import Signature
from queuety_async.runtime.handlers.attempt import CURRENT
from queuety_async.testing.clock import Clock

_ANY_ARGUMENTS = ("state", "item or payload", "index or event")


class MemoryQueuety(Queuety):
    """A runtime for tests. Handlers run as usual, but its clock stands still until `advance` moves it.

    - `now`: where the clock starts, an aware datetime (default: the present, to the second).
    - `overrides`: stand-ins for handlers; see `override`.
    - `timeout`: the real seconds after which `result`, `wait_for_status` and `advance` raise rather than hang the test.
    - `database` and all other options are those of `Queuety`.
    """

    _for_tests = True

    def __init__(
        self,
        database: str | os.PathLike[str] = ":memory:",
        *,
        deps: Any = None,
        now: datetime | None = None,
        overrides: Mapping[Any, Function] | None = None,
        timeout: Duration = 30,
        **options: Any,
    ) -> None:
        super().__init__(database, deps=deps, **{"shutdown_grace": 0, **options})
        present = float(int(time.time()))
        self._timeout = check(PERIOD, timeout, "timeout")
        self._clock = self._settings.clock = Clock(present if now is None else timestamp(now, "now", present))
        self._settings.verify_replay = True
        self._settings.joins_transactions = database != ":memory:"
        for original, stand_in in (overrides or {}).items():
            self.override(original, stand_in)

    @property
    def now(self) -> datetime:
        """The time by this runtime's clock, in UTC."""
        return datetime.fromtimestamp(self._clock.now, UTC)

    def override(self, handler: Function | str, stand_in: Function) -> None:
        """Have this runtime call `stand_in`, any function or mock, in place of a handler given as itself or by name.

        The handler's cost, retries, limits and middleware still apply.
        """
        original = _find(handler)
        if not callable(stand_in):
            raise TypeError(f"An override is a function, as in `lambda state: {{...}}`, not {stand_in!r}.")
        if isinstance(signature := copy.copy(original.signature), Parameters):
            signature.is_async = inspect.iscoroutinefunction(stand_in)
        else:
            signature = Signature(stand_in, {})
        replaced = dataclasses.replace(original, function=stand_in, transaction=None, signature=signature, modules=())
        self._settings.overrides = {**self._settings.overrides, original.call.handler: replaced}

    async def advance(
        self, seconds: Duration = 0, minutes: float = 0, hours: float = 0, days: float = 0, *, patience: Duration = 2
    ) -> None:
        """Move the clock, stopping at each time that something falls due until all the work it causes is done.

        With no duration it only lets the work in hand finish. A handler that has not returned after
        `patience` real seconds is left running while the clock moves on, so timeouts and deadlines reach it.
        """
        if CURRENT.get() is not None:
            raise RuntimeError("advance() waits for handlers, so call it from the test and not from a handler.")
        length = total_seconds(seconds, minutes, hours, days)
        await self._clock.advance(self._engine, length, check(PERIOD, patience, "patience"), self._timeout)

    @also_on_class
    async def result(self, workflow_id: int, *, timeout: Duration | None = None) -> dict[str, Any]:
        """Like `Queuety.result`, but a test that forgot to move the clock fails instead of hanging."""
        with self._bounded(timeout) as seconds:
            return await super().result(workflow_id, timeout=seconds)

    @also_on_class
    async def wait_for_status(
        self, workflow_id: int, *statuses: WorkflowStatus | str, timeout: Duration | None = None
    ) -> WorkflowInfo:
        """Like `Queuety.wait_for_status`, with the same bound as `result`."""
        with self._bounded(timeout) as seconds:
            return await super().wait_for_status(workflow_id, *statuses, timeout=seconds)

    @also_on_class
    async def _returned(self, workflow_id: int, typed: Typed | None, timeout: Duration | None) -> Any:
        with self._bounded(timeout) as seconds:
            return await super()._returned(workflow_id, typed, seconds)

    @contextlib.contextmanager
    def _bounded(self, timeout: Duration | None) -> Iterator[Duration | None]:
        try:
            yield self._timeout if timeout is None and CURRENT.get() is None else timeout
        except TimeoutError as error:
            error.add_note("This runtime's clock stands still. Timers and retries need `await q.advance(...)`.")
            raise


def _find(handler: Function | str) -> Handler:
    if not isinstance(handler, str):
        return registered(handler, _ANY_ARGUMENTS)
    if handler not in REGISTRY:
        raise ValueError(f"There is no handler named {handler!r} to override. Import the module that defines it first.")
    return REGISTRY[handler]
