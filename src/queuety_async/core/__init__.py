"""Every decision about a run, with no `await`, SQL or clock.

Each package imports only those before it: `model`, `spending`, `waiting`, `lifecycle`, `steps`, `commands`.
"""

from queuety_async.core import steps

__all__ = ["steps"]
