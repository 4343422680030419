"""Fixtures for every test: an empty database on each store, a started runtime, and child processes."""

import contextlib
import os

import pytest

from support.postgres import Cluster, ProgramMissing
from support.processes import Spawner

STORES = ("sqlite", "postgres", "pgbouncer")


def pytest_addoption(parser):
    parser.addoption("--stores", default="sqlite,postgres", help=f"Stores to test on, from {','.join(STORES)}.")


def pytest_configure(config):
    if unknown := set(_chosen_stores(config)) - set(STORES):
        raise pytest.UsageError(f"--stores takes {','.join(STORES)}, not {', '.join(sorted(unknown))!r}.")
    config.addinivalue_line("markers", "stores(*names): run this test on these stores instead of the usual.")


def pytest_generate_tests(metafunc):
    if "store" not in metafunc.fixturenames:
        return
    stores = _chosen_stores(metafunc.config)
    if marker := metafunc.definition.get_closest_marker("stores"):
        # A test written for PgBouncer runs whenever PostgreSQL does.
        allowed = [*stores, "pgbouncer"] if "postgres" in stores else stores
        stores = [name for name in marker.args if name in allowed]
    metafunc.parametrize("store", stores)


def _chosen_stores(config):
    return [name.strip() for name in config.getoption("--stores").split(",")]


@contextlib.contextmanager
def _needing_a_server():
    try:
        yield
    except ProgramMissing as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def cluster():
    """This pytest process's own PostgreSQL server, which a test may stop and restart."""
    with _needing_a_server(), Cluster() as cluster:
        yield cluster


@pytest.fixture
def database(store, request, tmp_path):
    """The path or URL of an empty database. A test can also ask for `store`, the store's name."""
    if store == "sqlite":
        return str(tmp_path / "queuety.db")
    cluster = request.getfixturevalue("cluster")
    cluster.start()  # An earlier test may have failed while it had the server stopped.
    with _needing_a_server():
        return cluster.new_schema(pgbouncer=store == "pgbouncer")


@pytest.fixture
async def q(database):
    """A started runtime on an empty database."""
    from queuety_async import Queuety

    runtime = Queuety(database)
    await runtime.start()
    yield runtime
    await runtime.stop()


@pytest.fixture
async def spawn(tmp_path):
    """`child = await spawn(source_or_path, *arguments)`. Children are killed when the test ends."""
    spawner = Spawner(tmp_path)
    yield spawner
    await spawner.close()
