"""A client in the test's process, and real workers beside it."""

import json
from pathlib import Path

import pytest

from queuety_async import Queuety


@pytest.fixture
async def client(database):
    async with Queuety(database, worker=False) as client:
        yield client


@pytest.fixture
def worker(spawn, database):
    """`await worker(**options)` gives a started process that runs the handlers in `scripted`."""

    async def start(**options):
        child = await spawn(Path(__file__).with_name("scripted.py"), database, json.dumps(options))
        await child.expect("ready")
        return child

    return start


@pytest.fixture
def gate(tmp_path):
    """Held handlers go on once this file exists."""
    return tmp_path / "gate"
