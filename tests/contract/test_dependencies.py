"""Starting other workflows, and waiting for them."""

import pytest

from contract.parts import HELD, count, ended, fails, finish, flow, held, noop, obey, reaches, run, script
from queuety_async import NonRetryable, Queuety, WaitMode, handler

W = flow("waiter")
CHILD = flow("child").then(noop)


async def status(q, run_id):
    return (await q.workflow_status(run_id)).status


async def dependency_failed(q, run_id, *named):
    error = (await reaches(q, run_id, "failed")).error
    assert error.type == "DependencyFailed"
    assert all(f"workflow {target} " in error.message for target in named), error.message


async def test_waiting_run_shows_what_it_waits_for_and_holds_no_slot(database):
    async with Queuety(database, concurrency=1) as q:
        a, b, c = await held(q, 3)
        run_id = await q.dispatch(W.wait_for_workflows([a, b, c], "settled"))
        await finish(q, b)
        await finish(q, c, fail=True)
        info = await q.workflow_status(run_id)
    assert (info.status, info.wait_type, info.wait_mode) == ("waiting_for_workflows", "workflow", "settled")
    assert info.waiting_for == [str(a), str(b), str(c)]
    assert [info.wait_details[key] for key in ("remaining", "matched", "failed")] == [[str(a)], [str(b)], [str(c)]]


async def test_results_are_stored_under_the_key_or_merged_in_the_order_listed(q):
    a, b = await held(q, 2)
    listed = await q.dispatch(W.wait_for_workflows([b, a]), {"same": "mine", "own": 1})
    await finish(q, a, same="a", only_a=1)
    await finish(q, b, same="b")
    assert await q.result(listed) == {"same": "a", "own": 1, "only_a": 1}
    assert await run(q, W.wait_for_workflow(b)) == {"same": "b"}
    assert await run(q, W.wait_for_workflow(b, "r")) == {"r": {"same": "b"}}
    assert await run(q, W.wait_for_workflows(b, result_key="r")) == {"r": {str(b): {"same": "b"}}}
    assert [*(await run(q, W.wait_for_workflows([b, a, b], WaitMode.ALL, "r")))["r"]] == [str(b), str(a)]


async def test_satisfied_wait_goes_straight_on(q):
    done = (await ended(q, count)).workflow_id
    assert await status(q, await q.dispatch(W.wait_for_workflow(done))) == "completed"


async def test_targets_come_from_state_as_numbers_or_digit_strings(q):
    done = (await ended(q, count)).workflow_id
    for value in (done, str(done), [done], [str(done), done]):
        state = await run(q, W.wait_for_workflows("ids", "all", "r"), {"ids": value})
        assert state["r"] == {str(done): {"n": 1}}
    assert await run(q, W.wait_for_workflow("_id", "r"), {"_id": str(done)}) == {"r": {"n": 1}}
    for value in (None, True, 1.0, "one", "²", {"id": 1}, [[1]], 10**30):
        info = await fails(q, W.wait_for_workflows("ids"), {"ids": value}, "DependencyFailed")
        assert "'ids'" in info.error.message


async def test_any_takes_the_first_to_complete_even_if_it_looks_later(q):
    a, b, c = await held(q, 3)
    builder = W.wait_for_workflows([a, b, c], "any", "r")
    early = await q.dispatch(builder)
    await finish(q, a, fail=True)
    assert await status(q, early) == "waiting_for_workflows"
    await finish(q, c, by="c")
    await finish(q, b, by="b")
    assert await q.result(early) == await run(q, builder) == {"r": {str(c): {"by": "c"}}}


async def test_any_fails_only_when_none_can_complete(q):
    a, b = await held(q, 2)
    run_id = await q.dispatch(W.wait_for_workflows([a, b, 999], "any"))
    await finish(q, a, fail=True)
    assert await status(q, run_id) == "waiting_for_workflows"
    await q.cancel_workflow(b)
    await dependency_failed(q, run_id, a, b, 999)


async def test_quorum_takes_all_that_are_complete_at_that_moment(q):
    a, b, c = ids = await held(q, 3)
    builder = W.wait_for_workflows(ids, WaitMode.QUORUM, "r", quorum="_need")
    early = await q.dispatch(builder, {"_need": 2})
    await finish(q, c)
    assert await status(q, early) == "waiting_for_workflows"
    await finish(q, a)
    assert await status(q, b) == "waiting_for_signal"
    await finish(q, b)
    assert [*(await q.result(early))["r"]] == [str(a), str(c)]
    assert len((await run(q, builder, {"_need": 2}))["r"]) == 3


