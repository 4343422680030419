"""Named budgets and the ledger of usage."""

import asyncio
from datetime import UTC, date, datetime

import pytest

from queuety_async import (
    BudgetExceeded,
    Context,
    KeyConflict,
    Money,
    NonRetryable,
    Queuety,
    UnknownBudget,
    WorkflowFailed,
    handler,
    task,
    usd,
    workflow,
)
from queuety_async.testing import MemoryQueuety

ACME = ["tenant:acme"]


@pytest.fixture
async def q(database):
    async with MemoryQueuety(database, now=datetime(2030, 1, 31, 12, tzinfo=UTC), timeout=10) as runtime:
        yield runtime


@task
async def pay(units: int, most: int | None = None, model: str | None = None) -> int:
    ctx = Context.current()
    async with ctx.reserve(most or units):
        await asyncio.sleep(0)
        await ctx.charge(units, model=model, input_tokens=3 * bool(model), output_tokens=int(bool(model)))
    return units


@task(cost_units=10)
async def flat() -> None:
    pass


@workflow
async def spree(count: int) -> int:
    return sum(await asyncio.gather(*(pay(10) for _ in range(count))))


async def figures(q, name="tenant:acme"):
    budget = await q.budgets.get(name)
    return budget.limit, budget.spent, budget.reserved, budget.remaining


async def statuses(q, runs):
    await q.advance()
    return sorted([(await q.workflow_status(run)).status for run in runs])


def test_dollars_are_millions_of_units():
    assert (usd(2.5), usd(0.07), usd("1e-7")) == (2_500_000, 70_000, 1)
    for bad in ("much", float("nan"), float("inf"), None):
        with pytest.raises(ValueError, match="number of dollars"):
            usd(bad)


async def test_concurrent_runs_never_pass_a_budget_and_other_tenants_keep_theirs(q):
    await q.budgets.set("tenant:*", 95, per="month")
    runs = [await pay.options(budgets=ACME).dispatch(10, 15) for _ in range(20)]
    other = await pay.options(budgets=["tenant:bolt"]).dispatch(40)
    outcomes = await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)
    assert outcomes.count(10) == 9
    assert all("'tenant:acme' is 95" in str(each) for each in outcomes if each != 10)
    assert await other.result() == 40
    assert (await figures(q), await figures(q, "tenant:bolt")) == ((95, 90, 0, 5), (95, 40, 0, 55))
    assert (await q.budgets.get("tenant:acme")).resets_at == datetime(2030, 2, 1, tzinfo=UTC)
    assert [each.name for each in await q.budgets.list(prefix="tenant:")] == ["tenant:*", "tenant:acme", "tenant:bolt"]
    assert await q.budgets.list(prefix="tenant_") == []


async def test_many_budgets_are_each_listed_once(q):
    names = [f"tenant:{n:04}" for n in range(1001)]
    await asyncio.gather(*(q.budgets.set(name, 1) for name in names))
    assert [each.name for each in await q.budgets.list()] == names


async def test_descendants_draw_on_all_of_a_runs_budgets(q):
    @workflow
    async def parent() -> int:
        return await spree(2) + await (await spree.options(budgets=["user:7"]).dispatch(1)).result()

    await q.budgets.set("tenant:acme", 100)
    await q.budgets.set("user:7", 10)
    assert await (await parent.options(budgets=ACME).dispatch()).result() == 30
    assert (await figures(q), await figures(q, "user:7")) == ((100, 30, 0, 70), (10, 10, 0, 0))
    with pytest.raises(WorkflowFailed, match="'user:7'"):
        await (await parent.options(budgets=ACME).dispatch()).result()
    assert [(row.budget, row.cost_units) for row in await q.usage(by=["budget"])] == [
        ("tenant:acme", 50),
        ("user:7", 10),
    ]
    assert (await q.usage())[0].cost_units == 50


