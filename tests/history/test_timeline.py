"""The timeline, and the state at any transition."""

from datetime import datetime

import pytest

from queuety_async import Queuety, WorkflowNotFound, handler


def of_kind(timeline, kind):
    return [event for event in timeline if event.kind == kind]


def folded(timeline):
    """The state after each transition, from nothing but the timeline."""
    state, states = {}, []
    for event in timeline:
        state = {key: value for key, value in state.items() if key not in event.removed} | event.changes
        for key, part in event.appended.items():
            state[key] = state[key] | part if isinstance(part, dict) else state[key] + part
        if event.kind in ("dispatched", "step"):
            states.append(state)
    return states


async def test_timeline_has_every_attempt_wait_signal_and_charge(q):
    @handler(backoff=0, cost_units=2)
    async def draft(state, ctx):
        await ctx.charge(5)
        if ctx.attempt == 1:
            raise RuntimeError("model busy")
        return {"text": "hello"}

    run = await q.dispatch(Queuety.workflow("w").then(draft).wait_for_signal("go", "answer"), {"topic": "t"})
    await q.wait_for_status(run, "waiting_for_signal")
    await q.signal(run, "go", {"ok": True})
    await q.result(run)
    timeline = await q.workflow_timeline(run)

    assert [event.kind for event in timeline] == [
        *("dispatched", "charge", "attempt", "charge", "attempt", "step"),
        *("waiting", "signal", "woke", "step", "ended", "finished"),
    ]
    failed, succeeded = of_kind(timeline, "attempt")
    assert (failed.step, failed.details["attempt"], failed.details["outcome"]) == ("draft", 1, "failed")
    assert failed.details["error"]["type"] == "RuntimeError"
    assert 'raise RuntimeError("model busy")' in failed.details["error"]["traceback"]
    assert (succeeded.details["error"], succeeded.details["cost_units"]) == (None, 2)
    assert timeline[0].at <= succeeded.details["started_at"] <= succeeded.at
    assert [event.details["cost_units"] for event in of_kind(timeline, "charge")] == [5, 5]
    assert of_kind(timeline, "signal")[0].details == {"name": "go", "data": {"ok": True}}
    assert isinstance(of_kind(timeline, "woke")[0].details["since"], datetime)
    assert timeline[0].changes == {"topic": "t"}
    assert [event.changes for event in of_kind(timeline, "step")] == [{"text": "hello"}, {"answer": {"ok": True}}]


async def test_branch_attempts_show_their_output_and_no_private_key_is_reported(q):
    @handler
    async def double(state, item):
        return item * 2

    @handler
    async def left(state):
        return {"left": 1, "_token": "hunter2"}

    @handler
    async def right(state):
        return {"right": 2}

    flow = Queuety.workflow("w").for_each("items", double).parallel([left, right])
    run = await q.dispatch(flow, {"items": [1, 2], "_key": "hunter2"})
    await q.result(run)
    timeline = await q.workflow_timeline(run)

    outputs = {(e.step, e.details["branch"]): e.details["output"] for e in of_kind(timeline, "attempt")}
    assert [outputs[key] for key in sorted(outputs)] == [2, 4, {"left": 1}, {"right": 2}]
    assert "hunter2" not in "".join(event.model_dump_json() for event in timeline)
    assert await q.workflow_state_at(run, 0) == {"items": [1, 2]}


async def test_changes_add_up_to_the_state_at_each_transition_however_it_is_paged(q):
    long = "x" * 80
    outputs = [
        {"list": [long], "text": long, "map": {"a": long, "n": 1}, "big": 10**70, "old": 1},
        {"list": [long, 1], "text": long + 'é,"]', "map": {"a": long, "n": 12}, "big": 10**71},
        {"list": [long, 12], "text": long + 'é,"],', "map": {"a": long, "n": 12, "b": [2]}, "big": 10**71},
        {"list": [long, 12, None], "text": "", "map": {"a": long, "n": 12, "b": [2, 3]}, "big": 0},
    ]

    @handler
    async def write(state, ctx):
        return outputs[int(ctx.step_name)]

    flow = Queuety.workflow("w").prune_state_after(1)
    for index in range(len(outputs)):
        flow = flow.then(write, str(index))
    run = await q.dispatch(flow)
    await q.result(run)

    timeline = await q.workflow_timeline(run)
    assert folded(timeline) == [{}, *outputs]
    assert [await q.workflow_state_at(run, n) for n in range(5)] == [{}, *outputs]
    paged = await q.workflow_timeline(run, limit=1)
    while page := await q.workflow_timeline(run, after=paged[-1].cursor, limit=1):
        paged += page
    assert paged == timeline


async def test_a_long_chat_shows_each_turn_once(q):
    turns = 300

    @handler
    async def talk(state):
        chat = [*state["chat"], f"{len(state['chat']):0200}"]
        return {"chat": chat, "noise": str(len(chat)) * 200, "done": len(chat) == turns}

    run = await q.dispatch(Queuety.workflow("w").then(talk).repeat_until("talk", "done"), {"chat": []})
    chat = (await q.result(run))["chat"]
    timeline = await q.workflow_timeline(run)

    assert [turn for event in timeline for turn in event.appended.get("chat", ())] == chat[1:]
    assert sum(len(event.changes.get("chat", ())) for event in timeline) == 1
    assert (await q.workflow_state_at(run, 2 * 280))["chat"] == chat[:280]


async def test_bad_arguments_name_their_cause(q):
    run = await q.dispatch(Queuety.workflow("w").wait_for_approval())
    with pytest.raises(WorkflowNotFound):
        await q.workflow_timeline(run + 1)
    with pytest.raises(ValueError, match="cursor"):
        await q.workflow_timeline(run, after="yesterday")
    with pytest.raises(ValueError, match="limit"):
        await q.workflow_timeline(run, limit=0)
    with pytest.raises(ValueError, match="has made 0 transitions"):
        await q.workflow_state_at(run, 1)
    with pytest.raises(ValueError, match="Invalid transition -1"):
        await q.workflow_state_at(run, -1)
