"""Definitions: what a builder refuses, how it names steps, and how control passes between them."""

import asyncio
from datetime import timedelta

import pytest

from language.parts import count, failure, gives, notes, outcome, refuse, settled, step
from queuety_async import END, NonRetryable, Queuety, handler
from queuety_async.testing import MemoryQueuety

W = Queuety.workflow("w")
ONE = W.then(count, "a")

MISTAKES = {
    "no steps": lambda: W,
    "unknown step 'b'": lambda: W.then(count, next="b"),
    "unknown step 'c'": lambda: ONE.repeat_until("c", "done"),
    "unknown step 'd'": lambda: ONE.repeat_until("a", "done", max_iterations=1, on_exhausted="d"),
    "unknown step 'e'": lambda: W.wait_for_signal("s", timeout=1, on_timeout="e"),
    "duplicate step name": lambda: ONE.delay(1, name="a"),
    "max_transitions": lambda: ONE.max_transitions(0),
    "max_for_each_items": lambda: ONE.max_for_each_items(0),
    "max_state_bytes": lambda: ONE.max_state_bytes(-1),
    "max_cost_units": lambda: ONE.max_cost_units(True),
    "max_started_workflows": lambda: ONE.max_started_workflows(1.5),
    "prune_state_after": lambda: ONE.prune_state_after(0),
    "max_attempts": lambda: ONE.max_attempts(0),
    "max_iterations": lambda: ONE.repeat_until("a", "done", max_iterations=0),
    "concurrency": lambda: W.for_each("items", count, concurrency=0),
    "cost_units": lambda: W.then(count, cost_units=-1),
    "needs quorum": lambda: W.for_each("items", count, mode="quorum"),
    "'quorum' needs": lambda: W.wait_for_signals(["a", "b"], "quorum"),
    "a number or a state key": lambda: W.wait_for_workflows("ids", "quorum"),
    "out of reach": lambda: W.wait_for_signals(["a", "b"], "quorum", quorum=3),
    "mode": lambda: W.for_each("items", count, mode="most"),
    "state_key or a condition": lambda: ONE.repeat_until("a"),
    "on_timeout needs a timeout": lambda: ONE.wait_for_approval(on_timeout="a"),
    "on_exhausted needs": lambda: ONE.repeat_while("a", "more", on_exhausted="a"),
    "seconds": lambda: W.delay(-1),
    "days": lambda: W.delay(days=float("nan")),
    "deadline": lambda: ONE.must_complete_within(),
    "calls": lambda: W.parallel([]),
    "signals": lambda: W.wait_for_signals("paid"),
    "step before it": lambda: W.compensate_with(count),
    "already has a compensation": lambda: ONE.compensate_with(count).compensate_with(refuse),
    "not a handler": lambda: W.then(print),
    "needs 2 arguments": lambda: W.then(step(lambda state, item: None)),
    "child workflow": lambda: W.run_workflow(count),
    "retries": lambda: W.then(count, retries=3),
    "soon": lambda: ONE.with_priority("soon"),
    "Invalid name": lambda: Queuety.workflow(" "),
}


