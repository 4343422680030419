"""State machines."""

import asyncio

import pytest
from pydantic import BaseModel

from language.parts import Held, count, failure, gives, notes, refuse, settled, step
from queuety_async import (
    END,
    BudgetExceeded,
    EventRejected,
    InvalidPayload,
    NonRetryable,
    Queuety,
    WorkflowNotFound,
)
from queuety_async.testing import MemoryQueuety

M = Queuety.machine("m")
A = M.state("a")
YES, NO = step(lambda: True), step(lambda: False)
DOOR = M.state("shut").on("open", "ajar").on("break", "gone").state("ajar").action(count).on("shut", "shut")
DOOR = DOOR.state("gone", terminal="completed")


def guarded(guard):
    return A.on("go", "b", guard).on("skip", "b").state("b").on("back", "a")


MISTAKES = {
    "no states": lambda: M,
    r"Call .state\(name\) first": lambda: M.on("go", "a"),
    "unknown step 'b'": lambda: A.on("go", "b"),
    "duplicate": lambda: A.on("go", "a").state("a"),
    "No event leads out of state 'b'": lambda: A.on("go", "b").state("b"),
    "is terminal": lambda: M.state("a", "completed").on("go", "a"),
    "terminal: Input": lambda: M.state("a", "done"),
    "never be tried": lambda: A.on("go", "a").on("go", "a", YES),
    "already has an action": lambda: A.action(count).action(count),
    "not a handler": lambda: A.on("go", "a", bool),
    "event": lambda: A.on("", "a"),
}


