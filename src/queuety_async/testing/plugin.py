"""The pytest fixtures. Every pytest run loads this module, so it imports the engine only when one is used."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from queuety_async.testing import FakeQueuety, MemoryQueuety


def _starting_fixture(decorator: Callable[..., Any], name: str) -> Any:
    """Each async plugin runs only the fixtures made with its own decorator, on the loop it gives the test."""

    async def start(_queuety_runtimes: list[MemoryQueuety]) -> AsyncIterator[None]:
        async with _queuety_runtimes[0]:
            yield

    return decorator(name=name)(start)


_on_anyio = _starting_fixture(pytest.fixture, "_queuety_on_anyio")


def pytest_configure(config: pytest.Config) -> None:
    if pytest_asyncio := config.pluginmanager.get_plugin("asyncio"):
        fixture = _starting_fixture(pytest_asyncio.fixture, "_queuety_on_asyncio")
        config.pluginmanager.register(type("Fixtures", (), {"start": fixture}), "queuety-on-asyncio")


@pytest.fixture
def _queuety_runtimes() -> list[MemoryQueuety]:
    return []


def _start(request: pytest.FixtureRequest, runtime: MemoryQueuety) -> None:
    runtimes = request.getfixturevalue("_queuety_runtimes")
    if runtimes:
        pytest.fail("Ask for `queuety` or for `fake_queuety`, not both.", pytrace=False)
    runtimes.append(runtime)
    if "anyio_backend" in request.fixturenames:
        request.getfixturevalue("_queuety_on_anyio")
    elif request.config.pluginmanager.has_plugin("queuety-on-asyncio"):
        request.getfixturevalue("_queuety_on_asyncio")
    else:
        pytest.fail("This fixture needs an async test: install pytest-asyncio or use pytest.mark.anyio.", pytrace=False)


@pytest.fixture
def queuety_options() -> dict[str, Any]:
    """The arguments of the `queuety` fixture's runtime. Override this fixture to give `deps`, `now` or others."""
    return {}


@pytest.fixture
def queuety(request: pytest.FixtureRequest, queuety_options: dict[str, Any]) -> MemoryQueuety:
    """A started `MemoryQueuety`: the real engine in memory, on a clock that the test moves."""
    from queuety_async.testing import MemoryQueuety

    runtime = MemoryQueuety(**queuety_options)
    _start(request, runtime)
    return runtime


@pytest.fixture
def fake_queuety(request: pytest.FixtureRequest) -> FakeQueuety:
    """A started `FakeQueuety`, which records dispatches and runs no handler."""
    from queuety_async.testing import FakeQueuety

    runtime = FakeQueuety()
    _start(request, runtime)
    return runtime
