"""A runtime's options, already checked."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from queuety_async.definition.handlers import Handler, Middleware
from queuety_async.values import Capacity


@dataclass(slots=True)
class Settings:
    worker: bool
    concurrency: int
    queues: frozenset[str] | None
    deps: Any
    lease: float
    shutdown_grace: float
    retention: Mapping[str, float] | None
    """The seconds for which runs are kept, by outcome."""
    capacity: Capacity
    create: bool
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None
    middleware: tuple[Middleware, ...] = ()
    processes: int | None = None
    process_memory: int | None = None
    context: contextvars.Context = field(default_factory=contextvars.Context)
    """The program's context variables, as they were at the start. Never entered: users of it take a copy."""
    identity: str | None = None
    """Which database it uses, unless that is in memory."""
    clock: Callable[[], float] = time.time
    overrides: Mapping[str, Handler] = field(default_factory=dict)
    """Stand-ins for registered handlers, by name."""
    verify_replay: bool = False
    """Replay each workflow function from its start, and raise where that differs."""
    commit_dispatch: Callable[..., Awaitable[list[int]]] | None = None
    """A stand-in for the commit of new runs."""
    joins_transactions: bool = True
    """Off for a test's database in memory, to which no `connection=` could lead."""
    _followed: Callable[[], float] = time.time

    def shares_database(self, other: Settings) -> bool:
        return other is self or (self.identity is not None and other.identity == self.identity)

    def follow(self, clock: Callable[[], float]) -> None:
        """Go by a store's clock, unless this runtime was given its own."""
        if self.clock is self._followed:
            self.clock = self._followed = clock
