"""Repeats, delays, timeouts on every wait, and deadlines."""

import asyncio
from datetime import timedelta

import pytest

from language.parts import Held, count, failure, gives, notes, outcome, settled, step
from queuety_async import END, NotWaiting, Queuety, WorkflowFinished
from queuety_async.testing import MemoryQueuety

W = Queuety.workflow("w")
TOP = W.then(count, "top")


async def test_a_loop_runs_until_or_while_its_condition_holds(q):
    below_three = step(lambda state: state["n"] < 3)
    assert await outcome(q, TOP.repeat_until("top", "n", 4)) == {"n": 4}
    assert await outcome(q, TOP.repeat_while("top", "n", 1)) == {"n": 2}
    assert await outcome(q, TOP.repeat_while("top", condition=below_three)) == {"n": 3}
    assert await outcome(q, TOP.repeat_until("top", condition=below_three)) == {"n": 1}
    assert await outcome(q, TOP.repeat_while("top", "absent")) == {"n": 1}
    assert await outcome(q, TOP.repeat_while("top", "n")) == {"n": 1}, "1 is not true"


async def test_n_iterations_allow_n_jumps(q):
    assert await outcome(q, TOP.repeat_until("top", "n", 4, max_iterations=3)) == {"n": 4}
    run = await TOP.repeat_until("top", "n", 5, max_iterations=3).dispatch()
    assert "max_iterations is 3" in (await failure(q, run)).message
    assert (await q.workflow_status(run)).state == {"n": 4}
    flow = TOP.repeat_until("top", "n", 5, max_iterations=3, on_exhausted="out", next=END).then(gives(gave_up=1), "out")
    assert await outcome(q, flow) == {"n": 4, "gave_up": 1}
    assert await outcome(q, flow, {"n": 2}) == {"n": 5}


async def test_the_count_resets_on_leaving_a_loop(q):
    inner = TOP.repeat_until("top", condition=step(lambda state: state["n"] % 3 == 0), max_iterations=2)
    assert await outcome(q, inner.repeat_until("top", "n", 9, max_iterations=2)) == {"n": 9}
    exhausted = TOP.repeat_until("top", "never", max_iterations=1, on_exhausted="outer")
    assert await outcome(q, exhausted.repeat_until("top", "n", 6, name="outer", max_iterations=2)) == {"n": 6}


@pytest.mark.parametrize("back", ["repeat", "next", "from above"])
async def test_the_count_resets_when_a_jump_left_the_loop(q, back):
    breaks = step(lambda state: {"_next_step": END if state["n"] == 9 else "after" if state["n"] % 3 == 0 else None})
    loop = W.delay(0, name="above").then(count, "top").then(breaks).repeat_until("top", "never", max_iterations=2)
    if back == "repeat":
        loop = loop.repeat_until("top", "never", name="after")
    else:
        loop = loop.delay(0, name="after", next="top" if back == "next" else "above")
    assert await outcome(q, loop) == {"n": 9}


async def test_a_detour_keeps_the_count_so_the_loop_stays_bounded(q):
    detour = step(lambda state: {"_next_step": "aside" if state["n"] % 2 else None})
    by_choice = (
        TOP.then(detour).repeat_until("top", "never", max_iterations=2, next=END).then(gives(), "aside", next="top")
    )
    entered_midway = W.then(count, "check").repeat_until("fix", "never", max_iterations=2, next=END)
    entered_midway = entered_midway.then(gives(_next_step="check"), "fix")
    for loop, laps in ((by_choice, 6), (entered_midway, 3)):
        run = await loop.max_transitions(100).dispatch()
        assert (await failure(q, run)).type == "MaxIterationsExceeded"
        assert (await q.workflow_status(run)).state == {"n": laps}
    asking = W.wait_for_signal("pin", name="ask", timeout=60, on_timeout="remind")
    run = (
        await asking.repeat_until("ask", "ok", max_iterations=1, next=END).then(count, "remind", next="ask").dispatch()
    )
    await q.signal(run, "pin")
    await q.advance(90)
    await q.signal(run, "pin")
    assert (await failure(q, run)).type == "MaxIterationsExceeded"


