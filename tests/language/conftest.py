import pytest

from queuety_async.testing import MemoryQueuety


@pytest.fixture
async def q(database):
    """A started runtime on each store, on a clock that the test moves."""
    async with MemoryQueuety(database) as runtime:
        yield runtime