async def test_builders_batches_chains_forks_and_schedules_draw_too(q):
    @handler(cost_units=10)
    async def step(state):
        pass

    await q.budgets.set("tenant:acme", 1000)
    first = await q.dispatch(Queuety.workflow("w").then(step).parallel([step, step]), budgets=ACME)
    await q.result(first)
    await q.result(await q.fork_workflow(first, at_step=1))
    await q.result(await q.create_batch([flat, flat], then=step, budgets=ACME))
    await q.result(await q.chain([flat.options(budgets=ACME), flat]))
    await q.schedules.add("hourly", flat.options(budgets=ACME), every=3600)
    await q.advance(hours=2)
    assert await figures(q) == (1000, 110, 0, 890)
    await q.budgets.remove("tenant:acme")
    await q.advance(hours=1)
    assert "no budget 'tenant:acme'" in (await q.schedules.list())[0].error
    assert (await q.usage())[0].declared == 120


@pytest.mark.parametrize(
    ("names", "error"),
    [(["nobody"], UnknownBudget), ("tenant:acme", TypeError), (["tenant:*"], ValueError), ([""], ValueError)],
)
async def test_bad_budget_is_refused_at_dispatch(q, names, error):
    await q.budgets.set("tenant:*", 5)
    with pytest.raises(error, match="budget"):
        await q.dispatch_many([pay.prepare(1), pay.options(budgets=names).prepare(1)])
    assert await q.list_workflows() == []


@pytest.mark.parametrize("bad", [{"per": "year"}, {"timezone": "Mars/Base"}, {"on_empty": "x"}, {"units": -1}])
async def test_bad_terms_are_refused(q, bad):
    with pytest.raises(ValueError, match=r"per|zone|on_empty|units"):
        await q.budgets.set("a", **{"units": 5, **bad})
    assert await q.budgets.get("a") is None


@pytest.mark.parametrize(
    ("per", "zone", "ends"),
    [
        ("hour", "Asia/Kolkata", "2030-01-31T12:30Z"),
        ("day", "America/New_York", "2030-02-01T05:00Z"),
        ("week", "UTC", "2030-02-04T00:00Z"),
        ("month", "Pacific/Auckland", "2030-02-28T11:00Z"),
    ],
)
async def test_waiting_runs_go_on_in_the_next_period_of_the_calendar(q, per, zone, ends):
    await q.budgets.set("tenant:*", 25, per=per, timezone=zone, on_empty="wait")
    runs = [await pay.options(budgets=ACME, max_attempts=1).dispatch(10) for _ in range(2)]
    assert [await run.result() for run in runs] == [10, 10]
    runs = [await pay.options(budgets=ACME, max_attempts=1).dispatch(10), await flat.options(budgets=ACME).dispatch()]
    ends = datetime.fromisoformat(ends)
    assert (await q.budgets.get("tenant:acme")).resets_at == ends
    await q.advance((ends - q.now).total_seconds() - 1)
    assert await statuses(q, runs) == ["waiting_for_budget"] * 2
    assert len(await q.list_workflows(status="waiting_for_budget")) == 2
    await q.advance(2)
    assert await statuses(q, runs) == ["completed"] * 2
    assert await figures(q) == (25, 20, 0, 5)


async def test_top_up_is_added_once_and_wakes_what_it_can_pay_for(q):
    await q.budgets.set("tenant:acme", 20, on_empty="wait")
    run = await spree.options(budgets=ACME).dispatch(5)
    await q.wait_for_status(run, "waiting_for_budget")
    for _ in range(2):
        await q.budgets.add("tenant:acme", 20, idempotency_key="invoice-1")
    assert (await statuses(q, [run]), await figures(q)) == (["waiting_for_budget"], (40, 40, 0, 0))
    with pytest.raises(KeyConflict):
        await q.budgets.add("tenant:acme", 30, idempotency_key="invoice-1")
    await q.budgets.set("tenant:acme", 30, on_empty="wait")
    assert await run.result() == 50
    with pytest.raises(UnknownBudget):
        await q.budgets.add("nobody", 1)


