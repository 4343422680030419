"""A run's past, and starting again from it."""

from __future__ import annotations

from queuety_async.api.dispatching import Dispatching
from queuety_async.api.inspecting import Inspecting
from queuety_async.api.steering import Steering


class History(Dispatching, Inspecting, Steering):
    pass
