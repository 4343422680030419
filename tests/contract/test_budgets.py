"""The five budgets of a run: a limit of N allows exactly N, and what cannot be paid for never starts."""

import asyncio

import pytest

from contract.parts import count, echo, ended, fails, finish, flow, held, noop, reaches, run, script, size
from queuety_async import BudgetExceeded, Queuety, WorkflowFailed, handler

CHILD = flow("child").then(noop, cost_units=100)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def spy(calls):
    @handler(backoff=0)
    async def spy(state, item=None, *, ctx):
        calls.append(ctx.step_name if item is None else item)

    return spy


async def breaches(q, builder, payload, *mentions):
    info = await fails(q, builder, payload, "BudgetExceeded")
    assert all(str(mention) in info.error.message for mention in mentions), info.error.message
    return info


def used(info):
    return info.budget["transitions"], info.budget["cost_units"]


async def test_budget_shows_the_limits_that_are_set_and_the_use(q):
    builder = flow("w").then(count).start_workflows("items", CHILD, "_ids")
    limited = builder.max_transitions(20).max_for_each_items(12).max_state_bytes(32768)
    payload = {"items": ["é", "😀"], 'k"é\n': None, "_private": "x" * 100}
    info = await ended(q, limited.max_cost_units(40).max_started_workflows(8), payload)
    use = {"transitions": 2, "cost_units": 1, "started_workflows": 2, "public_state_bytes": size(info.state)}
    assert info.budget == use | {
        "max_transitions": 20,
        "max_for_each_items": 12,
        "max_state_bytes": 32768,
        "max_cost_units": 40,
        "max_started_workflows": 8,
    }
    assert (await ended(q, builder, payload)).budget == use
    assert (await ended(q, noop)).budget["public_state_bytes"] == len("{}")


async def test_step_past_the_last_transition_is_never_called(q, spy, calls):
    two = flow("w").max_transitions(2).then(spy, "a").then(spy, "b")
    info = await breaches(q, two.then(spy, "c"), None, "max_transitions", 2, 3)
    assert (calls, used(info), info.error.step) == (["a", "b"], (2, 2), "c")
    await ended(q, two)


async def test_endless_loop_is_stopped_by_either_budget(q):
    builder, payload = script({"_next_step": "s0"})
    assert used(await breaches(q, builder.max_transitions(7), payload)) == (7, 7)
    assert used(await breaches(q, builder.max_transitions(100).max_cost_units(5), payload)) == (5, 5)


async def test_every_kind_of_step_is_one_transition_and_only_handlers_cost(q):
    builder = flow("w").delay(0).for_each("items", echo).parallel([noop, count]).wait_for_signal("go")
    run_id = await q.dispatch(builder.max_transitions(4).max_cost_units(6), {"items": [1, 2, 3, 4]})
    await q.signal(run_id, "go")
    assert used(await reaches(q, run_id, "completed")) == (4, 6)
    builder = flow("w").then(count).repeat_until("contract.count", "n", 2).start_agents("items", CHILD)
    assert used(await ended(q, builder.wait_for_agents().max_cost_units(2), {"items": [1]})) == (6, 2)


async def test_cost_comes_from_the_step_then_the_handler_then_is_one(q):
    @handler(cost_units=5)
    async def dear(state):
        pass

    builder = flow("w").then(noop).then(dear).then(dear, cost_units=20).then(dear, cost_units=0)
    assert used(await ended(q, builder.max_cost_units(26))) == (4, 26)
    info = await breaches(q, builder.max_cost_units(25), None, "max_cost_units", 25, 26)
    assert used(info) == (2, 6)


async def test_failed_attempt_costs_nothing(q):
    @handler(cost_units=4, backoff=0)
    async def flaky(state, ctx):
        if ctx.attempt == 1:
            raise ConnectionError

    assert used(await ended(q, flow("w").max_cost_units(4).max_transitions(1).then(flaky))) == (1, 4)


