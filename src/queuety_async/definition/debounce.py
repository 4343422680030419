"""The `debounce` option of a dispatch."""

from __future__ import annotations

from dataclasses import dataclass

from queuety_async.definition.arguments import SECONDS, Duration, check, optional_seconds
from queuety_async.definition.tags import Key, key_text


@dataclass(frozen=True, init=False)
class Debounce:
    """Make one run of many calls: it starts once `seconds` have passed with no call, and has the latest payload.

    With `max_wait`, it starts that long after the first call at the latest. A call that comes once the run has begun
    makes another, which starts after it. Calls count together only if they have the same `key`, target, tags, budgets,
    limits and fairness key.
    """

    key: str
    seconds: float
    max_wait: float | None

    def __init__(self, key: Key, seconds: Duration, max_wait: Duration | None = None) -> None:
        object.__setattr__(self, "key", key_text(key, "debounce key"))
        object.__setattr__(self, "seconds", check(SECONDS, seconds, "seconds"))
        object.__setattr__(self, "max_wait", optional_seconds(max_wait, "max_wait"))
