"""All that a caller or a worker can ask.

A command is a function `command(tx, ...)` that changes runs and records through a `Tx`. It asks for all it
needs (which may raise `Missing`) and refuses (by raising) before it changes anything.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from queuety_async.core.lifecycle import deliveries, endings
from queuety_async.core.model.tx import Failure, Tx


def execute(tx: Tx, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run one command or follow-up."""
    try:
        return function(tx, *args)
    except Failure as failure:
        endings.fail(tx, failure.run, failure.kind, failure.message)
        return None
    finally:
        while tx.alerts:
            deliveries.alert(tx, *tx.alerts.pop(0))