async def test_raising_a_pattern_or_cancelling_ends_the_wait(q):
    await q.budgets.set("tenant:*", 10, per="day", on_empty="wait")
    await (await pay.options(budgets=ACME).dispatch(10)).result()
    runs = [await pay.options(budgets=ACME).dispatch(5) for _ in range(2)]
    assert await statuses(q, runs) == ["waiting_for_budget"] * 2
    await runs[0].cancel()
    await q.budgets.set("tenant:*", 20, per="day", on_empty="wait")
    assert await statuses(q, runs) == ["cancelled", "completed"]
    assert await figures(q) == (20, 15, 0, 5)


async def test_small_request_is_not_held_up_by_a_large_one_that_waits(q):
    await q.budgets.set("tenant:acme", 10, on_empty="wait")
    large = await pay.options(budgets=ACME).dispatch(50)
    await q.wait_for_status(large, "waiting_for_budget")
    assert await (await pay.options(budgets=ACME).dispatch(5)).result() == 5


async def test_request_larger_than_a_period_fails_at_once(q):
    await q.budgets.set("tenant:acme", 9, per="day", on_empty="wait")
    for run in (await pay.options(budgets=ACME).dispatch(10), await flat.options(budgets=ACME).dispatch()):
        with pytest.raises(WorkflowFailed, match="'tenant:acme' is 9"):
            await run.result()


async def test_handler_that_waited_for_funds_pays_for_nothing_twice(q):
    bought = []

    @task
    async def three() -> None:
        ctx = Context.current()
        for n in range(3):

            async def buy(n=n):
                async with ctx.reserve(10):
                    bought.append(n)
                    await ctx.charge(10)

            await ctx.once(f"buy-{n}", buy)

    await q.budgets.set("tenant:acme", 10, per="day", on_empty="wait")
    run = await three.options(budgets=ACME, max_attempts=1).dispatch()
    await q.advance(days=3)
    await run.result()
    assert bought == [0, 1, 2]
    days = [(row.day, row.metered) for row in await q.usage(by=["day"])]
    assert days == [(date(2030, 1, 31), 10), (date(2030, 2, 1), 10), (date(2030, 2, 2), 10)]


async def test_spend_belongs_to_the_period_in_which_it_was_reserved(q):
    reserved, go = asyncio.Event(), asyncio.Event()

    @task(timeout=None)
    async def slow() -> None:
        async with Context.current().reserve(80):
            reserved.set()
            await go.wait()
            await Context.current().charge(60)

    await q.budgets.set("tenant:acme", 100, per="month")
    await q.advance(hours=11, minutes=59)
    run = await slow.options(budgets=ACME).dispatch()
    await reserved.wait()
    assert await figures(q) == (100, 0, 80, 20)
    await q.advance(minutes=2, patience=0.01)
    assert await (await pay.options(budgets=ACME).dispatch(90)).result() == 90
    go.set()
    await run.result()
    assert await figures(q) == (100, 90, 0, 10)
    assert (await q.usage(until=date(2030, 2, 1)))[0].cost_units == 60
    assert (await q.usage(since=date(2030, 2, 1), budget="tenant:acme"))[0].cost_units == 90


async def test_body_can_catch_an_empty_budget(q):
    @workflow
    async def thrifty() -> int:
        try:
            return await pay(50)
        except BudgetExceeded:
            return await pay(5)

    await q.budgets.set("tenant:acme", 10)
    assert await (await thrifty.options(budgets=ACME).dispatch()).result() == 5