async def test_quorum_fails_as_soon_as_it_is_out_of_reach(q):
    a, b, _ = ids = await held(q, 3)
    await fails(q, W.wait_for_workflows("ids", "quorum", quorum=4), {"ids": ids}, "DependencyFailed")
    run_id = await q.dispatch(W.wait_for_workflows(ids, "quorum", quorum=2))
    await finish(q, a, fail=True)
    assert await status(q, run_id) == "waiting_for_workflows"
    await finish(q, b, fail=True)
    await dependency_failed(q, run_id, a, b)


async def test_settled_waits_for_every_ending_and_takes_the_completed(q):
    a, b, c = ids = await held(q, 3)
    run_id = await q.dispatch(W.wait_for_workflows([*ids, 999], "settled", "r"))
    await finish(q, a, ok=1)
    await finish(q, b, fail=True)
    assert await status(q, run_id) == "waiting_for_workflows"
    await q.cancel_workflow(c)
    assert await q.result(run_id) == {"r": {str(a): {"ok": 1}}}


async def test_cancel_remaining_cancels_the_rest(q):
    a, b = await held(q, 2)
    run_id = await q.dispatch(W.wait_for_workflows([a, b], "any", cancel_remaining=True))
    await finish(q, a)
    await q.result(run_id)
    await reaches(q, b, "cancelled")


async def test_empty_list_passes_all_and_fails_any(q):
    assert await run(q, W.wait_for_workflows([], "all", "r")) == {"r": {}}
    assert (await run(q, W.start_agents("v", CHILD).wait_for_agent_group(), {"v": []}))["agent_results"] == {}
    await fails(q, W.wait_for_workflows([], "any"), None, "DependencyFailed")


async def test_every_way_to_end_badly_fails_the_waiter(q):
    @handler
    async def bad_branch(state, item):
        raise NonRetryable

    gate = flow("target").wait_for_signal("go")
    for target in (
        gate.then(obey),
        gate.for_each("items", bad_branch),
        gate.then(noop).then(noop).max_cost_units(1),
        gate.wait_for_signal("never", timeout=0.01),
        gate.wait_for_workflow(999),
        gate.run_workflow(flow("nested").then(obey)),
    ):
        target_id = await q.dispatch(target, {"fail": True, "items": [1]})
        waiter = await q.dispatch(W.wait_for_workflows([*await held(q, 1), target_id]))
        await q.signal(target_id, "go")
        await dependency_failed(q, waiter, target_id)
    late = await q.dispatch(gate.must_complete_within(0.05))
    await dependency_failed(q, await q.dispatch(W.wait_for_workflow(late)), late)


async def test_missing_key_missing_group_and_unknown_id_fail_with_the_name(q):
    for builder, named in (
        (W.wait_for_workflow("parent_id"), "'parent_id'"),
        (W.wait_for_workflow_group("crew"), "'crew'"),
        (W.wait_for_workflow(999), "999"),
    ):
        assert named in (await fails(q, builder, None, "DependencyFailed")).error.message


@pytest.mark.parametrize("length", [1, 2, 5])
async def test_cycle_of_waits_fails_every_run_in_it(q, length):
    ids = await q.dispatch_many(W.wait_for_signal("go").wait_for_workflow("other"), [{}] * length)
    for run_id, other in zip(ids, [*ids[1:], ids[0]], strict=True):
        await q.signal(run_id, "go", {"other": other})
    for run_id in ids:
        await dependency_failed(q, run_id)


@pytest.mark.parametrize("way_out_fails", [False, True])
async def test_cycle_with_a_way_out_lasts_until_that_is_decided(q, way_out_fails):
    (way_out,) = await held(q, 1)
    a, b = await q.dispatch_many(W.wait_for_signal("go").wait_for_workflows("ids", "any"), [{}] * 2)
    await q.signal(a, "go", {"ids": [b, way_out]})
    await q.signal(b, "go", {"ids": [a]})
    assert await status(q, a) == await status(q, b) == "waiting_for_workflows"
    await finish(q, way_out, fail=way_out_fails)
    for run_id in (a, b):
        await reaches(q, run_id, "failed" if way_out_fails else "completed")


async def test_long_chain_of_waiters_wakes_to_its_end(q):
    first = last = (await held(q, 1))[0]
    for _ in range(300):
        last = await q.dispatch(W.wait_for_workflow("_on"), {"_on": last})
    await finish(q, first, passed="along")
    assert await q.result(last) == {"passed": "along"}


async def test_waiter_can_be_retried_after_its_dependency_was(q):
    builder, payload = script({"a": 1}, {"b": 1})
    target = (await fails(q, builder.max_transitions(1), payload)).workflow_id
    waiter = (await fails(q, W.wait_for_workflow(target))).workflow_id
    await q.retry_workflow(target, max_transitions=2)
    await q.retry_workflow(waiter)
    assert await q.result(waiter) == {"a": 1, "b": 1}


