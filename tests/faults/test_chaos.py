"""A short chaos run with real processes. It forks and has a server of its own, so it runs in a child."""

import contextlib
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Needs prlimit to fill a disk.")


@pytest.fixture
async def chaos(spawn, store, database):
    """`database` is asked for only to skip where there is no PostgreSQL."""
    children = []

    async def run(*arguments):
        children.append(await spawn(Path(__file__).with_name("chaos.py"), "--store", store, *arguments))
        return await children[-1].wait(100), "\n".join(children[-1].lines)

    yield run
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            child.terminate()  # Killing it would leave its server running.
        await child.wait()


async def test_kills_freezes_restarts_and_a_full_disk_break_no_guarantee(chaos):
    code, report = await chaos("--kills", 6)

    assert code == 0, report
    for happened in ("kill: 6", "freeze: 1", "restart_database: 1", "fill_disk: 1", "runs completed", "form function"):
        assert happened in report


@pytest.mark.stores("sqlite")
async def test_planted_fault_is_caught(chaos):
    code, report = await chaos("--kills", 3, "--plant", "repeated-step")

    assert code == 1
    assert "1 audits failed" in report  # Most often for the repeat itself, sometimes for what it cost.
