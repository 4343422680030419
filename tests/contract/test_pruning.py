"""`prune_state_after`: which keys stay, and for how long."""

import pytest

from contract.parts import count, echo, ended, fails, flow, noop, reaches, run, script, scripted, size
from queuety_async import Queuety, handler

FIVE = [{key: 1} for key in "abcde"]


async def test_pruning_is_off_by_default_and_keeps_two_steps_when_no_number_is_given(q):
    builder, payload = script(*FIVE)
    assert [*await run(q, builder, payload)] == [*"abcde"]
    assert [*await run(q, builder.prune_state_after(), payload)] == [*"de"]
    assert [*await run(q, builder.prune_state_after(5), payload)] == [*"abcde"]


async def test_each_step_sees_the_payload_and_the_last_outputs_and_no_bookkeeping(q):
    seen = []

    @handler
    async def write(state, ctx):
        seen.append("".join(state))
        return {ctx.step_name: 1}

    builder = flow("w").prune_state_after(2)
    for name in "abcde":
        builder = builder.then(write, name)
    await run(q, builder, {"p": 0})
    assert seen == ["p", "pa", "pab", "pbc", "pcd"]


@pytest.mark.parametrize(
    ("keep", "given", "outputs", "left"),
    [
        (2, {}, [{"k": 1}, {"z": 1}, {"k": 2}], {"z": 1, "k": 2}),
        (2, {}, [{"k": 1}, {"k": 1}, {"z": 1}], {"k": 1, "z": 1}),
        (1, {"p": 0}, [{"p": 1}, {"b": 1}], {"p": 1, "b": 1}),
        (1, {}, [{"k": 1}, {"z": 1}, {"k": 2}, {"z": 2}], {"z": 2}),
        (2, {"p": None}, [{"a": 1}, None, None], {"p": None}),
        (1, {}, [{"": 1}, {"b": 1}], {"b": 1}),
    ],
)
async def test_key_lives_as_long_as_its_latest_writer_is_recent(q, keep, given, outputs, left):
    builder, payload = script(*outputs)
    info = await ended(q, builder.prune_state_after(keep), payload | given)
    assert (info.state, info.budget["public_state_bytes"]) == (left, size(left))


async def test_private_keys_are_never_pruned(q):
    @handler
    async def reveal(state):
        return {"kept": state["_note"]}

    builder, payload = script({"_note": "mine", "a": 1}, *FIVE)
    assert await run(q, builder.then(reveal).prune_state_after(1), payload) == {"kept": "mine"}


async def test_steps_count_in_order_of_execution(q):
    builder, payload = script(
        {"a": 1, "_next_step": "s3"}, {"b": 1, "_next_step": "s4"}, "fail", {"d": 1, "_next_step": "s1"}, {"e": 1}
    )
    assert await run(q, builder.prune_state_after(2), payload) == {"b": 1, "e": 1}


async def test_delays_and_repeat_checks_take_no_place_in_the_count(q):
    builder = flow("w").prune_state_after(1).then(count, "add").delay(0.001).repeat_until("add", "n", 4)
    assert await run(q, builder.max_transitions(12)) == {"n": 4}


async def test_fan_outs_and_waits_each_take_one_place(q):
    builder = flow("w").prune_state_after(2).then(count).for_each("items", echo, "out").wait_for_signal("go", "got")
    run_id = await q.dispatch(builder, {"items": [1, 2, 3]})
    assert [*(await reaches(q, run_id, "waiting_for_signal")).state] == ["items", "n", "out"]
    await q.signal(run_id, "go", 1)
    assert [*await q.result(run_id)] == ["items", "out", "got"]


async def test_state_limit_is_measured_after_pruning(q):
    builder, payload = script(*({key: "x" * 50} for key in "abc"))
    builder = builder.max_state_bytes(size({"a": "x" * 50}))
    await ended(q, builder.prune_state_after(1), payload)
    info = await fails(q, builder.prune_state_after(2), payload, "BudgetExceeded")
    assert info.state == {"a": "x" * 50}


async def test_count_goes_on_after_a_restart(database):
    builder, payload = script({"a": 1, "p": 1}, {"b": 1})
    payload["_script"]["last"] = {"c": 1}
    async with Queuety(database) as q:
        builder = builder.wait_for_signal("go").then(scripted, "last").prune_state_after(3)
        run_id = await q.dispatch(builder, payload | {"p": 0})
        await reaches(q, run_id, "waiting_for_signal")
    async with q:
        await q.signal(run_id, "go")
        assert await q.result(run_id) == {"p": 1, "b": 1, "c": 1}


async def test_group_outlives_its_pruned_ids(q):
    child = flow("child").then(count)
    builder = flow("w").prune_state_after(1).start_agents("items", child).then(count)
    assert len((await run(q, builder.wait_for_agent_group(), {"items": [1, 2]}))["agent_results"]) == 2
    info = await fails(q, builder.wait_for_agents(), {"items": [1]}, "DependencyFailed")
    assert "'agent_workflow_ids'" in info.error.message and "pruned" in info.error.message


async def test_loop_flag_stays_while_a_loop_can_read_it(q):
    counting = flow("w").prune_state_after(1).then(count, "add").then(noop).repeat_until("add", "n", 3)
    assert await run(q, counting.max_transitions(9)) == {"n": 3}
    assert await run(q, counting.then(noop).max_transitions(10)) == {}
    builder, payload = script({"more": True}, None)
    info = await fails(q, builder.repeat_while("s1", "more", max_iterations=2).prune_state_after(1), payload)
    assert (info.error.type, info.state) == ("MaxIterationsExceeded", {"more": True})


async def test_flag_pruned_on_a_detour_fails_the_loop_with_the_cause(q):
    builder, payload = script({"done": True, "_next_step": "detour"})
    payload["_script"]["detour"] = {"_next_step": "check"}
    builder = builder.repeat_until("s0", "done", name="check", max_iterations=2).then(scripted, "detour")
    info = await fails(q, builder.prune_state_after(1), payload, "InvalidState")
    assert "'done' was pruned" in info.error.message
