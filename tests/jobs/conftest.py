import asyncio
from datetime import UTC, datetime

import pytest

from queuety_async import Queuety
from queuety_async.testing import MemoryQueuety


@pytest.fixture
async def timed(database):
    """A runtime on a real database whose clock the test moves, from midnight UTC on 1 January 2030."""
    async with MemoryQueuety(database, now=datetime(2030, 1, 1, tzinfo=UTC)) as runtime:
        yield runtime


@pytest.fixture
async def client(database):
    async with Queuety(database, worker=False) as runtime:
        yield runtime


class Door:
    """Holds handlers until the test lets them through, and counts how many are inside."""

    def __init__(self):
        self.entered = []
        self.inside = self.peak = 0
        self._changed = asyncio.Condition()
        self._open = set()
        self._open_to_all = False

    async def __call__(self, name):
        async with self._changed:
            self.entered.append(name)
            self.inside += 1
            self.peak = max(self.peak, self.inside)
            self._changed.notify_all()
            try:
                await self._changed.wait_for(lambda: self._open_to_all or name in self._open)
            finally:
                self.inside -= 1

    async def reached(self, count):
        async with asyncio.timeout(30), self._changed:
            await self._changed.wait_for(lambda: len(self.entered) >= count)

    async def open(self, *names):
        async with self._changed:
            self._open.update(names)
            self._open_to_all = not names
            self._changed.notify_all()


@pytest.fixture
def door():
    return Door()


@pytest.fixture
def results():
    async def wait(runtime, ids):
        return [await runtime.result(each, timeout=30) for each in ids]

    return wait
