"""A runtime for tests that are not async."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import anyio.from_thread

from queuety_async.app import Queuety
from queuety_async.sync import SyncQueuety


@contextlib.contextmanager
def running(runtime: Queuety) -> Iterator[Any]:
    """Start a runtime on a thread of its own, and give its methods, such as `advance`, as a `SyncQueuety` does.

    While a `MemoryQueuety` or a `FakeQueuety` runs, `dispatch_sync` goes to it.
    """
    with anyio.from_thread.start_blocking_portal() as portal, portal.wrap_async_context_manager(runtime):
        yield SyncQueuety(runtime)
