"""Test workflows on the real engine without waiting for time to pass, or record what code dispatches."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["Dispatch", "FakeQueuety", "MemoryQueuety", "running"]

if TYPE_CHECKING:
    from queuety_async.testing.fake import Dispatch, FakeQueuety
    from queuety_async.testing.memory import MemoryQueuety
    from queuety_async.testing.threaded import running
else:
    # Every pytest run imports this package for its plugin, so the engine is loaded on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"MemoryQueuety": "memory", "running": "threaded"}.get(name, "fake")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
