"""How the runs of `flows` are left by the release that writes a database, and finished by the one that opens it."""

import pytest

from format import flows
from queuety_async import WorkflowCancelled


async def begin(q):
    ids = {name: await q.dispatch(*run, idempotency_key=name) for name, run in flows.RUNS.items()}
    await q.cancel_workflow(ids["cancelled"])
    await q.pause_workflow(ids["paused"])
    await q.signal(ids["paused"], "go", {"n": 10})
    await q.signal(ids["signals"], "b", "kept")
    await q.create_batch([flows.add, flows.broken], name="batch", then=flows.add)
    await q.dispatch(flows.add, delay=3600, after=ids["input"], unique=True, idempotency_key="job")
    await q.queues.pause("held")
    await q.dispatch(flows.add, queue="held", priority="high", idempotency_key="held")
    await q.schedules.add("daily", flows.add, cron="0 12 * * *", timezone="Europe/Ljubljana")
    await q.wait_for_status(ids["loop"], "waiting_for_timer")
    await q.advance(patience=0.5)


async def finish(q, deps, ids, token):
    """`ids` are by idempotency key or else by name. `token` is that of the run that waits for approval."""
    assert await q.dispatch(flows.RUNS["completed"][0], idempotency_key="completed") == ids["completed"]
    assert await q.dispatch(flows.add, unique=True) == ids["job"]
    await q.retry_workflow(ids["failed"])
    await q.resume_workflow(ids["paused"])
    await q.signal(ids["signals"], "a", "new")
    await q.approve_workflow(ids["approval"], "fine", token=token)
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