async def test_a_loop_without_handlers_is_bounded_by_its_budget_and_can_be_cancelled(q):
    spin = W.repeat_until("spin", "never", name="spin")
    run = await spin.max_transitions(1000).dispatch()
    assert (await failure(q, run)).type == "BudgetExceeded"
    assert (await q.workflow_status(run)).budget["transitions"] == 1000
    run = await spin.dispatch()
    assert await outcome(q, TOP) == {"n": 1}
    await q.cancel_workflow(run)
    assert (await q.wait_for_status(run)).status == "cancelled"


async def test_a_delay_adds_its_parts_and_never_ends_early(q):
    run = await W.delay(timedelta(seconds=1), minutes=1, hours=1, days=1).then(count).dispatch()
    due = q.now + timedelta(seconds=90_061)
    await q.advance(90_060.999)
    info = await q.workflow_status(run)
    assert (info.status, info.wait_type, info.wait_details["until"]) == ("waiting_for_timer", "timer", due.isoformat())
    await q.advance(0.001)
    assert (await q.workflow_status(run)).state == {"n": 1}


async def test_a_timer_fires_on_the_real_clock(database):
    async with Queuety(database) as q:
        run = (
            await W.delay(0.02).wait_for_signal("never", timeout=0.02, on_timeout="late").then(count, "late").dispatch()
        )
        assert await q.result(run) == {"n": 1}
        info = await q.workflow_status(run)
    assert info.ended_at - info.created_at >= timedelta(seconds=0.039)


async def test_a_restart_keeps_due_times_and_fires_what_was_missed(database):
    async with MemoryQueuety(database) as q:
        missed, ahead = await W.delay(days=1).dispatch(), await W.delay(days=3).dispatch()
    async with MemoryQueuety(database, now=q.now + timedelta(days=2)) as q:
        await q.result(missed)
        await q.advance(hours=23)
        assert (await q.workflow_status(ahead)).status == "waiting_for_timer"
        await q.advance(hours=1)
        assert (await q.workflow_status(ahead)).status == "completed"


PARKED = Queuety.workflow("parked").wait_for_signal("never")
WAITS = {
    "signal": lambda **o: W.wait_for_signal("s", **o),
    "signals": lambda **o: W.wait_for_signals(["s", "t"], **o),
    "approval": W.wait_for_approval,
    "decision": W.wait_for_decision,
    "input": W.wait_for_input,
    "workflow": lambda **o: W.wait_for_workflow("other", **o),
    "workflows": lambda **o: W.wait_for_workflows("other", "any", **o),
    "group": lambda **o: W.start_workflows("items", PARKED, group_key="g").wait_for_workflow_group("g", **o),
    "agents": lambda **o: W.start_agents("items", PARKED).wait_for_agents(**o),
    "agent_group": lambda **o: W.start_agents("items", PARKED).wait_for_agent_group(**o),
    "nested": lambda **o: W.run_workflow(PARKED, **o),
}


async def test_every_wait_times_out_to_its_target_or_fails_the_run(q):
    payload = {"other": await PARKED.dispatch(), "items": [1]}
    failing, going_on = {}, {}
    for kind, wait in WAITS.items():
        failing[kind] = await wait(timeout=timedelta(days=1), name="wait").dispatch(payload)
        flow = wait(timeout=86_400, on_timeout="late", next=END).then(count, "late")
        going_on[kind] = await flow.dispatch(payload)
    await q.advance(86_399)
    assert all(info.status.startswith("waiting") for info in await q.list_workflows(limit=100))
    await q.advance(1)
    for kind in WAITS:
        error = (await q.workflow_status(failing[kind])).error
        assert (error.type, error.step) == ("WaitTimeout", "wait"), kind
        assert (await q.result(going_on[kind]))["n"] == 1, kind
    assert len(await q.list_workflows("cancelled")) == 2, "only the nested runs end with their wait"


async def test_an_answered_wait_leaves_no_timeout_behind(q):
    flow = W.wait_for_signal("s", name="wait", timeout=60).then(count).repeat_until("wait", "n", 3)
    run = await flow.dispatch()
    for _ in range(3):
        await q.advance(59)
        await q.signal(run, "s")
    await q.advance(days=1)
    assert await q.result(run) == {"n": 3}


