"""A tool-calling loop inside one step: `once`, and waits that park the handler."""

import asyncio
from datetime import date

import pytest

from queuety_async import NotWaiting, Queuety, WaitTimeout, WorkflowFailed, handler


async def gate(q, run):
    return await q.wait_for_status(run, "waiting_for_signal", timeout=30)


async def test_once_gives_a_retry_the_same_decoded_value_without_the_call(q):
    calls, seen = [], []

    def blocking(number):
        calls.append(number)
        return (date(2030, 1, 2), number)

    async def nothing():
        calls.append(None)

    @handler(backoff=0)
    async def step(state, ctx):
        seen.append([await ctx.once("a", blocking, 7), await ctx.once("b", lambda: nothing())])
        if ctx.attempt == 1:
            raise OSError

    await q.result(await q.dispatch(step))
    assert (calls, seen) == ([7, None], [[["2030-01-02", 7], None]] * 2)


async def test_once_whose_call_failed_may_be_called_again(q):
    answers = [lambda: 1 / 0, lambda: 5]

    @handler
    async def step(state, ctx):
        with pytest.raises(ZeroDivisionError):
            await ctx.once("a", answers[0])
        return await ctx.once("a", answers[1])

    assert await q.result(await q.dispatch(step)) == {"result": 5}


@pytest.mark.parametrize(("value", "cause"), [(1, "already used the key 'a'"), (float("nan"), "once('a')")])
async def test_repeated_key_or_unstorable_value_fails_without_a_retry(q, value, cause):
    calls = []

    @handler(backoff=0)
    async def step(state, ctx):
        for _ in range(2):
            await ctx.once("a", lambda: calls.append(1) or value)

    with pytest.raises(WorkflowFailed) as raised:
        await q.result(await q.dispatch(step))
    assert (cause in raised.value.error.message, calls) == (True, [1])


async def test_each_visit_and_branch_has_its_own_once_values(q):
    tickets = iter(range(100))
    seen = []

    async def ticket():
        return next(tickets)

    @handler
    async def branch(state, item, ctx):
        seen.append(await ctx.once("ticket", ticket))

    @handler
    async def lap(state, ctx):
        seen.append(await ctx.once("ticket", ticket))
        return {"done": len(seen) >= 6}

    flow = q.workflow("w").for_each("items", branch, name="fan").then(lap).repeat_until("fan", "done", max_iterations=3)
    await q.result(await q.dispatch(flow, {"items": [1, 2]}))
    assert sorted(seen) == [*range(6)]


async def test_topped_up_run_does_not_pay_again_for_a_committed_once(q):
    paid = []

    @handler
    async def step(state, ctx):
        async def call(turn):
            async with ctx.reserve(10):
                paid.append(turn)
                await ctx.charge(10)

        for turn in range(4):
            await ctx.once(f"turn:{turn}", call, turn)

    run = await q.dispatch(q.workflow("w").max_cost_units(25).then(step))
    assert (await q.wait_for_status(run)).error.type == "BudgetExceeded"
    await q.retry_workflow(run, max_cost_units=41)
    await q.result(run)
    assert (paid, (await q.workflow_status(run)).budget["cost_units"]) == ([0, 1, 2, 3], 41)


async def test_parked_handler_uses_no_slot_or_attempt_and_survives_a_restart(database):
    calls = []

    @handler(max_attempts=1, cost_units=3)
    async def step(state, ctx):
        await ctx.once("before", calls.append, "before")
        try:
            answers = [await ctx.wait_for_signal(f"turn:{turn}", "message") for turn in range(2)]
        except Exception:
            raise AssertionError("parking is not an Exception") from None
        return {"answers": answers, "attempt": ctx.attempt}

    @handler
    async def other():
        return "ran"

    async with Queuety(database, concurrency=1) as q:
        run = await q.dispatch(step)
        assert (await gate(q, run)).waiting_for == ["message"]
        assert await q.result(await q.dispatch(other), timeout=30) == {"result": "ran"}
    async with Queuety(database) as q:
        await q.signal(run, "message")
        await q.signal(run, "message", {"text": "hi"})
        assert await q.result(run, timeout=30) == {"answers": [None, {"text": "hi"}], "attempt": 1}
        assert (calls, (await q.workflow_status(run)).budget["cost_units"]) == (["before"], 3)


async def test_wait_that_times_out_stays_timed_out(q):
    @handler
    async def step(state, ctx):
        with pytest.raises(WaitTimeout):
            await ctx.wait_for_signal("first", "late", timeout=0.01)
        return await ctx.wait_for_decision("second")

    run = await q.dispatch(step)
    async for chunk in q.stream(run, events=True):
        if chunk.kind == "gate":
            await q.signal(run, "late")
            await q.approve_workflow(run)
    assert await q.result(run) == {"outcome": "approved", "data": None}


