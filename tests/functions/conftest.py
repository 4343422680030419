import asyncio
import importlib

import pytest

from queuety_async.runtime.functions import bodies


def pytest_asyncio_loop_factories(config):
    name = config.getoption("--loop")

    def new_loop():
        loop = importlib.import_module("uvloop" if name == "uvloop" else "asyncio").new_event_loop()
        if name == "eager":
            loop.set_task_factory(asyncio.eager_task_factory)
        return loop

    return {name: new_loop}


@pytest.fixture(params=["warm", "replayed"])
def either_way(request, monkeypatch):
    """Once with bodies kept in memory, and once with each dropped after every commit."""
    if request.param == "replayed":
        monkeypatch.setattr(bodies, "_MOST_PARKED", -(10**6))
        monkeypatch.setattr(bodies, "_REPLAYED_IN_LINE", 3)
