"""`SyncRun`: a `Run` for code that blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from queuety_async.client.blocking import calls
from queuety_async.client.blocking.methods import Blocking, also_blocks
from queuety_async.client.blocking.stream import SyncStream
from queuety_async.client.functions.run import Run
from queuety_async.definition.arguments import Duration
from queuety_async.definition.parameters import Typed
from queuety_async.errors import KeyConflict

T = TypeVar("T", default=Any, covariant=True)


class SyncRun(int, Blocking, Generic[T]):
    """`Run` with methods that block. It too is an `int`."""

    _typed: Typed | None
    _written = "run"

    def __new__(cls, workflow_id: int, runtime: Any = None, result: Typed | None = None) -> SyncRun[T]:
        run = super().__new__(cls, workflow_id)
        run._runtime, run._typed = runtime, result
        return run

    def _counterpart(self, runtime: Any) -> Run[T]:
        return Run(self.id, runtime, self._typed)

    def __repr__(self) -> str:
        return f"SyncRun({self.id})"

    __str__ = int.__repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return SyncRun, (self.id,)

    @property
    def id(self) -> int:
        return int(self)

    def result(self, timeout: Duration | None = None) -> T:
        """Wait for what the run returned, as `Run.result` does."""
        return cast(T, self._call("result", timeout=timeout))

    def value(self, key: str, timeout: Duration | None = None) -> Any:
        """Wait for a published value, as `Run.value` does."""
        return self._call("value", key, timeout=timeout)

    status = also_blocks(Run.status)
    signal = also_blocks(Run.signal)
    cancel = also_blocks(Run.cancel)

    def stream(self, after: str | None = None, *, descendants: bool = False, events: bool = False) -> SyncStream:
        """What the run emits."""
        runtime = self._runtime or calls.default_runtime()
        return SyncStream(runtime, self.id, after, descendants=descendants, events=events)


@contextlib.contextmanager
def blocking_conflicts(runtime: Any) -> Iterator[None]:
    try:
        yield
    except KeyConflict as conflict:
        conflict.run = SyncRun(conflict.workflow_id, runtime)
        raise
