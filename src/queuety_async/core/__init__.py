"""Every decision about a run, with no `await`, SQL or clock.

A command is a function `command(tx, ...)` that changes runs and records through a `Tx`. It asks for all it
needs (which may raise `Missing`) and refuses (by raising) before it changes anything.
"""

from queuety_async.core import steps

__all__ = ["steps"]
