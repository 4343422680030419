"""Time per item for each feature at three sizes: `python -m benchmarks.growth [DATABASE_URL] [--only WORD]`.

A case prepares what it needs, then yields; what follows the yield is timed, and checks its answer.
It yields the number of items timed, if that is not its size.
"""

import asyncio
import contextlib
import tempfile
import time
import uuid
from pathlib import Path

import click
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel

from queuety_async import Queuety, handler

from .trial import check

CASES = {}
workflow = Queuety.workflow


class Counter(BaseModel):
    n: int = 0


@handler
async def count(state):
    return {"n": state.get("n", 0) + 1}


@handler
async def count_typed(state: Counter):
    return Counter(n=state.n + 1)


@handler
def count_in_thread(state):
    return {"n": state.get("n", 0) + 1}


@handler
async def count_metered(state, ctx):
    async with ctx.reserve(3):
        await ctx.charge(2)
    return {"n": state.get("n", 0) + 1}


@handler(concurrency_group="tenant:{tenant}", concurrency_limit=2)
async def count_for_tenant(state):
    return {"n": 1}


@handler(rate_limit=(1, 3600))
async def count_hourly(state):
    return {"n": 1}


@handler
async def double(state, item):
    return 2 * item


@handler
async def call_tools(state, ctx):
    async def tool(number):
        return number

    return {"n": len([await ctx.once(f"tool:{number}", tool, number) for number in range(state["calls"])])}


def case(label, smallest, **options):
    def register(function):
        CASES[label] = (function, smallest, options)
        return function

    return register


async def finish(q, builder, payload=None):
    return await q.result(await q.dispatch(builder, payload))


async def in_flight(size, width, one):
    numbers = iter(range(size))

    async def client():
        for number in numbers:
            await one(number)

    await asyncio.gather(*(client() for _ in range(width)))


def runs_of(label, make, expected, **options):
    @case(f"{label}, per run, 100 in flight", 100, **options)
    async def many(q, size):
        async def one(_):
            check((await finish(q, make()))["n"], expected)

        yield
        await in_flight(size, 100, one)


def five(step):
    return workflow("five").then(step).then(step).then(step).then(step).then(step)


def same(builder):
    return lambda: builder


BIG = 10**9
GUARDED = five(count).max_transitions(BIG).max_cost_units(BIG).max_state_bytes(BIG).max_tree_cost_units(BIG)
runs_of("Five steps", same(five(count)), 5)
runs_of("Five steps with budgets, a tree cap and pruning", same(GUARDED.prune_state_after()), 5)
runs_of("Five pydantic-typed steps", same(five(count_typed)), 5)
runs_of("Five plain `def` steps", same(five(count_in_thread)), 5)
runs_of("Five steps that reserve and charge", same(five(count_metered).max_cost_units(100)), 5)
runs_of("Five steps, builder made anew", lambda: five(count), 5)
SDK = {"tracer_provider": TracerProvider(), "meter_provider": MeterProvider()}
runs_of("Five steps with the OpenTelemetry SDK", same(five(count)), 5, **SDK)
runs_of("`parallel` of five", same(workflow("parallel").parallel([count] * 5)), 1)
runs_of("`delay` of 1 ms and a step", same(workflow("delay").delay(0.001).then(count)), 1)
runs_of("`run_workflow` of one step", same(workflow("outer").run_workflow(workflow("inner").then(count))), 1)


@case("One loop, per lap", 1000)
async def loop(q, size):
    yield
    check((await finish(q, workflow("loop").then(count).repeat_until("count", "n", size)))["n"], size)


@case("One fan-out, per item", 1000)
async def fan_out(q, size):
    yield
    state = await finish(q, workflow("fan").for_each("items", double, "doubled"), {"items": [*range(size)]})
    check(state["doubled"]["succeeded"], size)


@case("One group under a tree cap, per child", 100)
async def group(q, size):
    parent = workflow("parent").start_agents("items", workflow("child").then(count)).wait_for_agent_group()
    yield
    check(len((await finish(q, parent.max_tree_cost_units(size), {"items": [*range(size)]}))["agent_results"]), size)


@case("One tool loop, per `once`", 100)
async def tool_loop(q, size):
    yield
    check((await finish(q, call_tools, {"calls": size}))["n"], size)


@case("Kept signals, per signal sent and consumed", 100)
async def inbox(q, size):
    run = await q.dispatch(
        workflow("inbox").wait_for_signal("go").wait_for_signal("x", name="x").repeat_until("x", "last")
    )
    yield
    await in_flight(size, 100, lambda number: q.signal(run, "x", {"last": number == size - 1, "n": number}))
    await q.signal(run, "go")
    check((await q.result(run))["n"], size - 1)


async def finish_jobs(q, job, payloads):
    ids = await q.dispatch_many(job, payloads)

    async def one(number):
        check((await q.result(ids[number]))["n"], 1)

    await in_flight(len(ids), 100, one)


def tenants(label, tenant_of):
    @case(f"Jobs under limits, {label}, per job", 500)
    async def jobs(q, size):
        yield
        await finish_jobs(q, count_for_tenant, [{"tenant": tenant_of(number)} for number in range(size)])


tenants("50 tenants", lambda number: number % 50)
tenants("five jobs to a tenant", lambda number: number // 5)


@case("One step beside this many jobs that a limit holds back", 1000)
async def held_back(q, size):
    await q.dispatch_many(count_hourly, [{}] * size)
    yield 2000
    check((await finish(q, workflow("loop").then(count).repeat_until("count", "n", 2000)))["n"], 2000)


@case("One step beside this many timers", 1000)
async def timers(q, size):
    await q.dispatch_many(count, [{}] * size, delay=3600)
    yield 2000
    check((await finish(q, workflow("loop").then(count).repeat_until("count", "n", 2000)))["n"], 2000)


@case("Timeline and export of one loop, per lap", 100)
async def history(q, size):
    run = await q.dispatch(workflow("loop").then(count).repeat_until("count", "n", size))
    await q.result(run)
    yield
    check(sum(event.kind == "attempt" for event in await q.workflow_timeline(run)), size)
    check((await q.export_workflow(run))["state"]["n"], size)


@case("Purge, per run", 1000)
async def purge(q, size):
    await finish_jobs(q, count, [{}] * size)
    yield
    check(await q.purge(0), size)


async def measure(database, function, size, options):
    async with Queuety(database, **options) as q, contextlib.aclosing(function(q, size)) as steps:
        items = await anext(steps) or size
        began = time.perf_counter()
        await anext(steps, None)
        return (time.perf_counter() - began) / items


@click.command()
@click.argument("url", required=False)
@click.option("--only", default="", help="Run the cases whose label holds this text.")
def main(url, only):
    """Without a PostgreSQL URL, each measurement gets a new SQLite file in the current directory."""
    print("| Case | Smallest size | µs | µs at 10x | µs at 100x |\n|---|---:|---:|---:|---:|")
    for label, (function, smallest, options) in CASES.items():
        if only in label:
            times = []
            for size in (smallest, smallest, 10 * smallest, 100 * smallest):  # The first is a warm-up.
                with tempfile.TemporaryDirectory(dir=".") as directory:
                    database = f"{url}?schema=growth_{uuid.uuid4().hex}" if url else Path(directory, "growth.db")
                    times.append(asyncio.run(measure(database, function, size, options)))
            print(f"| {label} | {smallest:,} |", *(f"{each * 1e6:,.0f} |" for each in times[1:]), flush=True)


if __name__ == "__main__":
    main()
