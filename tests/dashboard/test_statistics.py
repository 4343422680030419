import asyncio

import pytest

from queuety_async import Queuety, WorkflowNotFound, WorkflowStatus, handler


@handler(name="statistics.count", cost_units=2)
async def count(state):
    return {"n": state.get("n", 0) + 1, "done": state.get("n", 0) + 1 >= state.get("laps", 0)}


LOOP = Queuety.workflow("loop").then(count, "count").repeat_until("count", "done")


async def finished(q, target, payload=None):
    run_id = await q.dispatch(target, payload)
    await q.wait_for_status(run_id, "waiting_for_signal")
    return run_id


async def test_counts_are_by_status_and_stop_at_the_cap(q):
    for target in (LOOP, LOOP, LOOP, Queuety.workflow("gated").wait_for_approval()):
        await finished(q, target)
    none = dict.fromkeys(WorkflowStatus, 0)
    assert await q.count_workflows() == none | {"completed": 3, "waiting_for_signal": 1}
    assert await q.count_workflows(cap=2) == none | {"completed": 2, "waiting_for_signal": 1}
    assert await q.workflow_names() == ["gated", "loop"]
    assert await q.workflow_names(limit=1) == ["gated"]


async def test_open_gates_are_every_human_gate_and_no_other_wait(q):
    @handler
    async def ask(state, item, ctx):
        return await ctx.wait_for_decision("pay", {"amount": item})

    paused = await finished(q, Queuety.workflow("paused").wait_for_input())
    await q.pause_workflow(paused)
    await finished(q, Queuety.workflow("signal").wait_for_signal("approval"))
    await finished(q, Queuety.machine("door").state("shut").on("open", "open").state("open", terminal="completed"))
    fan = await finished(q, Queuety.workflow("fan").for_each("items", ask), {"items": [5, 7]})

    gates = await q.open_gates()
    assert [(gate.workflow_id, gate.gate) for gate in gates] == [
        (paused, "input"),
        (fan, "decision"),
        (fan, "decision"),
    ]
    assert sorted(gate.request["amount"] for gate in gates[1:]) == [5, 7]
    assert await q.open_gates(fan) == gates[1:]
    assert await q.open_gates(skip=1, limit=1) == gates[1:2]
    assert await q.count_gated_workflows() == 2

    await q.cancel_workflow(paused)
    await q.approve_workflow(fan, token=gates[1].token)
    assert await q.open_gates() == gates[2:]


async def test_outline_has_the_graph_and_what_is_under_way(q):
    began, release = asyncio.Event(), asyncio.Event()

    @handler(name="statistics.slow")
    async def slow():
        began.set()
        await release.wait()

    run_id = await q.dispatch(Queuety.workflow("w").then(slow, "slow").wait_for_approval(timeout=60, on_timeout="slow"))
    await began.wait()
    outline = await q.workflow_outline(run_id)
    assert [(step.kind, step.jumps) for step in outline.steps] == [
        ("then", [(1, "")]),
        ("gate", [(2, ""), (0, "timeout")]),
    ]
    assert [(each.kind, each.names) for each in outline.pending] == [("running", ["statistics.slow"])]
    release.set()
    await q.wait_for_status(run_id, "waiting_for_signal")
    outline = await q.workflow_outline(run_id)
    assert (outline.gates, [each.kind for each in outline.pending]) == (1, ["gate"])
    with pytest.raises(WorkflowNotFound):
        await q.workflow_outline(run_id + 1)


async def test_children_come_in_pages_with_a_bounded_number_of_descendants(q):
    middle = Queuety.workflow("middle").start_workflows("leaves", Queuety.workflow("leaf").delay(60))
    root = Queuety.workflow("root").start_workflows("items", middle, group_key="g").wait_for_workflow_group("g")
    run_id = await finished(q, root, {"items": [{"leaves": [0] * size} for size in (2, 0, 200, 201)]})

    first = await q.workflow_children(run_id, limit=2)
    assert ([run.name for run in first.runs], first.complete) == (["middle", "middle", "leaf", "leaf"], True)
    second = await q.workflow_children(run_id, after=first.after, limit=1)
    assert (len(second.runs), second.complete) == (201, True)
    last = await q.workflow_children(run_id, after=second.after, limit=1)
    assert (len(last.runs), last.complete, last.after) == (201, False, None)


