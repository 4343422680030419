"""The trace of a run whose dispatcher has none, so that its spans still belong together."""

from __future__ import annotations

from random import Random


def fresh(random: Random) -> str:
    """A sampled W3C `traceparent`."""
    return f"00-{random.getrandbits(128):032x}-{'1' * 16}-01"
