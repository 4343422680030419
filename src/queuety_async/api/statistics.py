"""Counts and summaries over many runs."""

from __future__ import annotations

from queuety_async.api.dispatching import Dispatching
from queuety_async.api.inspecting import Inspecting
from queuety_async.api.steering import Steering


class Statistics(Dispatching, Inspecting, Steering):
    pass
