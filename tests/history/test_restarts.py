"""Rewinding a run, and forking it."""

import asyncio
import threading

import pytest

from queuety_async import (
    BudgetExceeded,
    InvalidPayload,
    InvalidTransition,
    NonRetryable,
    NotWaiting,
    Queuety,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowFinished,
    handler,
)


@handler(name="restarts.count", cost_units=3)
async def count(state, ctx):
    return {"n": state.get("n", 0) + 1, ctx.step_name: ctx.idempotency_key}


THREE = Queuety.workflow("three").then(count, "a").then(count, "b").then(count, "c")


@pytest.mark.parametrize("step", ["b", 1])
async def test_rewind_runs_the_step_again_as_a_new_visit_and_refunds_nothing(q, step):
    run = await q.dispatch(THREE)
    first = await q.result(run)
    await q.rewind_workflow(run, step)
    second = await q.result(run)

    assert (second["n"], second["a"]) == (3, first["a"])
    assert len({first["b"], first["c"], second["b"], second["c"]}) == 4
    budget = (await q.workflow_status(run)).budget
    assert (budget["transitions"], budget["cost_units"]) == (5, 15)
    steps = [event.details for event in await q.workflow_timeline(run) if event.kind == "step"]
    assert [each["transition"] for each in steps] == [each["visit"] for each in steps] == [1, 2, 3, 4, 5]
    assert [(await q.workflow_state_at(run, n))["n"] for n in range(1, 6)] == [1, 2, 3, 2, 3]


async def test_rewind_cannot_get_round_a_budget(q):
    run = await q.dispatch(THREE.max_cost_units(10))
    await q.result(run)
    await q.rewind_workflow(run, "c")
    with pytest.raises(WorkflowFailed, match="max_cost_units is 10"):
        await q.result(run)


async def test_rewind_is_seen_whole_by_a_new_process(database):
    async with Queuety(database) as q:
        run = await q.dispatch(THREE.wait_for_approval(), {"_secret": 1})
        await q.wait_for_status(run, "waiting_for_signal")
        await q.pause_workflow(run)
        await q.rewind_workflow(run, "b")
    async with Queuety(database) as q:
        info = await q.workflow_status(run)
        assert (info.status, info.current_step_name, sorted(info.state)) == ("paused", "b", ["a", "n"])
        assert info.budget["public_state_bytes"] == len(f'{{"n":1,"a":"{info.state["a"]}"}}')
        await q.resume_workflow(run)
        assert (await q.wait_for_status(run, "waiting_for_signal")).state["n"] == 3


async def test_rewind_restores_pruning_and_private_keys(q):
    seen = []

    @handler
    async def write(state, ctx):
        seen.append(dict(state))
        return {ctx.step_name: 1, "_last": ctx.step_name}

    flow = Queuety.workflow("w").prune_state_after(2)
    for name in "abcd":
        flow = flow.then(write, name)
    run = await q.dispatch(flow, {"p": 0})
    await q.result(run)
    await q.rewind_workflow(run, "b")
    assert await q.result(run) == {"p": 0, "c": 1, "d": 1}
    assert seen[4:] == seen[1:4]


async def test_rewind_in_a_loop_goes_to_the_last_lap_with_its_count(q):
    flow = Queuety.workflow("w").then(count, "a").repeat_until("a", "never", max_iterations=2)
    run = await q.dispatch(flow)
    await q.wait_for_status(run)
    await q.rewind_workflow(run, "a")
    info = await q.wait_for_status(run)
    assert (info.error.type, info.state["n"], info.budget["cost_units"]) == ("MaxIterationsExceeded", 3, 12)


async def test_rewind_restores_the_group_of_that_time(q):
    child = Queuety.workflow("child").then(count, "a")
    flow = (
        Queuety.workflow("w")
        .start_workflows("first", child, group_key="g")
        .wait_for_workflow_group("g", result_key="early", name="wait")
        .start_workflows("second", child, group_key="g")
    )
    run = await q.dispatch(flow, {"first": [1], "second": [2, 3]})
    early = (await q.result(run))["early"]
    await q.rewind_workflow(run, "wait")
    assert (await q.result(run))["early"] == early


async def test_cancel_after_a_rewind_compensates_each_visit_on_the_state_it_left(q):
    undone = []

    @handler
    async def undo(state):
        undone.append(state["n"])

    flow = Queuety.workflow("w").then(count, "a").compensate_with(undo).then(count, "b").compensate_with(undo)
    run = await q.dispatch(flow.then(count, "c").wait_for_approval())
    old = await q.wait_for_status(run, "waiting_for_signal")
    await q.rewind_workflow(run, "b")
    await q.wait_for_status(run, "waiting_for_signal")
    with pytest.raises(NotWaiting):
        await q.approve_workflow(run, token=old.wait_token)
    await q.cancel_workflow(run)
    await q.wait_for_status(run)

    assert undone == [2, 2, 1]
    with pytest.raises(WorkflowFinished, match="Fork it instead"):
        await q.rewind_workflow(run, "a")


