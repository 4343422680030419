"""A durable workflow runtime that lives inside an asyncio program."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from queuety_async.public import *  # noqa: F403
else:
    # Loaded on first use, so that `queuety --help` and the pytest plugin do not pay for the engine.
    def __getattr__(name: str) -> object:
        if name[0].isupper() or name in ("__all__", "durable", "handler", "is_handler", "task", "usd", "workflow"):
            public = importlib.import_module("queuety_async.public")
            globals().update({each: getattr(public, each) for each in public.__all__}, __all__=public.__all__)
        if name not in globals():
            raise AttributeError(f"module 'queuety_async' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
