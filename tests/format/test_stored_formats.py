"""What an earlier release stored opens whole, and its runs finish."""

from collections import Counter
from pathlib import Path

import pytest

from format import flows, story
from queuety_async import Queuety, WorkflowStatus
from queuety_async.core.model.kinds import KINDS
from queuety_async.testing import MemoryQueuety

FORMATS = sorted(int(path.name.partition(".")[0]) for path in Path(__file__).parent.glob("*.sqlite.sql"))


@pytest.mark.parametrize("number", FORMATS)
async def test_stored_runs_finish_with_unchanged_hashes(restore, number):
    restored = await restore(number)
    async with Queuety(restored, worker=False) as client:
        stored = await client.list_workflows(limit=100)
        outlines = [await client.export_workflow(run.workflow_id) for run in stored]
    runs = {run.idempotency_key or run.name: run for run in stored}
    ids = {name: run.workflow_id for name, run in runs.items()}
    assert {run.status for run in stored} == set(WorkflowStatus) - {WorkflowStatus.WAITING_FOR_BUDGET}
    assert {step["kind"] for each in outlines for step in each["definition"]["steps"]} == set(KINDS) - {"function"}
    assert {name: runs[name].definition_hash for name in flows.RUNS} == {
        name: builder.definition.hash for name, (builder, _) in flows.RUNS.items()
    }

    deps = {"writing": False, "undone": []}
    async with MemoryQueuety(restored, deps=deps, now=flows.WRITTEN_AT, lease=0.5) as q:
        await story.finish(q, deps, ids, runs["approval"].wait_token)
        # One more than was stored: the schedule has ticked.
        statuses = Counter(run.status for run in await q.list_workflows(limit=100))
        assert statuses == {"completed": len(stored) - 1, "cancelled": 2}
