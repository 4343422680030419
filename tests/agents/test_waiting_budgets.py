"""Named budgets with `on_empty="wait"`, beside all that a run can be doing."""

import asyncio
from datetime import UTC, datetime

import pytest

from queuety_async import Context, NonRetryable, Queuety, WorkflowFailed, handler, task, usd, workflow
from queuety_async.testing import MemoryQueuety

ACME = ["acme"]
pytestmark = pytest.mark.stores("sqlite")
on_both_stores = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
async def q(database):
    async with MemoryQueuety(database, now=datetime(2030, 1, 1, tzinfo=UTC), timeout=10) as runtime:
        yield runtime


async def spend(units):
    ctx = Context.current()
    async with ctx.reserve(units):
        await asyncio.sleep(0)
        await ctx.charge(units)


@task(max_attempts=1)
async def pay(units: int) -> None:
    await spend(units)


async def parked(q, target, *arguments):
    run = await target.options(budgets=ACME).dispatch(*arguments)
    assert (await q.wait_for_status(run, "waiting_for_budget")).waiting_for == ACME
    return run


async def settled(q):
    """What was spent, on which the budget and the ledger agree."""
    budget, (row,) = await q.budgets.get("acme"), await q.usage(budget="acme")
    assert (budget.reserved, budget.spent) == (0, row.cost_units)
    return budget.spent


@on_both_stores
async def test_large_request_holds_up_no_small_one_that_was_parked_after_it(q):
    await q.budgets.set("acme", 0, on_empty="wait")
    large = [await parked(q, pay, 1000) for _ in range(5)]
    small = [await parked(q, pay, units) for units in (5, 5, 5, 5, 20)]
    await q.budgets.add("acme", 40)
    await asyncio.gather(*(run.result() for run in small))
    await q.budgets.add("acme", 5000)
    await asyncio.gather(*(run.result() for run in large))
    assert await settled(q) == 5040


@pytest.mark.parametrize("branches", [1, 2])
async def test_nested_reservations_wait_until_there_is_room_for_all(q, branches):
    @task(max_attempts=1)
    async def nested() -> None:
        async def branch():
            async with Context.current().reserve(40):
                await asyncio.sleep(0.01)
                await spend(30)

        await asyncio.gather(*(branch() for _ in range(branches)))

    await q.budgets.set("acme", 40 * branches + 10, on_empty="wait")
    run = await parked(q, nested)
    await q.budgets.add("acme", 100)
    await run.result()
    assert await settled(q) == 30 * branches


@on_both_stores
async def test_runs_that_each_hold_what_the_other_needs_take_turns(q):
    both = asyncio.Barrier(2)
    met = []

    @task(max_attempts=1)
    async def nested() -> None:
        async with Context.current().reserve(40):
            if len(met) < 2:
                met.append(None)
                await both.wait()
            await spend(25)

    await q.budgets.set("acme", 100, on_empty="wait")
    await asyncio.gather(*(run.result() for run in [await nested.options(budgets=ACME).dispatch() for _ in range(2)]))
    assert await settled(q) == 50


async def test_handlers_whose_declared_costs_crowd_a_budget_wait_rather_than_fail(q):
    @handler(cost_units=5, max_attempts=1)
    async def buy(state):
        await spend(20)

    await q.budgets.set("acme", 50, per="day", on_empty="wait")
    runs = await q.dispatch_many(buy, [{}] * 10, budgets=ACME)
    for _ in range(5):
        await q.advance(days=1)
    await asyncio.gather(*map(q.result, runs))
    assert [row.cost_units for row in await q.usage(by=["day"])] == [50] * 5


@pytest.mark.parametrize("declared", [0, 50])
@pytest.mark.parametrize("until", ["top-up", "release"])
async def test_child_waits_for_room_beside_what_its_parent_holds(q, declared, until):
    children, release = asyncio.Queue(), asyncio.Event()

    @task(cost_units=declared, max_attempts=1)
    async def child() -> None:
        await spend(50 - declared)

    @task(max_attempts=1)
    async def parent() -> None:
        async with Context.current().reserve(80):
            children.put_nowait(run := await child.dispatch())
            await (run.result() if until == "top-up" else release.wait())

    await q.budgets.set("acme", 100, on_empty="wait")
    run = await parent.options(budgets=ACME).dispatch()
    started = await children.get()
    await q.wait_for_status(started, "waiting_for_budget")
    await q.budgets.add("acme", 30) if until == "top-up" else release.set()
    await asyncio.gather(run.result(), started.result())
    assert await settled(q) == 50