@pytest.mark.parametrize("cause", MISTAKES)
async def test_a_mistake_in_the_definition_is_named_by_dispatch(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        await MISTAKES[cause]().dispatch()


def test_default_names_are_made_unique_and_give_way_to_chosen_ones():
    @handler
    async def work(state): ...

    flow = W.then(work).then(work).delay(1).delay(2).wait_for_approval().then(count, "work_2")
    names = [each.name for each in flow.definition.steps]
    assert names == ["work", "work_3", "delay", "delay_2", "wait_for_approval", "work_2"]


async def test_extending_a_builder_leaves_it_as_it_was(q):
    longer = ONE.then(count).version("v2").idempotency_key("k").max_transitions(5)
    assert await outcome(q, longer) == {"n": 2}
    run = await ONE.dispatch()
    assert await q.result(run) == {"n": 1}
    info = await q.workflow_status(run)
    assert (info.definition_version, info.idempotency_key, info.current_step, info.total_steps) == (None, None, 1, 1)
    assert "max_transitions" not in info.budget


async def test_next_keeps_one_branch_from_falling_into_another(q):
    flow = (
        W.then(step(lambda state: {"_next_step": state["go"]}), next="right")
        .then(gives(left=1), "left", next="join")
        .then(gives(right=1), "right")
        .then(step(lambda state: {"saw": sorted(state)}), "join", next=END)
        .then(refuse)
    )
    assert (await outcome(q, flow, {"go": "left"}))["saw"] == ["go", "left"]
    assert (await outcome(q, flow, {"go": None}))["saw"] == ["go", "right"]
    assert await outcome(q, flow, {"go": END}) == {"go": END}
    error = await failure(q, await flow.dispatch({"go": "nowhere"}))
    assert "'nowhere'" in error.message


async def test_next_step_steers_only_from_a_step_or_a_reducer(q):
    jump = gives(_next_step="trap")
    flow = (
        W.parallel([jump])
        .for_each("items", jump)
        .wait_for_signal("go")
        .for_each("items", jump, reducer=gives(_next_step="out"))
        .then(refuse, "trap")
        .then(gives(out=True), "out")
    )
    run = await flow.dispatch({"items": [1]})
    await q.signal(run, "go", {"_next_step": "trap"})
    assert (await q.result(run))["out"]


async def test_attempts_come_from_the_step_else_the_handler_else_the_workflow(q):
    calls = []

    def failing(**options):
        async def fail(ctx):
            calls.append(ctx.attempt)
            raise OSError

        return step(fail, backoff=0, **options)

    for flow, expected in [
        (W.then(failing()), 3),
        (W.then(failing()).max_attempts(2), 2),
        (W.then(failing(max_attempts=4)).max_attempts(2), 4),
        (W.then(failing(max_attempts=4), max_attempts=5).max_attempts(2), 5),
    ]:
        calls.clear()
        await failure(q, await flow.dispatch())
        assert calls == [*range(1, expected + 1)]


async def test_a_step_overrides_its_handlers_cost_and_backoff(q):
    times = []

    async def second_time(ctx):
        times.append(q.now)
        if ctx.attempt == 1:
            raise OSError

    run = await W.then(step(second_time, cost_units=9), cost_units=0, backoff=timedelta(hours=1)).dispatch()
    await q.advance(hours=1)
    assert times[1] - times[0] == timedelta(hours=1)
    info = await q.workflow_status(run)
    assert (info.status, info.budget["cost_units"]) == ("completed", 0)


async def test_queue_and_priority_decide_who_runs_a_workflow_and_when(database):
    log = []
    async with MemoryQueuety(database, worker=False):
        elsewhere = await W.then(notes(log, "elsewhere")).dispatch()
        for priority in ("low", "urgent", "normal", "high"):
            await W.then(notes(log, priority)).on_queue("mail").with_priority(priority).dispatch()
    async with MemoryQueuety(database, queues=["mail"], concurrency=1) as q:
        assert (await settled(q, elsewhere)).status == "running"
    assert log == ["urgent", "high", "normal", "low"]


async def test_a_nested_run_gets_the_public_state_and_gives_back_its_own(q):
    child = Queuety.workflow("child").then(step(lambda state: {"saw": sorted(state), "n": 5, "_mine": 1}))
    private = step(lambda state: {"private": sorted(key for key in state if key[0] == "_")})
    payload = {"n": 1, "_secret": 1}
    assert await outcome(q, W.run_workflow(child).then(private), payload) == {
        "n": 5,
        "saw": ["n"],
        "private": ["_secret"],
    }
    assert await outcome(q, W.run_workflow(child, "got"), payload) == {"n": 1, "got": {"n": 5, "saw": ["n"]}}


async def test_a_nested_run_takes_the_queue_priority_and_attempts_of_its_parents_dispatch(database):
    parent = W.run_workflow(W.then(step(lambda: 1 / 0)))
    async with MemoryQueuety(database, queues=["gpu"]) as q:
        run = await q.dispatch(parent, queue="gpu", priority="urgent", max_attempts=1)
        assert "ZeroDivisionError" in (await failure(q, run)).message
        nested, _ = await q.list_workflows()
    assert (nested.queue, nested.priority) == ("gpu", "urgent")


async def test_nested_results_in_a_loop_do_not_hold_those_of_earlier_laps(q):
    look = W.then(step(lambda state: {"before": state.get("first", {}).get("n")}))
    loop = ONE.run_workflow(look, "first").run_workflow(W.then(gives()), "second").repeat_until("a", "n", 4)
    assert await outcome(q, loop) == {"n": 4, "first": {"n": 4, "before": 3}, "second": {"n": 4}}


async def test_a_nested_run_that_fails_or_is_cancelled_fails_its_parent(q):
    error = await failure(q, await W.run_workflow(W.run_workflow(W.then(refuse))).dispatch())
    assert error.type == "DependencyFailed"
    assert "refused" in error.message
    run = await W.run_workflow(W.wait_for_signal("never")).dispatch()
    (child,) = (await settled(q, run)).waiting_for
    assert (await q.workflow_status(int(child))).parent_workflow_id == run
    await q.cancel_workflow(int(child))
    assert "cancelled" in (await failure(q, run)).message


@pytest.mark.parametrize(
    ("inherit", "inherited"),
    [(True, {"a": 1, "b": 2}), (False, {}), (["b", "absent", "_p"], {"b": 2})],
    ids=["all", "none", "listed"],
)
async def test_a_childs_payload_is_the_state_then_the_item_then_its_index(q, inherit, inherited):
    flow = W.start_workflows("items", W.delay(0), inherit_state=inherit)
    payload = {"a": 1, "b": 2, "_p": 3, "started_workflow_ids": [], "items": ["x", {"b": 9, "start_item_index": 7}]}
    first, second = (await outcome(q, flow, payload))["started_workflow_ids"]
    assert await q.result(first) == inherited | {"item": "x", "start_item_index": 0}
    assert await q.result(second) == inherited | {"b": 9, "start_item_index": 1}


async def test_each_visit_replaces_the_group_and_children_do_not_inherit_earlier_results(q):
    agent = W.then(step(lambda state: {"saw": sorted(state)}))
    flow = ONE.start_agents("tasks", agent).wait_for_agent_group().repeat_until("a", "n", 3)
    state = await outcome(q, flow, {"tasks": ["t"]})
    (last,) = state["agent_workflow_ids"]
    assert [*state["agent_results"]] == [str(last)]
    assert state["agent_results"][str(last)]["saw"] == ["agent_task", "n", "start_item_index"]


async def test_parallel_runs_all_at_once_and_merges_in_list_order(q):
    second_done = asyncio.Event()

    async def slow():
        await second_done.wait()
        return {"who": "first", "a": 1}

    async def fast():
        second_done.set()
        return {"who": "second", "_b": 2}

    flow = W.parallel([step(slow), step(fast), step(lambda: None)]).then(step(lambda state: {"b": state["_b"]}))
    assert await outcome(q, flow) == {"who": "second", "a": 1, "b": 2}


async def test_retrying_a_parallel_step_runs_only_what_did_not_finish(q):
    log, broken = [], [True]

    async def fragile():
        log.append("fragile")
        if broken:
            raise OSError

    run = await W.parallel([notes(log, "sound", a=1), step(fragile)], max_attempts=2, backoff=1).dispatch()
    await q.advance(1)
    assert (await q.workflow_status(run)).state == {}
    broken.clear()
    await q.retry_workflow(run)
    assert await q.result(run) == {"a": 1}
    assert (log.count("sound"), log.count("fragile")) == (1, 3)


async def test_on_failure_hears_the_error(q):
    heard = []

    async def broken():
        raise NonRetryable("no stock")

    await failure(q, await ONE.then(step(broken), "b").on_failure(step(lambda s, e: heard.append((s, e)))).dispatch())
    assert heard == [({"n": 1}, {"type": "NonRetryable", "message": "no stock", "step": "b"})]


def test_to_mermaid_draws_every_jump_and_keeps_names_as_text():
    flow = (
        W.then(count, 'say "hi" <b>')
        .wait_for_decision(name="review", timeout=1, on_timeout="late")
        .repeat_until('say "hi" <b>', "ok", max_iterations=2, on_exhausted="late", name="again", next=END)
        .then(count, "late")
    )
    assert [line.strip() for line in flow.to_mermaid().splitlines()] == [
        "flowchart TD",
        's0["say #34;hi#34; #60;b#62;"]',
        's1(["review"])',
        's2{"again"}',
        's3["late"]',
        's4(("END"))',
        "s0 --> s1",
        "s1 --> s2",
        's1 -.->|"timeout"| s3',
        "s2 --> s4",
        's2 -.->|"repeat"| s0',
        's2 -.->|"exhausted"| s3',
        "s3 --> s4",
    ]
