"""Counting the attempts and charges that this process commits, and folding them into the roll-ups now and then."""

from __future__ import annotations

import asyncio
from bisect import bisect
from collections import defaultdict
from itertools import pairwise
from math import sqrt

from queuety_async.core.commands import metrics
from queuety_async.core.commands.metrics import ACTIVITY, COST, DURATIONS, FAILED, OK, RINGS, Counts
from queuety_async.core.model.events import Attempted, Charged
from queuety_async.core.model.tx import Tx
from queuety_async.store.cache import Cache
from queuety_async.store.deciding import Command
from queuety_async.store.writer import Writer

_EVERY = 5.0
"""Real seconds between flushes, whatever the runtime's clock says."""
_FINEST = RINGS[0].width
_CLASSES = [*DURATIONS]
_EDGES = [sqrt(low * high) for low, high in pairwise(DURATIONS.values())]
_COUNTED_AS = {"ok": OK, "failed": FAILED, "crashed": FAILED}


class ActivityCounter:
    def __init__(self, writer: Writer, cache: Cache) -> None:
        self._writer = writer
        self._cache = cache
        self._pending: defaultdict[int, defaultdict[str, Counts]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(int))
        )
        self._last: Command | None = None
        self.stored = asyncio.Event()
        """Set while no flush waits for its commit."""
        self.stored.set()

    def committed(self, tx: Tx) -> None:
        """Count a commit's events. This runs for every step, so it calls nothing that it can do in line."""
        now = tx.now
        handlers = self._pending[int(now // _FINEST)]
        for run in tx.runs.values():
            for event in run.events:
                if type(event) is Attempted:
                    if outcome := _COUNTED_AS.get(event.outcome):
                        counts = handlers[event.handler]
                        counts[outcome] += 1
                        if event.started_at is not None:
                            counts[_CLASSES[bisect(_EDGES, now - event.started_at)]] += 1
                        if event.cost_units:
                            counts[COST] += event.cost_units
                elif type(event) is Charged and event.cost_units:
                    handlers[event.handler][COST] += event.cost_units

    def flush(self) -> None:
        """Hand what has been counted to the writer's next commit, which holds it through an outage."""
        counted = {interval: handlers for interval, handlers in self._pending.items() if handlers}
        self._pending.clear()
        if not counted:
            return
        if self.stored.is_set():
            # Other workers have added to these since. Deciding on old copies would make the whole batch conflict.
            for name in [name for name in self._cache.records if name.startswith(ACTIVITY.name)]:
                del self._cache.records[name]
        self.stored.clear()
        self._last = Command(metrics.fold, (counted,), on_done=self._done)
        self._writer.submit(self._last)

    def _done(self, command: Command) -> None:
        if command is self._last:
            self._last = None
            self.stored.set()

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_EVERY)
            self.flush()
