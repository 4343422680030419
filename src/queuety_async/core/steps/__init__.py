"""One module for each kind of step. Importing a module registers its kind."""

from queuety_async.core.steps import (  # noqa: F401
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
from queuety_async.core.steps.function import kind  # noqa: F401
