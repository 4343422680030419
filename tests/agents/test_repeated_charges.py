"""A handler that starts again is charged for what it pays again, and for nothing else."""

import asyncio
import contextlib
import time

import pytest

from queuety_async import Queuety, RetryAfter
from support.replays import child, finish, job


async def cost(q, run):
    return (await q.workflow_status(run)).budget["cost_units"]


async def _awaits(ctx, turn):
    await asyncio.sleep(0)


async def _blocks(ctx, turn):
    time.sleep(0.03)


async def _in_a_thread(ctx, turn):
    await asyncio.to_thread(list)


async def _and_then_records(ctx, turn):
    await asyncio.sleep(0)
    await ctx.once(f"save:{turn}", list)


async def _in_a_block(ctx, turn):
    async with ctx.reserve(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("pay", [_awaits, _blocks, _in_a_thread, _and_then_records, _in_a_block, "plain", "task"])
async def test_paid_call_that_is_made_again_after_a_wait_is_charged_again(q, pay):
    bill = []

    async def turn(ctx, number):
        await (_awaits if pay == "task" else pay)(ctx, number)
        bill.append(10)
        await ctx.charge(10)

    async def chat(state, ctx):
        for number in range(6):
            await (asyncio.gather(turn(ctx, number)) if pay == "task" else turn(ctx, number))
            await ctx.wait_for_signal(f"turn:{number}", "go")

    def plain_chat(state, ctx):
        for number in range(6):
            time.sleep(0.03)
            bill.append(10)
            ctx.charge(10)
            ctx.wait_for_signal(f"turn:{number}", "go")

    run = await q.dispatch(job(plain_chat if pay == "plain" else chat), limits={"max_cost_units": 45})
    while (info := await q.wait_for_status(run, "waiting_for_signal")).status != "failed":
        await q.signal(run, "go")
    assert info.error.type == "BudgetExceeded"
    assert await cost(q, run) == sum(bill) <= 50


@pytest.mark.parametrize("pay", [_awaits, _blocks])
async def test_paid_call_between_a_once_and_a_charge_is_charged_in_each_attempt(q, pay):
    async def work(state, ctx):
        await ctx.once("plan", list)
        await pay(ctx, 0)
        await ctx.charge(10)
        assert ctx.attempt == 3

    run = await q.dispatch(job(work))
    await q.result(run)
    assert await cost(q, run) == 31


async def test_paid_call_in_a_once_that_parks_is_charged_each_time(q):
    async def work(state, ctx):
        async def tool():
            await asyncio.sleep(0)
            await ctx.charge(10)
            await ctx.wait_for_signal("w", "go")

        await ctx.once("tool", tool)

    run = await q.dispatch(job(work))
    await finish(q, run)
    assert await cost(q, run) == 21


async def test_calls_of_the_runtime_before_a_charge_do_not_repeat_it(q):
    async def work(state, ctx):
        await Queuety.result(await Queuety.dispatch(child))
        await ctx.progress(1)
        async with ctx.reserve(5):
            await ctx.charge(5)
        await ctx.charge(5)
        await ctx.wait_for_signal("w", "go")

    run = await q.dispatch(job(work))
    await finish(q, run)
    assert await cost(q, run) == 11


@pytest.mark.parametrize("form", ["plain", "tasks", "block after other work"])
async def test_charge_for_a_replayed_once_is_not_repeated(q, form):
    async def ask(ctx, key):
        await ctx.charge(await ctx.once(key, lambda: 5))

    async def work(state, ctx):
        if form == "tasks":
            await asyncio.gather(ask(ctx, "a"), ask(ctx, "b"))
        else:
            await asyncio.sleep(0)
            async with ctx.reserve(10):
                await ask(ctx, "a")
                await ask(ctx, "b")
        await ctx.wait_for_signal("w", "go")
        assert ctx.attempt == 2

    def plain(state, ctx):
        for key in "ab":
            ctx.charge(ctx.once(key, lambda: 5))
        ctx.wait_for_signal("w", "go")
        assert ctx.attempt == 2

    run = await q.dispatch(job(plain if form == "plain" else work))
    await finish(q, run)
    assert await cost(q, run) == 11


@pytest.mark.parametrize(("error", "calls", "spent"), [(ConnectionError(), 2, 80), (RetryAfter(0), 10, 1)])
async def test_block_that_catches_a_failed_once_and_charges_nothing_counts_as_spent(q, error, calls, spent):
    made = []

    async def stream():
        made.append(1)
        raise error

    async def work(state, ctx):
        for turn in range(10):
            async with ctx.reserve(40):
                with contextlib.suppress(type(error)):
                    await ctx.once(f"try:{turn}", stream)

    run = await q.dispatch(job(work), limits={"max_cost_units": 100})
    await q.wait_for_status(run)
    assert (len(made), await cost(q, run)) == (calls, spent)