async def test_fan_out_that_cannot_be_paid_whole_starts_no_branch(q, spy, calls):
    for builder in (
        flow("w").for_each("items", spy, cost_units=2).max_cost_units(5),
        flow("w").parallel([spy, spy, spy], cost_units=2).max_cost_units(5),
        flow("w").then(noop).for_each("items", spy).max_transitions(1),
    ):
        await breaches(q, builder, {"items": [1, 2, 3]})
    assert calls == []
    await ended(q, flow("w").for_each("items", spy, cost_units=2).max_cost_units(6), {"items": [1, 2, 3]})


async def test_first_success_runs_only_the_branches_it_could_pay_for(q):
    running, peak, pair = 0, 0, asyncio.Event()

    @handler(cost_units=3, max_attempts=1)
    async def attempt(state, item):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        if running == 2:
            pair.set()
        await pair.wait()
        await asyncio.sleep(0)
        running -= 1
        if item < 49:
            raise LookupError

    builder = flow("w").max_cost_units(7).for_each("items", attempt, "found", "first_success")
    info = await ended(q, builder, {"items": list(range(50))})
    assert (peak, used(info)) == (2, (1, 3))


async def test_too_many_items_fail_before_any_branch_and_the_plan_stays(q, spy, calls):
    builder, payload = script({"items": [1, 2, 3]})
    builder = builder.for_each("items", spy)
    info = await breaches(q, builder.max_for_each_items(2), payload, "max_for_each_items", 2, 3)
    assert (calls, info.state) == ([], {"items": [1, 2, 3]})
    await ended(q, builder.for_each("items", spy).max_for_each_items(3), payload)


async def test_too_many_children_fail_before_any_exists(q):
    builder = flow("w").start_workflows("first", CHILD).start_agents("second", CHILD)
    payload = {"first": [1, 2], "second": [3, 4]}
    info = await breaches(q, builder.max_started_workflows(3), payload, "max_started_workflows", 3, 4)
    assert info.budget["started_workflows"] == len(await q.list_workflows(name="child")) == 2
    assert "agent_workflow_ids" not in info.state
    await ended(q, builder.max_started_workflows(4), payload)


async def test_start_step_that_breaches_another_budget_starts_no_child(q):
    for builder in (
        flow("w").then(noop).start_workflows("items", CHILD).max_transitions(1),
        flow("w").start_workflows("items", CHILD).max_state_bytes(20),
        flow("w").start_workflows("items", CHILD.max_state_bytes(size({"item": 1, "start_item_index": 0}))),
    ):
        await breaches(q, builder, {"items": [1, "x" * 4]})
    assert await q.list_workflows(name="child") == []


async def test_output_past_the_state_limit_is_not_merged_nor_retried(q):
    attempts = []

    @handler(backoff=0)
    async def write(state):
        attempts.append(1)
        return {"small": 1, "text": "é" * 10}

    exact = size({"p": 0, "small": 1, "text": "é" * 10})
    info = await breaches(q, flow("w").then(write).max_state_bytes(exact - 1), {"p": 0}, "max_state_bytes", exact)
    assert (info.state, attempts) == ({"p": 0}, [1])
    await ended(q, flow("w").then(write).max_state_bytes(exact), {"p": 0})


async def test_oversized_payload_makes_dispatch_raise(q):
    with pytest.raises(BudgetExceeded, match="max_state_bytes is 8.*9 bytes"):
        await q.dispatch(flow("w").then(noop).max_state_bytes(8), {"a": "b"})
    assert await q.list_workflows() == []
    await ended(q, flow("w").then(noop).max_state_bytes(9), {"a": "b"})


