"""Signals and human gates."""

import asyncio

import pytest

from language.parts import count, failure, notes, refuse, settled, step
from queuety_async import NotWaiting, Queuety, WaitMode, WorkflowFinished, WorkflowNotFound

W = Queuety.workflow("w")


async def test_signals_are_kept_and_consumed_once_oldest_first(q):
    run = await W.delay(1).wait_for_signal("s", "a").wait_for_signal("s", "b").wait_for_signal("s", "c").dispatch()
    await q.signal(run, "s", 1)
    await q.signal(run, "s", 2)
    await q.advance(1)
    info = await q.workflow_status(run)
    assert (info.state, info.wait_type, info.waiting_for) == ({"a": 1, "b": 2}, "signal", ["s"])


async def test_a_signal_with_no_data_straight_after_dispatch_is_not_a_timeout(q):
    flow = W.then(count).wait_for_signal("s", "got", timeout=60, on_timeout="late", next="out").then(refuse, "late")
    run = await flow.then(count, "out").dispatch()
    await Queuety.signal(run, "s")
    assert await q.result(run) == {"n": 2, "got": None}


async def test_unrelated_signals_do_not_run_the_step_again(q):
    log = []
    run = await W.then(notes(log, "ran")).wait_for_signal("s").dispatch()
    for number in range(5):
        await q.signal(run, f"other{number}", {"a": 1})
    info = await settled(q, run)
    assert (log, info.status, info.state, info.budget["transitions"]) == (["ran"], "waiting_for_signal", {}, 1)


async def test_without_a_result_key_only_public_keys_merge(q):
    run = await W.wait_for_signal("s").then(step(lambda state: {"role": state["_role"]})).dispatch({"_role": "user"})
    await q.signal(run, "s", {"a": 1, "_role": "admin"})
    assert await q.result(run) == {"a": 1, "role": "user"}


async def test_a_run_that_can_never_go_on_refuses_signals(q):
    with pytest.raises(WorkflowNotFound):
        await q.signal(999, "s")
    completed, cancelled = await W.then(count).dispatch(), await W.wait_for_signal("s").dispatch()
    compensated = await W.then(refuse).compensate_on_failure().dispatch()
    await q.cancel_workflow(cancelled)
    await q.advance()
    for run in (completed, cancelled, compensated):
        with pytest.raises(WorkflowFinished):
            await q.signal(run, "s")


async def test_a_failed_run_keeps_signals_for_its_retry(q):
    run = await W.wait_for_signal("s", "got", timeout=1).dispatch()
    await q.advance(1)
    await q.signal(run, "s", "late")
    await q.retry_workflow(run)
    assert await q.result(run) == {"got": "late"}


async def test_require_waiting_stores_nothing_unless_the_wait_would_take_it(q):
    run = await W.wait_for_signal("a", match_payload={"ok": True}).wait_for_signal("b").dispatch()
    for name, data in (("b", None), ("a", {"ok": False})):
        with pytest.raises(NotWaiting):
            await q.signal(run, name, data, require_waiting=True, idempotency_key="k")
    await q.signal(run, "a", {"ok": True}, require_waiting=True, idempotency_key="k")
    assert (await settled(q, run)).waiting_for == ["b"]


async def test_a_repeated_idempotency_key_is_quiet_whatever_the_run_is_doing(q):
    run = await W.wait_for_signal("s", "a").wait_for_signal("s", "b").dispatch()
    await asyncio.gather(*(q.signal(run, "s", 1, idempotency_key="one") for _ in range(3)))
    await q.signal(run, "other", idempotency_key="one", require_waiting=True)
    await q.signal(run, "s", 2, idempotency_key="two")
    await q.signal(run, "s", 3, idempotency_key="two")
    assert await q.result(run) == {"a": 1, "b": 2}


async def test_match_payload_is_a_recursive_subset_and_leaves_other_signals_kept(q):
    flow = W.wait_for_signal("s", "match", match_payload={"order": {"paid": True}}).wait_for_signal("s", "oldest")
    run = await flow.dispatch()
    for data in (
        {"order": {"paid": 1}},
        {"order": 5},
        None,
        {"paid": True},
        {"order": {"paid": True, "id": 7}, "x": 0},
    ):
        await q.signal(run, "s", data)
    assert await q.result(run) == {
        "match": {"order": {"paid": True, "id": 7}, "x": 0},
        "oldest": {"order": {"paid": 1}},
    }


async def test_the_correlation_key_must_be_equal_in_data_and_state(q):
    flow = W.wait_for_signal("s", "got", correlation_key="order")
    run = await flow.dispatch({"order": 7})
    for data in ({"order": "7"}, {}, 7, {"order": 7, "right": True}):
        await q.signal(run, "s", data)
    assert (await q.result(run))["got"] == {"order": 7, "right": True}
    assert "'order'" in (await failure(q, await flow.dispatch())).message


