"""One module for each kind of step. Importing a module registers its kind."""

from queuety_async.core.steps import (
    batch,
    delay,
    for_each,
    gate,
    machine,
    nested,
    parallel,
    repeat,
    start,
    then,
    wait_runs,
    wait_signals,
)

__all__ = [
    "batch",
    "delay",
    "for_each",
    "gate",
    "machine",
    "nested",
    "parallel",
    "repeat",
    "start",
    "then",
    "wait_runs",
    "wait_signals",
]
