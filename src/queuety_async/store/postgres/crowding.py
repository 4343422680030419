"""How much longer a round trip takes while many threads of this process compute in Python.

Every read or write of a socket gives up the GIL, and then waits while the computing threads have their turns:
about half a second, among a hundred. That delay is no sign of a silent server or of a dead worker.
"""

from __future__ import annotations

import sys
import threading
import time

_TURNS = 40
"""A round trip over TLS waits for the GIL about a dozen times, and the length of each wait is a matter of luck."""
_LUCK = 10
"""How much shorter than usual the measured wait may have been."""

_round_trip = 0.0
_until = 0.0


def note(late: float) -> None:
    """A thread woke this many seconds late. The number of threads bounds how much of that the GIL explains."""
    global _round_trip, _until
    needed = _TURNS * min(_LUCK * late, threading.active_count() * sys.getswitchinterval())
    if needed >= round_trip():
        _round_trip, _until = needed, time.monotonic() + needed


def round_trip() -> float:
    """Seconds that one round trip may need at present. Next to nothing in a process that is not crowded."""
    return _round_trip if time.monotonic() < _until else 0.0