async def test_a_zero_timeout_takes_a_kept_signal_and_otherwise_goes_on(q):
    flow = W.delay(1).wait_for_signal("s", "got", timeout=0, on_timeout="none", next=END).then(count, "none")
    with_signal, without = await flow.dispatch(), await flow.dispatch()
    await q.signal(with_signal, "s", 7)
    await q.advance(1)
    assert (await q.result(with_signal), await q.result(without)) == ({"got": 7}, {"n": 1})


async def test_an_overdue_timeout_comes_before_a_signal_or_an_answer(database):
    async with MemoryQueuety(database, worker=False) as client:
        signalled = await W.wait_for_signal("s", timeout=60, on_timeout="late", next=END).then(count, "late").dispatch()
        gated = await W.wait_for_approval(timeout=60).dispatch()
        expired = await W.wait_for_signal("s").must_complete_within(60).dispatch()
        await client.advance(61)
        await client.signal(signalled, "s")
        with pytest.raises(NotWaiting):
            await client.approve_workflow(gated)
        await client.signal(expired, "s")
        assert (await client.workflow_status(signalled)).current_step_name == "late"
        assert (await failure(client, gated)).type == "WaitTimeout"
        assert (await failure(client, expired)).type == "DeadlineExceeded"


async def test_a_signal_sent_after_the_timeout_does_not_win_by_way_of_a_pause(q):
    flow = W.wait_for_signal("s", "got", timeout=60, on_timeout="late", next=END).then(count, "late")
    in_time, too_late = await flow.dispatch(), await flow.dispatch()
    await q.pause_workflow(in_time)
    await q.pause_workflow(too_late)
    await q.signal(in_time, "s", 1)
    await q.advance(61)
    await q.signal(too_late, "s", 1)
    await q.resume_workflow(in_time)
    await q.resume_workflow(too_late)
    assert (await q.result(in_time), await q.result(too_late)) == ({"got": 1}, {"n": 1})


async def test_a_deadline_covers_running_waiting_and_paused_runs(q):
    log, held = [], Held()
    runs = [
        await flow.must_complete_within(hours=1).on_deadline(notes(log, "late")).on_cancel(notes(log, "no")).dispatch()
        for flow in (W.then(held.handler), W.delay(days=1), W.wait_for_approval(), W.run_workflow(PARKED), PARKED)
    ]
    await q.pause_workflow(runs[-1])
    await q.advance(minutes=59, patience=0.01)
    assert (await q.workflow_status(runs[0])).deadline_at == q.now + timedelta(minutes=1)
    assert log == []
    await q.advance(minutes=1)
    assert {(await failure(q, run)).type for run in runs} == {"DeadlineExceeded"}
    assert log == ["late"] * 5
    assert held.cancelled.is_set()
    assert (await q.list_workflows(name="parked"))[1].status == "failed"


async def test_a_deadline_leaves_a_run_that_has_ended_alone(q):
    log = []
    flow = W.wait_for_approval().must_complete_within(60).on_deadline(notes(log, "late"))
    approved, rejected = await flow.dispatch(), await flow.dispatch()
    await q.approve_workflow(approved)
    await q.reject_workflow(rejected)
    await q.advance(days=1)
    assert (await q.workflow_status(approved)).status == "completed"
    assert (await failure(q, rejected)).type == "Rejected"
    assert log == []
    with pytest.raises(WorkflowFinished):
        await q.pause_workflow(approved)


async def test_retrying_gives_a_timed_out_wait_and_a_deadline_their_time_again(q):
    timed = await W.wait_for_signal("s", timeout=60).dispatch()
    bounded = await W.wait_for_signal("s").must_complete_within(60).dispatch()
    await q.advance(60)
    for run in (timed, bounded):
        await q.retry_workflow(run)
    await q.advance(59)
    assert {(await settled(q, run)).status for run in (timed, bounded)} == {"waiting_for_signal"}
    await q.advance(1)
    assert {(await settled(q, run)).status for run in (timed, bounded)} == {"failed"}


async def test_a_run_whose_timer_is_always_due_can_still_be_signalled(q):
    poll = W.wait_for_signal("s", "got", name="poll", timeout=0, on_timeout="nap", next=END).delay(
        0, name="nap", next="poll"
    )
    run = await poll.dispatch()
    await asyncio.wait_for(q.signal(run, "s", 1), 30)
    assert await q.result(run) == {"got": 1}
