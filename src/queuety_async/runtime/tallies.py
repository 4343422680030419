"""Counting the attempts and charges that this process commits, and folding them into the roll-ups now and then."""

from __future__ import annotations

import asyncio
from bisect import bisect
from collections import defaultdict
from itertools import pairwise
from math import sqrt

from queuety_async.core import rollups
from queuety_async.core.events import FIELDS
from queuety_async.core.rollups import COST, DURATIONS, FAILED, OK, Counts
from queuety_async.core.tx import Tx
from queuety_async.store.cache import Cache
from queuety_async.store.deciding import Command
from queuety_async.store.writer import Writer

_EVERY = 5.0
"""Real seconds between flushes, whatever the runtime's clock says."""
_FINEST = rollups.RINGS[0].width
_CLASSES = [*DURATIONS]
_EDGES = [sqrt(low * high) for low, high in pairwise(DURATIONS.values())]
_HANDLER, _STARTED, _OUTCOME, _PAID = (
    3 + FIELDS["attempt"].index(name) for name in ("handler", "started_at", "outcome", "cost_units")
)
_CHARGER, _CHARGED = (3 + FIELDS["charge"].index(name) for name in ("handler", "cost_units"))
_COUNTED_AS = {"ok": OK, "failed": FAILED, "crashed": FAILED}


class Tallies:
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
                kind = event[0]
                if kind == "attempt":
                    if outcome := _COUNTED_AS.get(event[_OUTCOME]):
                        counts = handlers[event[_HANDLER]]
                        counts[outcome] += 1
                        if (started := event[_STARTED]) is not None:
                            counts[_CLASSES[bisect(_EDGES, now - started)]] += 1
                        if paid := event[_PAID]:
                            counts[COST] += paid
                elif kind == "charge" and event[_CHARGED]:
                    handlers[event[_CHARGER]][COST] += event[_CHARGED]

    def flush(self) -> None:
        """Hand what has been counted to the writer's next commit, which holds it through an outage."""
        tallies = {interval: handlers for interval, handlers in self._pending.items() if handlers}
        self._pending.clear()
        if not tallies:
            return
        if self.stored.is_set():
            # Other workers have added to these since. Deciding on old copies would make the whole batch conflict.
            for name in [name for name in self._cache.records if name.startswith(rollups.PREFIX)]:
                del self._cache.records[name]
        self.stored.clear()
        self._last = Command(rollups.fold, (tallies,), on_done=self._done)
        self._writer.submit(self._last)

    def _done(self, command: Command) -> None:
        if command is self._last:
            self._last = None
            self.stored.set()

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_EVERY)
            self.flush()