async def test_step_that_was_rewound_over_and_not_redone_is_compensated_on_the_state_it_left(q):
    undone = []

    @handler
    async def undo(state):
        undone.append(state["n"])

    flow = Queuety.workflow("w").wait_for_signal("go", name="gate").then(count, "a").compensate_with(undo)
    run = await q.dispatch(flow)
    await q.signal(run, "go")
    await q.result(run)
    await q.rewind_workflow(run, "gate")
    await q.cancel_workflow(run)
    await q.wait_for_status(run)
    assert undone == [1]


@pytest.mark.parametrize("again", ["retry", "rewind"])
async def test_step_runs_again_only_once_the_thread_of_its_cancelled_attempt_has_returned(q, again):
    log, began, release = [], threading.Event(), threading.Event()

    @handler
    def slow(state):
        log.append("begin")
        began.set()
        release.wait(20)
        log.append("end")

    flow = Queuety.workflow("w").then(slow)
    run = await q.dispatch(flow.must_complete_within(1) if again == "retry" else flow)
    await asyncio.to_thread(began.wait)
    while again == "retry" and (await q.workflow_status(run)).status != "failed":
        await asyncio.sleep(0.05)
    await (q.retry_workflow(run) if again == "retry" else q.rewind_workflow(run, 0))
    reason = (await q.workflow_status(run)).stalled_reason
    release.set()
    await q.result(run)
    assert log == ["begin", "end"] * 2 and "still running" in reason


async def test_compensated_failure_refuses_a_rewind_and_its_fork_undoes_only_its_own_steps(q):
    undone = []

    @handler
    async def undo(state, ctx):
        undone.append(ctx.workflow_id)

    @handler
    async def fail(state):
        raise NonRetryable("no")

    flow = Queuety.workflow("w").then(count, "a").compensate_with(undo).then(fail).compensate_on_failure()
    run = await q.dispatch(flow)
    await q.wait_for_status(run)
    with pytest.raises(WorkflowFinished, match="was compensated"):
        await q.rewind_workflow(run, "a")
    await q.wait_for_status(await q.fork_workflow(run))
    assert undone == [run]


async def test_rewind_cancels_the_running_step_and_refuses_its_result(q):
    began, cancelled = asyncio.Event(), asyncio.Event()

    @handler
    async def slow(state):
        if began.is_set():
            return {"by": "second"}
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
        return {"by": "first"}

    run = await q.dispatch(Queuety.workflow("w").then(count, "a").then(slow))
    await began.wait()
    await q.rewind_workflow(run, "a")
    await cancelled.wait()
    assert (await q.result(run))["by"] == "second"


async def test_rewind_cancels_the_nested_run_it_leaves(q):
    run = await q.dispatch(THREE.run_workflow(Queuety.workflow("inner").wait_for_approval()))
    (nested,) = map(int, (await q.wait_for_status(run, "waiting_for_workflows")).waiting_for)
    await q.rewind_workflow(run, "c")
    with pytest.raises(WorkflowCancelled):
        await q.result(nested)
    assert (await q.wait_for_status(run, "waiting_for_workflows")).waiting_for != [str(nested)]


async def test_rewound_fan_out_runs_every_branch_again(q):
    calls = []

    @handler
    async def branch(state, item):
        calls.append(item)
        if calls == [1, 2]:
            raise NonRetryable("once")

    run = await q.dispatch(Queuety.workflow("w").for_each("items", branch, concurrency=1), {"items": [1, 2]})
    await q.wait_for_status(run)
    await q.rewind_workflow(run, 0)
    await q.result(run)
    assert calls == [1, 2, 1, 2]


async def test_refused_rewind_changes_nothing(q):
    @handler
    async def shrink(state):
        return {"text": ""}

    flow = Queuety.workflow("w").then(shrink).wait_for_approval().then(count, "late")
    run = await q.dispatch(flow, {"text": "x" * 100})
    await q.wait_for_status(run, "waiting_for_signal")
    await q.set_limits(run, max_state_bytes=50)
    before = await q.workflow_status(run)
    for step, error, message in [
        ("nope", ValueError, "its steps are 0 'shrink'"),
        (3, ValueError, "no step 3"),
        (-1, ValueError, "no step -1"),
        (True, TypeError, "name or index"),
        ("late", InvalidTransition, "never reached step 'late'"),
        ("shrink", BudgetExceeded, "max_state_bytes is 50"),
    ]:
        with pytest.raises(error, match=message):
            await q.rewind_workflow(run, step)
    assert await q.workflow_status(run) == before


