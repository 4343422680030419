"""Deleting ended runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from queuety_async.runtime.engine import Engine


async def serve(engine: Engine) -> None:
    """Runs for the life of a worker that has `retention`."""
    raise NotImplementedError