@pytest.mark.parametrize(
    ("limit", "value", "data"),
    [
        ("max_transitions", 1, {"items": []}),
        ("max_state_bytes", 30, {"items": ["x" * 30]}),
        ("max_for_each_items", 1, {"items": [1, 2]}),
    ],
)
async def test_signal_that_would_breach_is_refused_from_any_runtime_and_the_run_waits_on(
    q, database, limit, value, data
):
    builder = flow("w").then(noop).wait_for_signal("go").for_each("items", echo, "_out")
    run_id = await q.dispatch(builder, limits={limit: value})
    before = await reaches(q, run_id, "waiting_for_signal")
    async with Queuety(database, worker=False) as client:
        for sender in (q, client):
            with pytest.raises(BudgetExceeded, match=limit):
                await sender.signal(run_id, "go", data, idempotency_key="once")
        await client.set_limits(run_id, **{limit: 1000})
        after = await q.workflow_status(run_id)
        assert (after.status, after.state, used(after)) == ("waiting_for_signal", {}, used(before))
        await client.signal(run_id, "go", {"items": ["second"]}, idempotency_key="once")
    assert await q.result(run_id) == {"items": ["second"]}


async def test_refused_signal_keeps_those_that_came_before_it(q):
    run_id = await q.dispatch(flow("w").wait_for_signals(["a", "b"]).max_state_bytes(20))
    await q.signal(run_id, "a", {"a": 1})
    with pytest.raises(BudgetExceeded):
        await q.signal(run_id, "b", {"b": "x" * 20})
    await q.signal(run_id, "b", {"b": 2})
    assert await q.result(run_id) == {"a": 1, "b": 2}


async def test_kept_signal_that_breaches_later_fails_the_run(q):
    run_id = await q.dispatch(flow("w").wait_for_signal("first").wait_for_signal("second").max_state_bytes(10))
    await q.signal(run_id, "second", {"text": "x" * 10})
    await q.signal(run_id, "first")
    with pytest.raises(WorkflowFailed, match="max_state_bytes"):
        await q.result(run_id, timeout=5)


async def test_waiter_that_breaches_on_waking_fails_alone(q):
    (target,) = await held(q, 1)
    waiter = flow("w").wait_for_workflow(target)
    poor, rich = await q.dispatch(waiter.max_state_bytes(10)), await q.dispatch(waiter)
    await finish(q, target, text="x" * 10)
    assert (await reaches(q, poor, "failed")).error.type == "BudgetExceeded"
    assert await q.result(rich) == await q.result(target) == {"text": "x" * 10}


async def test_dispatch_overrides_limits_for_that_run_only(q):
    builder = flow("w").then(count).then(count).max_transitions(1).max_cost_units(9)
    assert await run(q, builder, limits={"max_transitions": None}) == {"n": 2}
    info = await ended(q, builder, limits={"max_transitions": 2})
    assert (info.budget["max_transitions"], info.budget["max_cost_units"]) == (2, 9)
    await breaches(q, builder, None)


async def test_retry_with_a_raised_limit_redoes_nothing(q, spy, calls):
    builder = flow("w").max_cost_units(2).then(spy, "plan").for_each("items", spy).then(spy, "write")
    run_id = (await breaches(q, builder, {"items": [1, 2]})).workflow_id
    await q.retry_workflow(run_id)
    await reaches(q, run_id, "failed")
    await q.retry_workflow(run_id, max_cost_units=3)
    await reaches(q, run_id, "failed")
    await q.retry_workflow(run_id, max_cost_units=4)
    info = await reaches(q, run_id, "completed")
    assert (sorted(calls, key=str), used(info), info.error) == ([1, 2, "plan", "write"], (3, 4), None)


async def test_limit_lowered_on_a_live_run_stops_its_next_step(q, spy, calls):
    run_id = await q.dispatch(flow("w").then(noop).wait_for_signal("go").then(spy))
    await reaches(q, run_id, "waiting_for_signal")
    await q.set_limits(run_id, max_cost_units=1)
    await q.signal(run_id, "go")
    assert ((await reaches(q, run_id, "failed")).error.type, calls) == ("BudgetExceeded", [])
