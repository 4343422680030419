"""Fixtures for every test: an empty database on each store, a started runtime, and child processes."""

import os
import signal

import pytest

from support.postgres import Cluster, ProgramMissing
from support.processes import Spawner

STORES = ("sqlite", "postgres", "pgbouncer")
ABOVE_THE_STORE = {
    "agents": "pydantic_ai pydantic_ai_metering pydantic_ai_replay "
    "repeated_charges replay roles server_sent_events setbacks",
    "application": "processes",
    "cli": "workflow_commands",
    "contract": "annotations callables failures handlers models outputs pruning telemetry web_examples",
    "functions": "changed_code combinations tasks",
    "jobs": "batches deadlocks fast_clock period_budgets schedules",
    "language": "builder composition control machines",
}
"""These test logic that both stores share. To keep the suite short, they run on the first store chosen."""
# Not CI, which hosted runners set whatever they have installed.
NO_SKIPS = "QUEUETY_NO_SKIPS"


def pytest_addoption(parser):
    parser.addoption("--stores", default="sqlite,postgres", help=f"Stores to test on, from {','.join(STORES)}.")
    parser.addoption("--loop", choices=("asyncio", "eager", "uvloop"), default="asyncio", help="For tests/functions.")


def pytest_configure(config):
    # In a shell's background job SIGINT is ignored, and the children that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if unknown := set(_chosen_stores(config)) - set(STORES):
        raise pytest.UsageError(f"--stores takes {','.join(STORES)}, not {', '.join(sorted(unknown))!r}.")
    config.addinivalue_line("markers", "stores(*names): run this test on these stores instead of the usual.")


def pytest_generate_tests(metafunc):
    if "store" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("stores")
    path, chosen = metafunc.definition.path, _chosen_stores(metafunc.config)
    if path.stem.removeprefix("test_") in ABOVE_THE_STORE.get(path.parent.name, "").split():
        chosen = chosen[:1]
    metafunc.parametrize("store", marker.args if marker else chosen)


def pytest_collection_modifyitems(config, items):
    """A test written for a store that was not chosen is left out, which is not a skip."""
    stores = _chosen_stores(config)
    # A test written for PgBouncer runs whenever PostgreSQL does.
    allowed = [None, *stores, "pgbouncer"] if "postgres" in stores else [None, *stores]
    config.hook.pytest_deselected(items=[item for item in items if _store_of(item) not in allowed])
    items[:] = [item for item in items if _store_of(item) in allowed]


def _store_of(item):
    return item.callspec.params.get("store") if hasattr(item, "callspec") else None


def _chosen_stores(config):
    return [name.strip() for name in config.getoption("--stores").split(",")]


def _missing_program(error):
    """What to install, if that is why a test or a fixture raised."""
    if isinstance(error, BaseExceptionGroup):
        reasons = [_missing_program(each) for each in error.exceptions]
        return all(reasons) and reasons[0]
    # With no chromium on PATH, Playwright looks for a browser of its own.
    if str(error).startswith("BrowserType.launch: Executable doesn't exist"):
        return "chromium was not found. Install it (`apt-get install chromium` or `playwright install chromium`)."
    return isinstance(error, ProgramMissing) and str(error)


def _failing_if_skipped(report):
    if report.skipped and os.environ.get(NO_SKIPS):
        reason = vars(report).pop("wasxfail", None) or report.longreprtext
        report.outcome, report.longrepr = "failed", f"No test may skip while {NO_SKIPS} is set: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and (reason := _missing_program(call.excinfo.value)):
        # One place for all of them, so that the summary has a line for each program and not for each test.
        report.outcome, report.longrepr = "skipped", (__file__, 1, reason)
    return _failing_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_if_skipped((yield))


@pytest.fixture(scope="session")
def cluster():
    """This pytest process's own PostgreSQL server, which a test may stop and restart."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def database(store, request, tmp_path):
    """The path or URL of an empty database. A test can also ask for `store`, the store's name."""
    if store == "sqlite":
        return str(tmp_path / "queuety.db")
    cluster = request.getfixturevalue("cluster")
    cluster.start()  # An earlier test may have failed while it had the server stopped.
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