async def test_each_decision_shows_its_request_and_takes_only_its_own_token(q):
    @handler
    async def step(state, ctx):
        return [await ctx.wait_for_decision(tool, {"tool": tool}) for tool in ("read", "delete")]

    run = await q.dispatch(step)
    first = await gate(q, run)
    await q.approve_workflow(run, token=first.wait_token)
    second = await gate(q, run)
    assert [each.wait_details["request"] for each in (first, second)] == [{"tool": "read"}, {"tool": "delete"}]
    with pytest.raises(NotWaiting):
        await q.approve_workflow(run, token=first.wait_token)
    await q.reject_workflow(run, "no", token=second.wait_token)
    assert (await q.result(run))["result"] == [
        {"outcome": "approved", "data": None},
        {"outcome": "rejected", "data": "no"},
    ]


async def test_branches_wait_at_gates_of_their_own(q):
    @handler
    async def branch(state, item, ctx):
        return (await ctx.wait_for_decision("ok", item))["data"]

    run = await q.dispatch(q.workflow("w").for_each("items", branch, "out"), {"items": ["a", "b", "c"]})
    for each in reversed((await gate(q, run)).wait_details["gates"]):
        await q.approve_workflow(run, each["request"].upper(), token=each["token"])
    assert [each["output"] for each in (await q.result(run))["out"]["results"]] == ["A", "B", "C"]


async def test_parking_lets_a_once_in_flight_commit(q):
    calls, began, parking = [], asyncio.Event(), asyncio.Event()

    @handler
    async def step(state, ctx):
        async def slow():
            calls.append(1)
            began.set()
            await parking.wait()
            await ctx.remaining_cost_units()

        async def ask():
            await began.wait()
            parking.set()
            await ctx.wait_for_decision("ok")

        await asyncio.gather(ctx.once("slow", slow), ask())

    run = await q.dispatch(step)
    await gate(q, run)
    await q.approve_workflow(run)
    await q.result(run, timeout=30)
    assert calls == [1]


async def test_parking_inside_a_reservation_releases_it(q):
    @handler
    async def step(state, ctx):
        async with ctx.reserve(90):
            await ctx.wait_for_decision("ok")
            await ctx.charge(5)

    run = await q.dispatch(q.workflow("w").max_cost_units(100).then(step))
    await gate(q, run)
    await q.approve_workflow(run)
    assert (await q.wait_for_status(run)).budget["cost_units"] == 6


@pytest.mark.parametrize("by", ["timeout", "cancel"])
async def test_handler_that_waits_beside_a_stuck_once_can_still_be_interrupted(q, by):
    began, unwound = asyncio.Event(), []

    async def stuck(ctx):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await ctx.remaining_cost_units()
            unwound.append(True)

    @handler(timeout=0.2 if by == "timeout" else None, max_attempts=1)
    async def step(state, ctx):
        await asyncio.gather(ctx.once("slow", stuck, ctx), ctx.wait_for_signal("k", "go"))

    @handler
    async def hook():
        unwound.append("hook")

    run = await q.dispatch(q.workflow("w").then(step).on_cancel(hook))
    await began.wait()
    if by == "cancel":
        await q.cancel_workflow(run)
    info = await q.wait_for_status(run, timeout=10)
    expected = ("TimeoutError", [True]) if by == "timeout" else (None, [True, "hook"])
    assert (info.error and info.error.type, unwound) == expected


@pytest.mark.parametrize(("during", "value"), [("call", 2), ("commit", 1)])
async def test_cancelled_once_may_be_repeated_and_keeps_a_value_it_had(q, during, value):
    calls = []

    async def call():
        calls.append(1)
        if len(calls) == 1:
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            if during == "call":
                await asyncio.Event().wait()
        return len(calls)

    @handler(backoff=0)
    async def step(state, ctx):
        if ctx.attempt == 1:
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(ctx.once("a", call))
            assert await ctx.once("a", call) == value
            raise OSError
        return await ctx.once("a", call)

    assert (await q.result(await q.dispatch(step)), len(calls)) == ({"result": value}, value)


@pytest.mark.filterwarnings("error")
async def test_misused_once_names_the_fix(q):
    async def call():
        return 1

    @handler(max_attempts=1)
    async def step(state, ctx):
        with pytest.raises(TypeError, match=r"not the coroutine.*ctx.once\('a', fn, \*args\)"):
            await ctx.once("a", call())
        with pytest.raises(RuntimeError, match="Make it an `async def`"):
            await ctx.once("a", lambda: asyncio.get_running_loop().create_future())
        with pytest.raises(RuntimeError, match="Make it an `async def`"):
            await ctx.once("a", lambda: asyncio.gather())
        return await ctx.once("a", call)

    assert await q.result(await q.dispatch(step)) == {"result": 1}