async def test_waiting_for_all_signals_shows_progress_and_merges_in_listed_order(q):
    keyed, merged = [await W.wait_for_signals(["a", "b"], result_key=key).dispatch() for key in ("got", None)]
    for run in (keyed, merged):
        await q.signal(run, "b", {"v": "b"})
        await q.signal(run, "b", {"v": "again"})
        info = await settled(q, run)
        assert (info.wait_mode, info.wait_details["matched"], info.wait_details["remaining"]) == ("all", ["b"], ["a"])
        await q.signal(run, "a", {"v": "a"})
    assert await q.result(keyed) == {"got": {"a": {"v": "a"}, "b": {"v": "b"}}}
    assert await q.result(merged) == {"v": "b"}


async def test_any_and_quorum_take_the_oldest_and_leave_the_rest(q):
    flow = (
        W.delay(1)
        .wait_for_signals(["a", "b", "c", "d"], WaitMode.ANY, "any")
        .wait_for_signals(["a", "b", "c", "d"], "quorum", "quorum", quorum="k")
        .wait_for_signals(["a", "b", "c", "d"], "any", "left")
    )
    run = await flow.dispatch({"k": 2})
    for name in "dcab":
        await q.signal(run, name, name)
    await q.advance(1)
    assert await q.result(run) == {"k": 2, "any": {"d": "d"}, "quorum": {"a": "a", "c": "c"}, "left": {"b": "b"}}


async def test_of_a_racing_signal_and_cancel_exactly_one_wins(q, database):
    async with Queuety(database, worker=False) as other:
        for _ in range(10):
            run = await q.dispatch(W.wait_for_signal("s"))
            lost = await asyncio.gather(q.signal(run, "s"), other.cancel_workflow(run), return_exceptions=True)
            assert {type(each) for each in lost} == {type(None), WorkflowFinished}
            assert (await q.wait_for_status(run)).status == ("cancelled" if lost[0] else "completed")


async def test_each_gate_stores_its_answer(q):
    run = await W.wait_for_approval().wait_for_decision().wait_for_input().wait_for_decision("second").dispatch()
    await q.approve_workflow(run, {"by": "ops"})
    await q.reject_workflow(run, "too long")
    await q.submit_workflow_input(run, [1])
    await q.approve_workflow(run)
    assert await q.result(run) == {
        "approval": {"by": "ops"},
        "decision": {"outcome": "rejected", "data": "too long"},
        "input": [1],
        "second": {"outcome": "approved", "data": None},
    }


async def test_only_the_gate_that_is_open_can_be_answered(q):
    run = await W.delay(1).wait_for_input().wait_for_approval().dispatch()

    async def refused(*answers):
        for answer in answers:
            with pytest.raises(NotWaiting):
                await answer(run)

    await refused(q.approve_workflow, q.reject_workflow, q.submit_workflow_input)
    await q.advance(1)
    await refused(q.approve_workflow, q.reject_workflow)
    await q.submit_workflow_input(run)
    await refused(q.submit_workflow_input)
    await q.signal(run, "approval")
    assert (await settled(q, run)).status == "waiting_for_signal"
    await q.approve_workflow(run)
    await refused(q.approve_workflow)
    with pytest.raises(WorkflowNotFound):
        await q.approve_workflow(999)


async def test_rejecting_an_approval_fails_the_run_and_a_retry_asks_again(q):
    run = await W.wait_for_approval().dispatch()
    token = (await settled(q, run)).wait_token
    await q.reject_workflow(run, "over budget", token=token)
    assert "over budget" in (await failure(q, run)).message
    await q.retry_workflow(run)
    with pytest.raises(NotWaiting):
        await q.approve_workflow(run, token=token)
    await q.approve_workflow(run)
    assert await q.result(run) == {"approval": None}


async def test_a_review_loop_waits_for_a_new_decision_and_refuses_an_old_tab(q):
    approved = step(lambda state: state["decision"]["outcome"] == "approved")
    run = await W.then(count, "draft").wait_for_decision().repeat_until("draft", condition=approved).dispatch()
    old = (await settled(q, run)).wait_token
    await q.reject_workflow(run, token=old)
    info = await settled(q, run)
    assert (info.status, info.state["n"]) == ("waiting_for_signal", 2)
    for token in (old, ""):
        with pytest.raises(NotWaiting, match="another visit"):
            await q.approve_workflow(run, token=token)
    await q.approve_workflow(run, token=info.wait_token)
    assert (await q.result(run))["n"] == 2


async def test_a_double_click_with_a_token_passes_one_gate(q, database):
    run = await W.wait_for_approval("first").wait_for_approval("second").dispatch()
    token = (await settled(q, run)).wait_token
    async with Queuety(database, worker=False) as other:
        clicks = [each.approve_workflow(run, token=token) for each in (q, other, q)]
        answers = await asyncio.gather(*clicks, return_exceptions=True)
    assert sorted(type(each).__name__ for each in answers) == ["NoneType", "NotWaiting", "NotWaiting"]
    assert (await settled(q, run)).state == {"first": None}
