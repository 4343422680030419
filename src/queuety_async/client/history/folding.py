"""Working something out from a run's whole journal, and later from only the entries that it has gained."""

from __future__ import annotations

from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from queuety_async.client.history import past
from queuety_async.core.model.events import Event
from queuety_async.core.model.run import Run
from queuety_async.runtime.engine import Engine

_KEPT = 16


class Fold:
    def __init__(self, first: int) -> None:
        self.next = first

    def take(self, seq: int, events: list[Event]) -> None:
        """Called once for each entry, in order."""
        raise NotImplementedError


F = TypeVar("F", bound=Fold)

_LATEST: WeakKeyDictionary[Engine, dict[object, Fold]] = WeakKeyDictionary()


async def folded(engine: Engine, run: Run, kind: type[F], first: int = 1) -> F:
    """The fold of the entries from `first` on. A journal only grows, so a page that is watched reads each once."""
    latest, key = _LATEST.setdefault(engine, {}), (run.id, run.created_at, kind, first)
    fold = latest[key] = latest.pop(key) if key in latest else kind(first)
    if len(latest) > _KEPT:
        del latest[next(iter(latest))]
    async for seq, entry in engine.reader.entries(run.id, fold.next, run.version):
        if seq == fold.next:  # Another caller may be reading too.
            fold.take(seq, past.decoded(run.id, entry))
            fold.next += 1
    return cast(F, fold)