async def test_fork_goes_on_from_a_step_with_changed_state_and_leaves_the_original(q):
    run = await q.dispatch(THREE.version("v1"), idempotency_key="k", limits={"max_cost_units": 9})
    await q.result(run)
    before = await q.workflow_status(run)
    fork = await q.fork_workflow(run, at_step="c", state={"n": 10})
    state = await q.result(fork)
    info = await q.workflow_status(fork)

    assert (state["n"], state["b"]) == (11, before.state["b"])
    assert state["c"] != before.state["c"]
    assert (info.definition_hash, info.idempotency_key) == (before.definition_hash, None)
    assert (info.budget["max_cost_units"], info.budget["cost_units"]) == (9, 3)
    assert await q.workflow_status(run) == before


async def test_fork_of_a_waiting_run_waits_on_its_own_and_keeps_private_keys(q):
    @handler
    async def reveal(state):
        return {"seen": state["_draft"]}

    run = await q.dispatch(Queuety.workflow("w").wait_for_input().then(reveal), {"_draft": 7})
    fork = await q.fork_workflow(run)
    await q.submit_workflow_input(fork, "b")
    assert await q.result(fork) == {"input": "b", "seen": 7}
    assert (await q.workflow_status(run)).status == "waiting_for_signal"
    with pytest.raises(InvalidPayload, match="'x'"):
        await q.fork_workflow(run, state={"x": float("nan")})


async def test_fork_of_a_child_stays_under_the_tree_cap(q):
    child = Queuety.workflow("child").then(count, "a")
    run = await q.dispatch(Queuety.workflow("w").max_tree_cost_units(5).start_workflows("items", child), {"items": [1]})
    (started,) = (await q.result(run))["started_workflow_ids"]
    await q.result(started)
    with pytest.raises(WorkflowFailed, match="max_tree_cost_units"):
        await q.result(await q.fork_workflow(started, at_step="a"))


async def test_machine_copied_at_rest_does_not_repeat_its_action_but_a_rewound_one_does(q):
    machine = Queuety.machine("m").state("open").action(count).on("close", "closed").state("closed", "completed")
    run = await q.dispatch(machine)
    await q.wait_for_status(run, "waiting_for_signal")
    replay = await q.replay_workflow(await q.export_workflow(run))
    await q.resume_workflow(replay)
    copies = [replay, await q.fork_workflow(run), await q.fork_workflow(run, at_step="open")]
    await q.rewind_workflow(run, "open")

    ended = [await q.machine_event(each, "close") for each in (*copies, run)]
    assert [(info.state["n"], info.budget["cost_units"]) for info in ended] == [(1, 3), (1, 0), (1, 3), (1, 6)]


async def test_batch_refuses_a_rewind_and_a_fork(q):
    batch = await q.create_batch([count])
    for call in (q.rewind_workflow(batch, 0), q.fork_workflow(batch)):
        with pytest.raises(InvalidTransition, match="is a batch"):
            await call


RACE = (
    Queuety.workflow("race")
    .start_agents("t", Queuety.workflow("runner").wait_for_signal("go"), name="start")
    .wait_for_agents(mode="any", cancel_remaining=True, name="wait")
)


async def runners(q):
    return sorted(info.status for info in await q.list_workflows(name="runner"))


async def test_rewind_cancels_the_remaining_runs_only_if_it_forgets_them(q):
    run = await q.dispatch(RACE, {"t": [1]})
    await q.rewind_workflow(run, "wait")
    assert await runners(q) == ["waiting_for_signal"]
    await q.rewind_workflow(run, "start")
    assert await runners(q) == ["cancelled", "waiting_for_signal"]


async def test_fork_cancels_its_own_remaining_runs_and_none_of_the_originals(q):
    run = await q.dispatch(RACE, {"t": [1]})
    await q.cancel_workflow(await q.fork_workflow(run))
    assert await runners(q) == ["waiting_for_signal"]
    await q.cancel_workflow(await q.fork_workflow(run, at_step="start"))
    assert await runners(q) == ["cancelled", "waiting_for_signal"]


async def test_fork_made_in_a_capped_handler_is_under_both_caps(q):
    root = Queuety.workflow("root").max_tree_cost_units(10).start_workflows("t", THREE)
    (original,) = (await q.result(await q.dispatch(root, {"t": [1]})))["started_workflow_ids"]
    await q.result(original)

    @handler
    async def fork():
        return await q.fork_workflow(original, at_step="a")

    copy = (await q.result(await q.dispatch(fork, limits={"max_tree_cost_units": 100})))["result"]
    assert "is 10," in (await q.wait_for_status(copy)).error.message
