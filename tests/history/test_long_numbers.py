"""A long number that changes in its last digits is no string or list that grew."""

import pytest

from queuety_async import handler


@handler(name="long_numbers.replace")
async def replace(state):
    return {"n": state["next"]}


@pytest.mark.parametrize("following", [10**69, 10**70 + 1, 10**71])
async def test_every_reader_shows_the_new_value(q, following):
    run = await q.dispatch(q.workflow("w").then(replace), {"n": 10**70, "next": following})
    await q.result(run)
    for events in ((await q.recent_events(run)).events, await q.workflow_timeline(run)):
        assert [event.changes for event in events if event.kind == "step"] == [{"n": following}]
    assert (await q.workflow_state_at(run, 1))["n"] == following