async def test_usage_adds_up_and_outlives_the_runs(q):
    @task
    async def cut_short() -> None:
        async with Context.current().reserve(7):
            raise NonRetryable("no answer")

    await q.budgets.set("tenant:*", 1000)
    await pay.options(budgets=ACME).dispatch(20, 50, "large")
    await pay.options(budgets=ACME).dispatch(1, 50, "large")
    await pay.dispatch(4, None, "small")
    await flat.options(budgets=ACME).dispatch()
    await cut_short.options(budgets=ACME).dispatch()
    await q.advance(days=1)
    assert await q.purge(older_than=0) == 5
    (total,) = await q.usage()
    assert (total.cost_units, total.metered, total.estimated, total.declared) == (42, 25, 7, 10)
    assert (total.input_tokens, total.output_tokens, total.requests) == (9, 3, 3)
    rows = await q.usage(by=["budget", "model"])
    assert [(row.budget, row.model, row.cost_units, row.requests) for row in rows] == [
        (None, "small", 4, 1),
        ("tenant:acme", None, 17, 0),
        ("tenant:acme", "large", 21, 2),
    ]
    assert {row.workflow.rpartition(".")[2] for row in await q.usage(by=["workflow"])} == {"pay", "flat", "cut_short"}
    assert [row.day for row in await q.usage(by=["day"], timezone="Pacific/Auckland")] == [date(2030, 2, 1)]
    assert await figures(q) == (1000, 38, 0, 962)
    with pytest.raises(ValueError, match="by"):
        await q.usage(by=["day; DROP TABLE queuety_usage"])


async def test_a_cap_remembers_that_it_counts_money(q):
    @task
    async def in_money() -> bool:
        return isinstance(await Context.current().remaining_cost_units(), Money)

    @workflow(max_tree_cost_units=usd(1))
    async def capped() -> bool:
        return await (await in_money.dispatch()).result()

    await q.budgets.set("dollars", usd(1))
    await q.budgets.set("tokens", 10**6)
    targets = [
        capped,
        in_money.options(budgets=["dollars"]),
        in_money.options(limits={"max_cost_units": usd(1)}),
        in_money.options(budgets=["tokens"], limits={"max_cost_units": 5}),
    ]
    assert [await (await each.dispatch()).result() for each in targets] == [True, True, True, False]


WORKER = """
import asyncio, sys
from queuety_async import Context, Queuety, task

@task(name="named.buy", max_attempts=1)
async def buy() -> None:
    async with Context.current().reserve(10):
        print("bought", flush=True)
        await asyncio.sleep(0.01)
        await Context.current().charge(10)

async def main():
    async with Queuety(sys.argv[1], concurrency=4, lease=2):
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_budget_holds_across_processes_and_a_kill(database, spawn):
    async with Queuety(database, worker=False) as client:
        await client.budgets.set("tenant:acme", 600)
        runs = await client.dispatch_many("named.buy", [{}] * 100, budgets=ACME)
        workers = [await spawn(WORKER, database)]
        await workers[0].expect("bought")
        await workers[0].kill()
        workers += [await spawn(WORKER, database) for _ in range(2)]
        for run in runs:
            await client.wait_for_status(run, timeout=60)
        for worker in workers:
            await worker.kill()
        (total,) = await client.usage(budget="tenant:acme")
        assert await figures(client) == (600, 600, 0, 0)
        assert total.metered <= 10 * sum(len(worker.lines) for worker in workers) <= total.cost_units == 600


async def test_workers_share_a_budget_that_waits_through_top_ups_and_a_kill(database, spawn):
    async with Queuety(database, worker=False) as client:
        await client.budgets.set("tenant:acme", 25, on_empty="wait")
        runs = await client.dispatch_many("named.buy", [{}] * 60, budgets=ACME)
        workers = [await spawn(WORKER, database) for _ in range(3)]
        ended = asyncio.gather(*(client.result(run, timeout=90) for run in runs))
        while not ended.done():
            limit, spent, reserved, _ = await figures(client)
            assert spent + reserved <= limit
            if limit - spent < 10:
                await client.budgets.add("tenant:acme", 45)
                if limit == 295:
                    await workers[0].kill()
            await asyncio.wait([ended], timeout=0.02)
        await ended
        (total,) = await client.usage(budget="tenant:acme")
        assert (await figures(client))[1:3] == (total.cost_units, 0) and total.metered >= 600