@pytest.mark.parametrize("cause", MISTAKES)
async def test_a_mistake_in_a_machine_is_named_by_dispatch(cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        await MISTAKES[cause]().dispatch()


async def test_events_move_the_machine_and_merge_their_public_payload(q):
    door = await DOOR.version("v1").dispatch({"room": 1}, idempotency_key="door")
    assert await DOOR.dispatch(idempotency_key="door") == door
    info = await Queuety.machine_status(door)
    assert (info.machine_id, info.name, info.definition_version, info.idempotency_key) == (door, "m", "v1", "door")
    assert (info.status, info.current_state, info.available_events) == ("waiting_for_signal", "shut", ["open", "break"])
    for event in ("open", "shut", "open", "shut"):
        await Queuety.machine_event(door, event, {"last": event, "_next_step": "gone", "_event": "break"})
    info = await q.machine_event(door, "break")
    assert (info.status, info.current_state, info.available_events) == ("completed", "gone", [])
    assert (info.budget["transitions"], info.budget["cost_units"]) == (5, 2)
    assert await q.result(door) == {"room": 1, "last": "shut", "n": 2}


async def test_a_refused_event_changes_nothing(q):
    door, workflow = await DOOR.dispatch(), await q.workflow("w").wait_for_signal("open").dispatch()
    before = await q.machine_status(door)
    with pytest.raises(EventRejected, match="'shut' does not accept the event 'shut'; it accepts 'open', 'break'"):
        await q.machine_event(door, "shut", {"a": 1})
    for payload in ({"a": b"bytes"}, [1]):
        with pytest.raises(InvalidPayload):
            await q.machine_event(door, "open", payload)
    assert await q.machine_status(door) == before
    await q.pause_workflow(door)
    with pytest.raises(EventRejected, match="paused"):
        await q.machine_event(door, "open")
    await q.resume_workflow(door)
    await q.machine_event(door, "break")
    with pytest.raises(EventRejected, match="completed"):
        await q.machine_event(door, "open")
    with pytest.raises(EventRejected, match="not a state machine"):
        await q.machine_event(workflow, "open")
    with pytest.raises(WorkflowNotFound):
        await q.machine_event(999, "open")
    assert (await q.machine_status(999), await q.machine_status(workflow)) == (None, None)


async def test_a_terminal_state_runs_its_action_and_ends_with_its_status(q):
    for status in ("completed", "failed", "cancelled"):
        machine = await A.on("go", "b").state("b", status).action(count).dispatch()
        await q.machine_event(machine, "go")
        await q.wait_for_status(machine)
        info = await q.machine_status(machine)
        assert (info.status, info.current_state, info.state, info.budget["cost_units"]) == (status, "b", {"n": 1}, 1)
    info = await q.machine_event(await A.on("go", END).dispatch(), "go")
    assert (info.status, info.current_state) == ("completed", None)


async def test_guards_are_tried_in_order_on_a_worker_for_a_client(q, database):
    seen = []

    def over(limit):
        def guard(state, payload, event):
            seen.append((limit, dict(state), payload, event))
            return payload["amount"] > limit

        return step(guard)

    flow = A.on("pay", "large", over(100)).on("pay", "small", over(0))
    machine = await flow.state("large", "completed").state("small", "completed").dispatch({"k": 1})
    async with Queuety(database, worker=False) as client:
        with pytest.raises(EventRejected, match="refused the event 'pay'"):
            await client.machine_event(machine, "pay", {"amount": 0})
        info = await client.machine_status(machine)
        assert (info.status, info.state, info.budget["transitions"]) == ("waiting_for_signal", {"k": 1}, 0)
        info = await client.machine_event(machine, "pay", {"amount": 5})
    assert (info.current_state, info.state, info.budget["cost_units"]) == ("small", {"k": 1, "amount": 5}, 0)
    assert seen[2:] == [(limit, {"k": 1}, {"amount": 5}, "pay") for limit in (100, 0)]
    events = [each for each in await q.workflow_timeline(machine) if each.kind == "event"]
    assert [(each.step, each.details["outcome"], each.details["data"]) for each in events] == [
        ("a", "rejected", {"amount": 0}),
        ("a", "accepted", {"amount": 5}),
    ]


async def test_a_guard_that_raises_refuses_the_event_and_spares_the_machine(q):
    class Payment(BaseModel):
        amount: int

    def guard(state, payload: Payment):
        return 10 / payload.amount

    machine = await guarded(step(guard)).dispatch()
    for payload, cause in (({"amount": "lots"}, "amount"), ({"amount": 0}, "ZeroDivisionError")):
        with pytest.raises(EventRejected, match=cause):
            await q.machine_event(machine, "go", payload)
    assert (await q.machine_event(machine, "go", Payment(amount=1))).state == {"amount": 1}


async def test_a_guard_that_forgot_an_await_does_not_pass(q):
    async def guard():
        return asyncio.sleep(0, False)

    with pytest.raises(EventRejected, match="`await` is missing"):
        await q.machine_event(await guarded(step(guard)).dispatch(), "go")


async def test_an_event_waits_for_a_running_action_only_until_its_timeout(q):
    held = Held(ready=True)
    machine = await A.action(held.handler).on("go", "b").state("b", "completed").dispatch()
    await held.started.wait()
    for timeout in (0, 0.02):
        with pytest.raises(TimeoutError, match="stayed busy"):
            await q.machine_event(machine, "go", {"lost": True}, timeout=timeout)
    sending = asyncio.create_task(q.machine_event(machine, "go"))
    assert (await q.machine_status(machine)).status == "running"
    held.release.set()
    assert (await sending).state == {"ready": True}


async def test_an_event_whose_guard_is_too_slow_is_withdrawn(q):
    held = Held(truthy=True)
    machine = await guarded(held.handler).dispatch()
    with pytest.raises(TimeoutError, match="No guard decided"):
        await q.machine_event(machine, "go", {"lost": True}, timeout=0.02)
    held.release.set()
    assert (await settled(q, machine)).current_step_name == "a"
    info = await q.machine_event(machine, "go")
    assert (info.current_state, info.state) == ("b", {})


async def test_a_sender_hears_when_the_machine_is_cancelled_under_its_guard(q):
    held = Held()
    machine = await guarded(held.handler).dispatch()
    sending = asyncio.create_task(q.machine_event(machine, "go"))
    await held.started.wait()
    await q.cancel_workflow(machine)
    with pytest.raises(EventRejected, match="cancelled"):
        await sending


async def test_an_event_under_its_guard_survives_its_sender_and_a_restart(database):
    held = Held(truthy=True)
    async with MemoryQueuety(database) as q:
        machine = await guarded(held.handler).dispatch()
        sending = asyncio.create_task(q.machine_event(machine, "go", {"a": 1}, idempotency_key="k"))
        await held.started.wait()
        sending.cancel()
    held.release.set()
    async with MemoryQueuety(database) as q:
        info = await q.machine_event(machine, "go", {"a": 2}, idempotency_key="k")
    assert (info.current_state, info.state, info.budget["transitions"]) == ("b", {"a": 1}, 1)


async def test_racing_senders_each_get_their_own_verdict_and_keep_their_order(q, database):
    even = step(lambda state, payload: payload["i"] % 2 == 0)
    collect = step(lambda state: {"seen": [*state["seen"], state["i"]]})
    machine = await A.on("add", "b").state("b").action(collect).on("add", "b", even).dispatch({"seen": []})
    await q.machine_event(machine, "add", {"i": -2})
    async with Queuety(database) as other:
        sends = [(q if i < 10 else other).machine_event(machine, "add", {"i": i}) for i in range(20)]
        verdicts = await asyncio.gather(*sends, return_exceptions=True)
        seen = (await q.wait_for_status(machine, "waiting_for_signal")).state["seen"]
    assert [type(each).__name__ for each in verdicts] == ["MachineInfo", "EventRejected"] * 10
    assert sorted(seen, key=lambda i: i >= 10) == [*range(-2, 20, 2)]


async def test_an_actions_event_goes_through_the_guards(q):
    flow = A.action(gives(_event="go", x=1)).on("go", "no", NO).on("go", "b", YES).state("no", "failed")
    flow = flow.state("b").action(gives(_event="go")).on("go", "no", NO).on("stop", "c")
    machine = await flow.state("c", "completed").action(step(lambda state: {"keys": [*state]})).dispatch()
    info = await settled(q, machine)
    assert (info.status, info.current_step_name) == ("waiting_for_signal", "b")
    await q.machine_event(machine, "stop")
    assert await q.result(machine) == {"x": 1, "keys": ["x"]}


async def test_an_action_that_goes_wrong_fails_the_machine_with_the_cause(q):
    async def sends_to_itself(ctx):
        try:
            await Queuety.machine_event(ctx.workflow_id, "go")
        except EventRejected as error:
            raise NonRetryable(error) from None

    for action, guard, cause in [
        (gives(_event="og", x=1), None, "does not accept the event 'og'"),
        (gives(_event=["go"]), None, "does not accept"),
        (gives(_event="go"), refuse, "guard of 'go' raised"),
        (step(sends_to_itself), None, "'_event'"),
    ]:
        machine = await A.action(action).on("go", "a", guard).dispatch()
        assert cause in (await failure(q, machine)).message
        assert (await q.machine_status(machine)).state == {}


async def test_a_retry_does_not_repeat_an_action_that_was_committed(q):
    log = []
    machine = await A.action(notes(log, "acted")).on("go", END).must_complete_within(60).dispatch()
    await q.advance(60)
    assert (await failure(q, machine)).type == "DeadlineExceeded"
    await q.retry_workflow(machine)
    assert ((await q.machine_event(machine, "go")).status, log) == ("completed", ["acted"])


async def test_an_overdue_deadline_comes_before_an_event(database):
    async with MemoryQueuety(database, worker=False) as client:
        door = await DOOR.must_complete_within(60).dispatch()
        await client.advance(61)
        with pytest.raises(EventRejected, match="failed"):
            await client.machine_event(door, "break")
        assert (await client.machine_status(door)).error.type == "DeadlineExceeded"


async def test_an_event_past_a_budget_is_the_senders_error(q):
    machine = await guarded(YES).max_transitions(2).max_state_bytes(50).dispatch()
    for event in ("go", "skip"):
        with pytest.raises(BudgetExceeded, match="max_state_bytes"):
            await q.machine_event(machine, event, {"big": "x" * 50})
    await q.machine_event(machine, "go")
    await q.machine_event(machine, "back")
    for event in ("go", "skip"):
        with pytest.raises(BudgetExceeded, match="max_transitions"):
            await q.machine_event(machine, event)
    assert (await q.machine_status(machine)).status == "waiting_for_signal"
    machine = await guarded(step(lambda: False, cost_units=3)).max_cost_units(5).dispatch()
    for error in (EventRejected, BudgetExceeded):
        with pytest.raises(error):
            await q.machine_event(machine, "go")
    assert (await q.machine_status(machine)).budget["cost_units"] == 3


async def test_budgets_stop_a_machine_that_drives_itself(q):
    spin = A.action(step(lambda state: {"n": state.get("n", 0) + 1, "_event": "again"})).on("again", "a")
    machine = await spin.max_transitions(3).dispatch()
    assert "max_transitions" in (await failure(q, machine)).message
    await q.retry_workflow(machine, max_transitions=None, max_cost_units=6)
    assert "max_cost_units" in (await failure(q, machine)).message
    info = await q.machine_status(machine)
    assert (info.state, info.budget["cost_units"]) == ({"n": 6}, 6)


async def test_an_action_starts_a_workflow_that_sends_an_event_back_on_one_slot(database):
    async def report(state, ctx):
        await Queuety.machine_event(state["machine"], "done", {"answer": 42}, idempotency_key=ctx.idempotency_key)

    work = Queuety.workflow("work").delay(hours=1).then(step(report))

    async def begin(ctx):
        return {"work": await work.dispatch({"machine": ctx.workflow_id}, idempotency_key=ctx.idempotency_key)}

    async with MemoryQueuety(database, concurrency=1) as q:
        machine = await A.action(step(begin)).on("done", "b", YES).state("b", "completed").dispatch()
        await q.advance(hours=1)
        state = await q.result(machine)
        info = await q.wait_for_status(state["work"])
    assert (state["answer"], info.status, info.parent_workflow_id) == (42, "completed", machine)


async def test_a_machine_can_be_rewound_and_forked(q):
    door = await DOOR.dispatch()
    for event in ("open", "shut", "break"):
        await q.machine_event(door, event)
    fork = await q.fork_workflow(door, at_step="shut")
    await q.rewind_workflow(door, "shut")
    for machine in (door, fork):
        assert (await q.machine_event(machine, "open")).current_state == "ajar"


def test_to_mermaid_labels_edges_with_their_events():
    drawing = DOOR.to_mermaid()
    assert 's0 -.->|"break"| s2' in drawing
    assert 's2 -.->|"completed"| s3' in drawing


async def test_cancelling_undoes_the_state_a_machine_rests_in_and_those_it_left(q):
    log = []
    undo = step(lambda state: log.append(state["n"]))
    run = await A.action(count).compensate_with(undo).on("again", "a").dispatch()
    await q.machine_event(run, "again")
    await q.advance()
    await q.cancel_workflow(run)
    await q.wait_for_status(run)
    assert log == [2, 1]


async def test_a_guard_has_one_idempotency_key_for_each_event(q):
    keys = []

    async def guard(ctx):
        keys.append(ctx.idempotency_key)
        if ctx.attempt == 1:
            raise ConnectionError

    run = await A.on("go", "a", guard=step(guard, max_attempts=2, backoff=0)).dispatch()
    for _ in range(2):
        with pytest.raises(EventRejected):
            await q.machine_event(run, "go")
    assert keys[0] == keys[1] != keys[2] == keys[3]


async def test_signal_is_no_event_and_does_not_use_up_its_key(q):
    door = await DOOR.dispatch()
    with pytest.raises(EventRejected, match="machine_event"):
        await q.signal(door, "open", idempotency_key="k")
    await q.signal(door, "for a handler", idempotency_key="k")
    assert (await q.machine_event(door, "open", idempotency_key="k")).current_state == "ajar"


async def reserves_too_much(ctx):
    async with ctx.reserve(50):
        return True


@pytest.mark.parametrize(
    ("guard", "error", "cause"),
    [
        (step(reserves_too_much), BudgetExceeded, "max_cost_units is 10"),
        (step(lambda: True, cost_units=5), BudgetExceeded, "cost budget of queue:default"),
        (step(lambda: True, concurrency_group="{tenant}"), EventRejected, "no key 'tenant'"),
    ],
)
async def test_guard_that_a_limit_stops_refuses_the_event_and_the_machine_goes_on(q, guard, error, cause):
    await q.queues.set_budget("default", 4)
    machine = await guarded(guard).max_cost_units(10).dispatch()
    with pytest.raises(error, match=cause):
        await q.machine_event(machine, "go")
    assert (await q.machine_event(machine, "skip")).current_state == "b"