@pytest.mark.parametrize("form", ["compensation", "finally"])
async def test_cleanup_that_reserves_waits_without_starting_over_and_over(q, form):
    starts = []

    @task
    async def refund() -> None:
        starts.append(None)
        await spend(10)

    @handler
    async def undo(state):
        starts.append(None)
        await spend(10)

    @handler
    async def book(state):
        pass

    @workflow
    async def trip() -> None:
        try:
            await asyncio.sleep(3600)
        finally:
            await refund()

    await q.budgets.set("acme", 0, on_empty="wait")
    flow = (
        trip if form == "finally" else Queuety.workflow("w").then(book, cost_units=0).compensate_with(undo).delay(3600)
    )
    run = await q.dispatch(flow, budgets=ACME)
    await q.wait_for_status(run, "waiting_for_timer")
    await q.cancel_workflow(run)
    await q.advance(60)
    assert "waits for the budget 'acme'" in (await q.workflow_status(run)).stalled_reason
    await q.budgets.add("acme", 10)
    await q.advance(1)
    assert (len(starts), await settled(q)) == (2, 10)


async def test_nothing_waits_for_what_another_limit_refuses(q):
    await q.budgets.set("acme", 0, on_empty="wait")
    run = await pay.options(budgets=ACME, limits={"max_cost_units": 5}).dispatch(10)
    with pytest.raises(WorkflowFailed, match="max_cost_units is 5"):
        await run.result()


async def test_wide_gather_starts_few_calls_only_to_park_them(q):
    starts = []

    @task
    async def item() -> None:
        starts.append(None)
        await spend(1)

    @workflow
    async def wide() -> None:
        await asyncio.gather(*(item() for _ in range(1000)))

    await q.budgets.set("acme", 0, on_empty="wait")
    run = await parked(q, wide)
    await q.advance(1)
    assert len(starts) < 700
    await q.budgets.add("acme", 1000)
    await run.result()
    assert await settled(q) == 1000


@on_both_stores
async def test_parked_fan_out_goes_through_a_pause_a_paused_queue_a_rewind_and_a_restart(database):
    @handler(concurrency_limit=2)
    async def each(state):
        await spend(10)

    flow = Queuety.workflow("w").for_each("items", each, "results", cost_units=0)
    async with MemoryQueuety(database) as q:
        await q.budgets.set("acme", 25, on_empty="wait")
        run = await q.dispatch(flow, {"items": [1, 2, 3, 4]}, budgets=ACME)
        await q.advance(1)
        await q.pause_workflow(run)
        await q.rewind_workflow(run, 0)
        await q.resume_workflow(run)
        await q.wait_for_status(run, "waiting_for_budget")
        await q.queues.pause("default")
    async with MemoryQueuety(database) as q:
        await q.budgets.add("acme", 35)
        await q.advance(1)
        assert "is paused" in (await q.workflow_status(run)).stalled_reason
        await q.queues.resume("default")
        await q.result(run)
        assert await settled(q) == 60


@pytest.mark.parametrize("change", ["remove", "fail"])
async def test_new_terms_reach_calls_that_hold_units_and_calls_that_wait(q, change):
    holding, go = asyncio.Event(), asyncio.Event()

    @task(max_attempts=1)
    async def holder() -> None:
        async with Context.current().reserve(10):
            holding.set()
            await go.wait()
            raise NonRetryable("No answer.")

    await q.budgets.set("acme", 10, on_empty="wait")
    first = await holder.options(budgets=ACME).dispatch()
    await holding.wait()
    second = await parked(q, pay, 20)
    await (q.budgets.remove("acme") if change == "remove" else q.budgets.set("acme", 15, per="day"))
    assert (await q.wait_for_status(second)).status == ("completed" if change == "remove" else "failed")
    go.set()
    await q.wait_for_status(first, "failed")
    await q.budgets.set("acme", 100)
    assert await settled(q) == (30 if change == "remove" else 10)


async def test_dollars_stay_dollars(q):
    @task
    async def in_money() -> bool:
        return type(await Context.current().remaining_cost_units()) is type(usd(1))

    await q.budgets.set("seats", 3 * usd(10) + usd(5) // 2 - 1)
    assert (await q.budgets.get("seats")).in_usd
    await q.budgets.set("tokens", 1000)
    with pytest.raises(ValueError, match="not set in usd"):
        await q.budgets.add("tokens", usd(5))
    await q.queues.set_budget("default", usd(5), per=60)
    assert await (await in_money.dispatch()).result()