async def test_wait_times_out_to_its_step_or_fails(q):
    (target,) = await held(q, 1)
    await fails(q, W.wait_for_workflow(target, timeout=0.01), None, "WaitTimeout")
    builder = W.wait_for_workflow(target, timeout=0.01, on_timeout="late").then(obey).then(count, "late")
    assert await run(q, builder, {"fail": True}) == {"fail": True, "n": 1}
    assert await status(q, target) == "waiting_for_signal"


@pytest.mark.parametrize(
    ("inherit", "shared"), [(True, {"a": 1, "b": 2}), (False, {}), (["b", "_c", "gone"], {"b": 2})]
)
async def test_child_gets_parents_state_then_its_item_then_its_index(q, inherit, shared):
    payload = {"a": 1, "b": 2, "_c": 3, "started_workflow_ids": [], "items": [{"b": 9, "start_item_index": 7}, [1]]}
    parent = await ended(q, W.start_workflows("items", CHILD, inherit_state=inherit), payload)
    children = [await reaches(q, run_id, "completed") for run_id in parent.state["started_workflow_ids"]]
    assert [child.state for child in children] == [
        shared | {"b": 9, "start_item_index": 0},
        shared | {"item": [1], "start_item_index": 1},
    ]
    assert {child.parent_workflow_id for child in children} == {parent.workflow_id}


async def test_agents_use_their_own_default_keys(q):
    for builder in (W.start_agents("v", CHILD).wait_for_agents(), W.start_agents("v", CHILD).wait_for_agent_group()):
        state = await run(q, builder, {"v": ["topic"]})
        (child,) = state["agent_workflow_ids"]
        assert state["agent_results"] == {str(child): {"agent_task": "topic", "start_item_index": 0}}


async def test_children_are_independent_of_their_parent(q):
    info = await fails(q, W.start_workflows("v", HELD, "ids", inherit_state=False).then(obey), {"v": [1], "fail": True})
    await q.cancel_workflow(info.workflow_id)
    await finish(q, info.state["ids"][0])


@pytest.mark.parametrize("payload", [{}, {"v": "abc"}, {"v": {"a": 1}}, {"v": None}])
async def test_items_that_are_no_list_fail_with_the_key(q, payload):
    assert "'v'" in (await fails(q, W.start_workflows("v", CHILD), payload)).error.message


async def test_each_visit_replaces_the_group_and_children_inherit_no_earlier_results(q):
    builder = W.then(count, "plan").start_agents("v", CHILD).wait_for_agent_group().repeat_until("plan", "n", 3)
    state = await run(q, builder, {"v": ["x"]})
    (last,) = state["agent_workflow_ids"]
    assert state["agent_results"] == {str(last): {"n": 3, "agent_task": "x", "start_item_index": 0}}


async def test_second_stage_of_children_inherits_the_results_of_the_first(q):
    builder = W.start_agents("v", CHILD).wait_for_agents().start_workflows("v", CHILD, "ids")
    state = await run(q, builder.wait_for_workflow("ids", "second"), {"v": [1]})
    assert state["second"]["agent_results"] == state["agent_results"]


async def test_planner_goes_on_with_a_quorum_of_its_agents(q):
    @handler(cost_units=5)
    async def plan(state):
        return {"agent_tasks": [{"topic": topic} for topic in state["brief"].split()]}

    @handler
    async def summarize(state):
        return {"summary": [result["topic"] for result in state["agent_results"].values()]}

    brief = (
        flow("brief").version("v2").max_cost_units(40).max_started_workflows(8)
        .then(plan)
        .start_agents("agent_tasks", HELD, group_key="researchers")
        .wait_for_agent_group("researchers", WaitMode.QUORUM, 2, "agent_results")
        .then(summarize)
    )  # fmt: skip
    run_id = await Queuety.dispatch(brief, {"brief": "a b c"}, idempotency_key="brief:42")
    a, _, c = (await reaches(q, run_id, "waiting_for_workflows")).state["agent_workflow_ids"]
    await finish(q, c)
    await finish(q, a)
    info = await reaches(q, run_id, "completed")
    assert (info.state["summary"], info.budget["cost_units"]) == (["a", "c"], 6)


async def test_children_inherit_a_collected_key_once_the_parent_has_rewritten_it(q):
    seen = []

    @handler
    async def write(state):
        seen.append(state.get("draft"))
        return {"draft": "by a child"}

    @handler
    async def edit(state):
        lap = state.get("lap", 0) + 1
        return {"draft": f"edit {lap}", "lap": lap}

    started = W.start_workflows("t", flow("writer").then(write), name="start", group_key="g")
    await run(q, started.wait_for_workflow_group("g").then(edit).repeat_until("start", "lap", 3), {"t": [1]})
    assert seen == [None, "edit 1", "edit 2"]
