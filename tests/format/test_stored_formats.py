"""What an earlier release stored opens whole, and its runs finish."""

import contextlib
import sqlite3
from collections import Counter
from pathlib import Path

import asyncpg
import pytest

from format import flows
from queuety_async import Queuety, WorkflowCancelled, WorkflowStatus
from queuety_async.core.kinds import KINDS
from queuety_async.testing import MemoryQueuety


@pytest.fixture(params=sorted(path.name.partition(".")[0] for path in Path(__file__).parent.glob("*.sqlite.sql")))
async def restored(request, store, tmp_path):
    if store == "sqlite":
        path = tmp_path / "restored.db"
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(Path(__file__).with_name(f"{request.param}.sqlite.sql").read_text("utf-8"))
        return path
    cluster = request.getfixturevalue("cluster")
    url = cluster.new_database()
    connection = await asyncpg.connect(url)
    await connection.execute(Path(__file__).with_name(f"{request.param}.postgres.sql").read_text("utf-8"))
    await connection.close()
    return url


async def test_stored_runs_finish_with_unchanged_hashes(restored):
    async with Queuety(restored, worker=False) as client:
        stored = await client.list_workflows(limit=100)
        outlines = [await client.export_workflow(run.workflow_id) for run in stored]
    runs = {run.idempotency_key or run.name: run for run in stored}
    ids = {name: run.workflow_id for name, run in runs.items()}
    assert {run.status for run in stored} == set(WorkflowStatus)
    assert {step["kind"] for each in outlines for step in each["definition"]["steps"]} == set(KINDS)
    assert {name: runs[name].definition_hash for name in flows.RUNS} == {
        name: builder.definition.hash for name, (builder, _) in flows.RUNS.items()
    }

    deps = {"writing": False, "undone": []}
    async with MemoryQueuety(restored, deps=deps, now=flows.WRITTEN_AT, lease=0.5) as q:
        assert await q.dispatch(flows.RUNS["completed"][0], idempotency_key="completed") == ids["completed"]
        assert await q.dispatch(flows.add, unique=True) == ids["job"]
        await q.retry_workflow(ids["failed"])
        await q.resume_workflow(ids["paused"])
        await q.signal(ids["signals"], "a", "new")
        await q.approve_workflow(ids["approval"], "fine", token=runs["approval"].wait_token)
        await q.submit_workflow_input(ids["input"], "typed")
        await q.reject_workflow(ids["agent"])
        await q.cancel_workflow(ids["saga"])
        await q.machine_event(ids["machine"], "close")
        await q.queues.resume("held")
        await q.result(ids["limited"])
        await q.advance(days=1, hours=1)

        expected = {
            "completed": {"big": 10**30, "n": 2},
            "failed": {"n": 1, "mended": True},
            "paused": {"n": 11},
            "claimed": {"n": 1, "hung": True},
            "limited": {"hung": True},
            "parallel": {"n": 1, "mended": True},
            "for_each": {"outputs": [[1, True], [2, False], [3, True]]},
            "loop": {"n": 250, "log": ["é\0 " * 10] * 250},
            "nested": {"inner": {"n": 1}},
            "group": {"n": 1, "agent_task": 2},
            "signals": {"both": {"a": "new", "b": "kept"}},
            "approval": {"approval": "fine"},
            "input": {"input": "typed", "n": 1},
            "agent": {"paid_while_writing": True, "outcome": "rejected"},
            "machine": {"n": 1},
            "batch": {"n": 1},
            "job": {"n": 1},
            "held": {"n": 1},
        }
        for name, values in expected.items():
            state = await q.result(ids[name])
            assert {key: state[key] for key in values} == values, name
        with pytest.raises(WorkflowCancelled):
            await q.result(ids["saga"])
        assert deps["undone"] == [1, 2]
        assert (await q.workflow_status(ids["agent"])).budget["cost_units"] == 4
        assert (await q.workflow_status(ids["group"])).budget["tree_cost_units"] == 4
        assert (await q.workflow_artifact(ids["agent"], "blob")).content == b"\x00\xff"
        assert [chunk.data async for chunk in q.stream(ids["agent"])] == ["thinking"]
        assert (await q.workflow_state_at(ids["loop"], 3))["n"] == 2
        # One more than was stored: the schedule has ticked.
        statuses = Counter(run.status for run in await q.list_workflows(limit=100))
        assert statuses == {"completed": len(stored) - 1, "cancelled": 2}
