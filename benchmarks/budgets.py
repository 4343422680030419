"""What named budgets and the ledger of usage cost: `python -m benchmarks.budgets --help`."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime, timedelta

import click

from queuety_async import Queuety, handler
from queuety_async.testing import MemoryQueuety

from .growth import count, five, in_flight, workflow
from .scale import as_command, median_ms, process, work
from .trial import check

FIVE = five(count)


@click.group()
def main():
    """Each command works on a new database in the current directory."""


async def runs_per_second(q, budgets_of, runs=4000, width=100):
    async def one(index):
        await q.result(await q.dispatch(FIVE, budgets=budgets_of(index)))

    began = time.perf_counter()
    await in_flight(runs, width, one)
    return runs / (time.perf_counter() - began)


async def compare(q, cases, **options):
    rates = {label: [] for label in cases}
    for _ in range(3):
        for label, budgets_of in cases.items():
            rates[label].append(await runs_per_second(q, budgets_of, **options))
    plain = max(rates["no budget"])
    for label, found in rates.items():
        print(f"{label}: {max(found):,.0f} runs/s, {plain / max(found):.2f} times the cost")


@main.command()
@as_command
async def cost(database):
    """Runs of five steps with and without a budget, and then beside 100,000 budgets."""
    cases = {"no budget": lambda _: None, "one budget": lambda _: ["t:0"], "100 budgets": lambda n: [f"t:{n % 100}"]}
    async with Queuety(database) as q:
        await q.budgets.set("t:*", 10**12, per="month")
        await compare(q, cases)
        await in_flight(100_000, 1000, lambda n: q.budgets.set(f"other:{n}", 100, per="month"))
        print("Beside 100,000 budgets:")
        await compare(q, cases)


@main.command()
@click.option("--url", help="An empty PostgreSQL database, instead of SQLite.")
@as_command
async def hot(database, url):
    """Four workers that all draw on one budget."""
    async with Queuety(url or database, worker=False) as q:
        await q.budgets.set("hot", 10**12, per="month")
        with contextlib.ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(process(work, url or database))
            while len(await q.workers()) != 4:
                await asyncio.sleep(0.05)
            await compare(q, {"no budget": lambda _: None, "one budget": lambda _: ["hot"]}, width=400)


@handler
async def bill(state, ctx):
    await asyncio.gather(*(ctx.charge(2, model=f"model-{n % 2}", input_tokens=9) for n in range(state["charges"])))


@main.command()
@click.option("--tenants", default=20)
@click.option("--charges", default=2, help="For each tenant in each quarter hour of a month.")
@as_command
async def usage(database, tenants, charges):
    """One tenant's month. The ledger has a row for each quarter hour and model, however many charges that had."""
    first, billing, quarters = datetime(2030, 1, 1, tzinfo=UTC), workflow("bill").then(bill, cost_units=0), 31 * 96
    async with MemoryQueuety(database, now=first, retention=3600) as q:
        await q.budgets.set("t:*", 10**12, per="month")
        for _ in range(quarters):
            await asyncio.gather(
                *(q.dispatch(billing, {"charges": charges}, budgets=[f"t:{n}"]) for n in range(tenants))
            )
            await q.advance(minutes=15)

        async def month():
            rows = await q.usage(budget="t:0", since=first, until=first + timedelta(31), by=["day", "model"])
            check(sum(row.requests for row in rows), quarters * charges)

        print(f"among {quarters * tenants * charges:,} charges, by day and model: {await median_ms(month)}")


if __name__ == "__main__":
    main()
