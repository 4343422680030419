"""An event loop whose time jumps, and whose threads only seem to take time."""

import asyncio
import contextvars
from types import SimpleNamespace

from faults.verdicts import Broken

EPOCH = 1_800_000_000.0
_MOST_TURNS = 300_000


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._turns = 0
        self._selector = SimpleNamespace(select=self._jump)

    def _jump(self, seconds):
        self._turns += 1
        if seconds is None or self._turns == _MOST_TURNS:
            raise Broken("Everything waits for ever." if seconds is None else "Something spins.")
        self._now += seconds

    def time(self):
        return self._now

    def wall_clock(self):
        return EPOCH + self._now

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def run_in_executor(self, executor, function, *args):
        done = self.create_future()
        done.set_result(function(*args))
        return done

    async def run_in_thread(self, function, limiter):
        """The function runs at once, and its caller waits for as long as it asked to `block`."""
        self._blocked_for = 0.0
        result = contextvars.copy_context().run(function)
        await asyncio.sleep(self._blocked_for)
        return result

    def block(self, seconds, then):
        self._blocked_for = seconds + 1e-6
        self.call_later(seconds, then)
