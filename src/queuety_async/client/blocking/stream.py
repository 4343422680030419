"""`SyncStream`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Self, cast

from typing_extensions import TypeVar

from queuety_async.client.blocking import calls
from queuety_async.client.streams.chunks import Chunk
from queuety_async.client.streams.reader import Stream

R = TypeVar("R")


class SyncStream:
    """An iterator of `Chunk`. As a `with` block, it checks the run and the cursor on entry."""

    def __init__(self, runtime: Any, workflow_id: int, after: str | None, **options: bool) -> None:
        self._runtime, self._id, self._after, self._options = runtime, workflow_id, after, options
        self._stream: Stream | None = None
        self._engine: object = None
        self._closed = False
        self.finished = False
        """Whether the run had finished when the block was entered, so that reading will not wait for it."""

    def _opened(self, runtime: Any) -> Stream:
        if self._stream is None or self._engine is not runtime._started:
            self._engine = runtime._started
            self._stream = cast(Stream, runtime.stream(self._id, self._after, **self._options))
        return self._stream

    def _wait(self, work: Callable[[Stream], Awaitable[R]]) -> R:
        calls.refuse_on_loop("q.stream")
        try:
            return calls.call(self._runtime, lambda q: work(self._opened(q)), only_waits=True)
        except BaseException:
            self._stream = None  # Its generator has ended. The next read goes on from the cursor.
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        chunk = None if self._closed else self._wait(lambda stream: anext(stream, None))
        if chunk is None:
            self.close()
            raise StopIteration
        self._after = chunk.cursor
        return chunk

    def close(self) -> None:
        self._closed, self._stream = True, None  # asyncio closes the generator on its own loop.

    def __enter__(self) -> Self:
        self.finished = self._wait(Stream.__aenter__).finished
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