@pytest.mark.parametrize("limit", [1, 7, 1000])
async def test_recent_events_page_back_through_the_whole_timeline(q, limit):
    run_id = await finished(q, LOOP, {"laps": 12, "_secret": 1})
    events, before = [], None
    while True:
        recent = await q.recent_events(run_id, before=before, limit=limit)
        assert len(recent.events) <= limit
        events, before = recent.events + events, recent.before
        if before is None:
            break
    assert events == await q.workflow_timeline(run_id)


@pytest.mark.parametrize(
    ("old", "new", "appended"),
    [
        ("é" * 99, "é" * 5000, "é" * 1999),
        (["a" * 99], ["a" * 99, "b" * 5000], ["b" * 1998]),
        ({"a": "a" * 99}, {"a": "a" * 99, "b": "b" * 5000}, {"b": "b" * 1994}),
    ],
    ids=["text", "list", "mapping"],
)
async def test_long_values_are_cut_short_and_marked(q, old, new, appended):
    @handler
    async def grow():
        return {"value": new, "fresh": [*range(5000)]}

    run_id = await finished(q, grow, {"value": old})
    recent = await q.recent_events(run_id)
    (step,) = [event for event in recent.events if event.kind == "step"]
    assert step.appended == {"value": appended}
    assert step.changes["fresh"][:400] == [*range(400)]
    assert len(step.changes["fresh"]) < 1000
    assert recent.shortened == {step.cursor}
    value, size = (await q.state_excerpt(run_id))["fresh"]
    assert (value[:2000], size) == ([*range(2000)], 23891)
    assert len(value) < 5000


async def test_a_change_inside_the_last_member_needs_no_earlier_history(q):
    @handler
    async def grow():
        return {"value": ["a" * 99, 12]}

    run_id = await finished(q, grow, {"value": ["a" * 99, 1]})
    recent = await q.recent_events(run_id, limit=3)
    assert (recent.events[0].changes, recent.shortened) == ({"value": "…2]"}, {recent.events[0].cursor})


async def test_capped_queue_counts_say_which_of_them_stopped_early(q):
    parked = Queuety.workflow("parked").wait_for_approval()
    await q.queues.pause("backlog")
    await q.dispatch_many(count, [{}] * 4, queue="backlog")
    await q.dispatch_many(parked, [{}] * 2, queue="few")
    counts = {
        cap: [(each.ready, each.waiting, each.capped) for each in await q.queues.stats(cap=cap)] for cap in (3, 5)
    }
    assert counts == {3: [(3, 0, ["ready", "waiting"]), (0, 2, ["waiting"])], 5: [(4, 0, []), (0, 2, [])]}


async def test_outline_names_the_compensation_or_hook_that_is_running(q):
    began, go_on = asyncio.Queue(), asyncio.Queue()

    async def hold():
        began.put_nowait(None)
        await go_on.get()

    undo = handler(name="statistics.undo")(lambda: hold())
    hook = handler(name="statistics.hook")(lambda: hold())
    first = handler(name="statistics.first")(lambda: None)
    run = await q.dispatch(q.workflow("w").then(first).compensate_with(undo).wait_for_signal("go").on_cancel(hook))
    await q.wait_for_status(run, "waiting_for_signal")
    await q.cancel_workflow(run)
    for name in ("statistics.undo", "statistics.hook"):
        await began.get()
        assert [each.names for each in (await q.workflow_outline(run)).pending] == [[name]]
        go_on.put_nowait(None)
