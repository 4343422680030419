"""The trace of a run whose dispatcher has none, so that its spans still belong together."""

from __future__ import annotations

from random import Random

_NO_SPAN = "1" * 16


def fresh(random: Random) -> str:
    """A W3C `traceparent` on which no sampler has ruled."""
    return f"00-{random.getrandbits(128):032x}-{_NO_SPAN}-01"


def is_fresh(stored: str) -> bool:
    return f"-{_NO_SPAN}-" in stored
