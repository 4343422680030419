"""Charges and reservations under the budget of a queue or group."""

import asyncio

import pytest

from queuety_async import Queuety, WorkflowFailed, handler
from queuety_async.testing import MemoryQueuety

HOUR = 3600


def costing(units, function):
    return Queuety.workflow("w").then(function, cost_units=units)


@pytest.mark.parametrize("declared", [0, 1])
@pytest.mark.parametrize("scope", ["queue", "group"])
async def test_nothing_more_starts_in_a_period_that_charges_used_up(database, scope, declared):
    calls = []

    @handler(queue="llm", concurrency_group="llm" if scope == "group" else None)
    async def ask(ctx):
        calls.append(ctx.workflow_id)
        await ctx.charge(1000)

    async with MemoryQueuety(database) as q:
        set_budget = q.queues.set_budget if scope == "queue" else q.queues.set_group_budget
        await set_budget("llm", 10, per=HOUR)
        await q.dispatch_many(costing(declared, ask), [{}] * 6)
        await q.advance(HOUR - 1)
        assert len(calls) == 1
        await q.advance(2)
        assert len(calls) == 2
        await set_budget("llm", 1500, per=HOUR)
        await q.advance(1)
        assert len(calls) == 3
        await set_budget("llm", None)
        await q.advance(1)
        assert len(calls) == 6


async def test_only_as_many_calls_run_as_the_budget_can_pay_for_at_their_usual_cost(timed, door):
    @handler
    async def free():
        pass

    @handler
    async def ask(state, ctx):
        await door(state["n"])
        await ctx.charge(30)

    await timed.queues.set_budget("default", 100, per=HOUR)
    await timed.result(await timed.dispatch(costing(0, free)))
    await timed.dispatch_many(costing(0, ask), [{"n": n} for n in range(8)])
    await door.reached(1)
    await door.open(0)
    await door.reached(3)
    await timed.result(await timed.dispatch(costing(0, free)), timeout=15)
    await timed.advance(60, patience=0.05)
    assert len(door.entered) == 3
    await door.open()


async def test_calls_that_charge_nothing_are_held_up_only_at_first(timed, door):
    @handler
    async def slow(state):
        await door(state["n"])

    await timed.queues.set_budget("default", 100, per=HOUR)
    ids = await timed.dispatch_many(slow, [{"n": n} for n in range(4)])
    await timed.advance(2, patience=0.05)
    assert door.inside == 4
    await door.open(*range(4))
    await timed.result(ids[0])
    await timed.advance(2 * HOUR)
    began = timed.now
    await timed.dispatch_many(slow, [{"n": n} for n in range(4, 12)])
    await door.reached(12)
    assert (timed.now - began).total_seconds() < 1
    await door.open()


async def test_call_that_awaits_another_does_not_hold_it_back_by_its_usual_cost(q):
    @handler
    async def ask(state, ctx):
        if state["depth"]:
            await Queuety.result(await Queuety.dispatch(ask, {"depth": 0}))
        await ctx.charge(40)

    await q.queues.set_budget("default", 100, per=HOUR)
    for depth in (0, 1):
        assert await q.result(await q.dispatch(ask, {"depth": depth}), timeout=15) == {"depth": depth}


async def test_free_calls_go_past_those_that_wait_for_declared_cost(timed):
    @handler(cost_units=10)
    async def paid():
        pass

    @handler
    async def free():
        pass

    await timed.queues.set_budget("default", 10, per=HOUR)
    first, _ = await timed.dispatch_many(Queuety.workflow("w").then(paid).then(free, cost_units=0), [{}] * 2)
    await timed.result(first)
    assert (await timed.queues.stats("default"))[0].ready == 1


async def test_reserved_work_never_passes_the_budget_and_is_not_starved(timed):
    paid, begin = [], timed.now

    @handler
    async def ask(ctx):
        async with ctx.reserve(4):
            paid.append((timed.now - begin).total_seconds() // HOUR)
            await ctx.charge(4)

    @handler(cost_units=1)
    async def light():
        paid.append("light")

    await timed.queues.set_budget("default", 10, per=HOUR)
    ids = await timed.dispatch_many(costing(0, ask), [{}] * 3)
    await timed.advance(patience=1)
    ids.append(await timed.dispatch(light))
    await timed.advance(HOUR - 1, patience=0.1)
    assert paid == [0, 0]
    await timed.advance(2, patience=0.1)
    for each in ids:
        await timed.result(each)
    assert sorted(paid[2:], key=str) == [1, "light"]


@pytest.mark.parametrize(("ending", "left"), [("charge", 7), ("cancel", 2), ("timeout", 2)])
async def test_what_a_reservation_used_or_forfeited_counts(timed, door, ending, left):
    @handler(timeout=5, max_attempts=1)
    async def ask(ctx):
        async with ctx.reserve(8):
            await door("inside")
            await ctx.charge(3)

    @handler
    async def look(ctx):
        return {"result": await ctx.remaining_cost_units()}

    await timed.queues.set_budget("default", 10, per=HOUR)
    job = await timed.dispatch(costing(0, ask))
    await door.reached(1)
    assert await timed.result(await timed.dispatch(costing(0, look))) == {"result": 2}
    if ending == "charge":
        await door.open()
    elif ending == "cancel":
        await timed.cancel_workflow(job)
    else:
        await timed.advance(6, patience=0.05)
    await timed.wait_for_status(job)
    await timed.advance()
    assert await timed.result(await timed.dispatch(costing(0, look))) == {"result": left}
    await timed.advance(HOUR + 1)
    assert await timed.result(await timed.dispatch(costing(0, look))) == {"result": 10}


async def test_reservation_that_can_never_fit_is_refused(q):
    both = asyncio.Barrier(2)

    @handler
    async def nested(ctx):
        async with ctx.reserve(5):
            await both.wait()
            async with ctx.reserve(5):
                pass

    @handler
    async def huge(ctx):
        async with ctx.reserve(11):
            pass

    await q.queues.set_budget("default", 10, per=HOUR)
    ended = [await q.wait_for_status(each, timeout=15) for each in await q.dispatch_many(costing(0, nested), [{}] * 2)]
    assert sorted(info.status for info in ended) == ["completed", "failed"]
    with pytest.raises(WorkflowFailed, match="queue:default is 10, and one call reserves 11"):
        await q.result(await q.dispatch(huge), timeout=15)


async def test_budget_with_no_period_weighs_only_declared_cost(q, results):
    @handler(cost_units=5)
    async def ask(ctx):
        async with ctx.reserve(100):
            await ctx.charge(100)

    await q.queues.set_budget("default", 10)
    assert await results(q, await q.dispatch_many(ask, [{}] * 4)) == [{}] * 4
