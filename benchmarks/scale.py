"""Figures at scale on SQLite, one subcommand each: `python -m benchmarks.scale --help`. Linux only."""

import asyncio
import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from queuety_async import Queuety, durable, handler, task
from queuety_async import workflow as function

from .growth import count, finish, five, in_flight, workflow
from .trial import check

PARKED = workflow("parked").wait_for_signal("go", timeout=86400).then(count)
SPAWN = multiprocessing.get_context("spawn")


@handler
async def chat(state):
    turn = {"role": "user", "text": os.urandom(500).hex()}
    return {"n": state.get("n", 0) + 1, "messages": [*state.get("messages", []), turn]}


@handler
async def stick(state, ctx):
    if ctx.deps:
        await ctx.deps.wait()


@handler
def burn(state, item):
    return sum(range(50_000))


@task(name="scale.add_one")
async def add_one(n: int) -> int:
    return n + 1


@function(name="scale.parked")
async def parked_function(n: int) -> int:
    async with asyncio.timeout(86400):
        await durable.receive("go")
    return await add_one(n)


@function(name="scale.wide", max_operations=200_000)
async def wide(calls: int) -> int:
    durable.publish("sum", total := sum(await asyncio.gather(*map(add_one, range(calls)))))
    await durable.receive("go")
    return total


@function(name="scale.long", max_operations=200_000)
async def long(calls: int) -> int:
    n = 0
    for _ in range(calls):
        n = await add_one(n)
    durable.publish("sum", n)
    await durable.receive("go")
    return n


@click.group()
def main():
    """Each command works on a new database in the current directory."""


def as_command(function):
    @functools.wraps(function)
    def run(**options):
        with tempfile.TemporaryDirectory(dir=".") as directory:
            asyncio.run(function(Path(directory, "scale.db").resolve(), **options))

    return run


def command(function):
    return main.command()(as_command(function))


def megabytes(path):
    return path.stat().st_size / 1e6 if path.exists() else 0


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


async def median_ms(call, times=20):
    durations = []
    for _ in range(times):
        began = time.perf_counter()
        await call()
        durations.append(time.perf_counter() - began)
    return f"{statistics.median(durations) * 1000:.2f} ms"


def in_process(function, *arguments):
    asyncio.run(function(*arguments))


@contextlib.contextmanager
def process(function, *arguments):
    child = SPAWN.Process(target=in_process, args=(function, *arguments))
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


async def park(database, runs):
    async with Queuety(database, worker=False) as q:
        for _ in range(runs // 10_000):
            await q.dispatch_many(PARKED, [{"n": 0}] * 10_000)


@command
@click.option("--runs", default=1_000_000)
async def parked(database, runs):
    """Start-up, memory, idle load and reads with this many parked runs, each with a timer."""
    with process(park, database, runs) as child:
        child.join()
    began = time.perf_counter()
    async with Queuety(database) as q:
        print(f"start-up {time.perf_counter() - began:.3f} s, file {megabytes(database):.0f} MB")
        await asyncio.sleep(1)
        used = time.process_time()
        await asyncio.sleep(10)
        print(f"idle {(time.process_time() - used) * 10:.2f}% of a core, resident {resident_megabytes():.0f} MB")
        middle = runs // 2
        await q.signal(middle, "go")
        check((await q.result(middle))["n"], 1)
        reads = {
            "status": lambda: q.workflow_status(middle + 1),
            "list": lambda: q.list_workflows(),
            "list by status and name": lambda: q.list_workflows("completed", "parked"),
            "timeline": lambda: q.workflow_timeline(middle),
            "export": lambda: q.export_workflow(middle),
            "purge": lambda: q.purge(0),
            "`queuety workflow status`": lambda: asyncio.to_thread(
                subprocess.run,
                [sys.executable, "-m", "queuety_async.cli", "--db", database, "workflow", "status", "1"],
                check=True,
                capture_output=True,
            ),
        }
        for label, read in reads.items():
            print(label, await median_ms(read))


@command
async def history(database):
    """The size on disk of a 2,000-turn chat of 1 kB turns."""
    async with Queuety(database) as q:
        check(len((await finish(q, workflow("chat").then(chat).repeat_until("chat", "n", 2000)))["messages"]), 2000)
    print(f"file {megabytes(database):.1f} MB")


async def tick(lateness):
    while True:
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        lateness.append(time.perf_counter() - began - 0.001)


@command
async def functions(database):
    """Wide and long workflow functions, and their replay in a new runtime."""
    for label, body, calls in (("gather", wide, 10_000), ("gather", wide, 100_000), ("loop", long, 100_000)):
        async with Queuety(database):
            began = time.perf_counter()
            run = await body.dispatch(calls)
            total = await run.value("sum")
            cost = (time.perf_counter() - began) / calls * 1e6
        async with Queuety(database) as q:
            ticking = asyncio.create_task(tick(lateness := []))
            began = time.perf_counter()
            await q.signal(run, "go")
            loaded = time.perf_counter()
            check(await q.get_run(run).result(), total)
            times = f"loaded in {loaded - began:.2f} s, replayed in {time.perf_counter() - loaded:.2f} s"
            ticking.cancel()
        lag = f"p99 {statistics.quantiles(lateness, n=100)[98] * 1000:.0f} ms, at most {max(lateness) * 1000:.0f} ms"
        print(f"{label} of {calls:,}: {cost:.0f} µs a call; {times}; the host's loop late by {lag}")


@command
@click.option("--runs", default=1_000_000)
async def parked_functions(database, runs):
    """Memory with this many parked workflow functions, in the worker that ran them and in a new one."""
    async with Queuety(database) as q:
        for _ in range(runs // 1000):
            await q.dispatch_many(parked_function, [{"n": 0}] * 1000)
        while await q.list_workflows("running", limit=1, brief=True):
            await asyncio.sleep(0.05)
        print(f"the worker that parked them: resident {resident_megabytes():.0f} MB")
    with process(rest, database) as child:
        child.join()


async def rest(database):
    async with Queuety(database):
        await asyncio.sleep(5)
        print(f"a new worker: resident {resident_megabytes():.0f} MB")


@command
async def lag(database):
    """How late a 1 ms timer of the host fires under full load."""
    builder = five(count)
    for label, runs, width, text in (("small", 20_000, 1000, ""), ("900 kB", 500, 10, "x" * 900_000)):
        async with Queuety(database) as q:
            ticking = asyncio.create_task(tick(lateness := []))
            await in_flight(runs, width, lambda _, text=text: finish(q, builder, {"text": text}))
            ticking.cancel()
        print(f"{label} state, {width} in flight: p99 {statistics.quantiles(lateness, n=100)[98] * 1000:.1f} ms")


async def hold(database, runs, ready):
    async with Queuety(database, concurrency=runs, deps=asyncio.Event()) as q:
        for _ in range(runs // 10_000):
            await q.dispatch_many(stick, [{}] * 10_000)
        ready.set()
        await asyncio.Event().wait()


@command
@click.option("--runs", default=100_000)
async def recovery(database, runs):
    """Finishing this many runs whose process was killed while all were running."""
    ready = SPAWN.Event()
    with process(hold, database, runs, ready):
        ready.wait()
    began = time.perf_counter()
    async with Queuety(database) as q:
        while await q.list_workflows("running", limit=1, brief=True):
            await asyncio.sleep(0.05)
        print(f"{runs:,} runs in {time.perf_counter() - began:.1f} s")
        check(await q.list_workflows("failed"), [])


@handler
async def note_lateness(state, ctx):
    ctx.deps.append(time.time() - state["due"])


@command
@click.option("--pending", default=100_000)
async def timers(database, pending):
    """How late a timer's next step starts, beside this many pending timers."""
    with process(park, database, pending) as child:
        child.join()
    lateness = []
    builder = workflow("timer").delay(0.05).then(note_lateness)
    async with Queuety(database, deps=lateness) as q:
        for _ in range(200):
            await finish(q, builder, {"due": time.time() + 0.05})
        late = f"median {statistics.median(lateness) * 1000:.1f} ms late, at most {max(lateness) * 1000:.1f} ms"
        print(f"{late}; {len(asyncio.all_tasks())} asyncio tasks")


@main.command()
def imports():
    """Time to start Python and import the runtime, and to print the command's help."""
    for arguments in (
        ["-c", "pass"],
        ["-c", "from queuety_async import Queuety"],
        ["-m", "queuety_async.cli", "--help"],
    ):
        run = functools.partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        print(*arguments, asyncio.run(median_ms(functools.partial(asyncio.to_thread, run))))


async def work(database):
    async with Queuety(database):
        await asyncio.Event().wait()


@command
async def workers(database):
    """A client's view of 1, 2 and 4 worker processes."""
    builder, fan = five(count), workflow("burn").for_each("items", burn, "sums")
    async with Queuety(database, worker=False) as q:
        for number in (1, 2, 4):
            with contextlib.ExitStack() as stack:
                for _ in range(number):
                    stack.enter_context(process(work, database))
                while len(await q.workers()) != number:
                    await asyncio.sleep(0.05)
                began = time.perf_counter()
                await in_flight(6000, 400, lambda _: finish(q, builder))
                middle = time.perf_counter()
                check((await finish(q, fan, {"items": [0] * 3000}))["sums"]["succeeded"], 3000)
                rates = f"{30_000 / (middle - began):,.0f} steps/s"
                rates += f", {3000 / (time.perf_counter() - middle):,.0f} busy items/s"
                ids = iter(await q.dispatch_many(PARKED, [{}] * 20))

                async def signal(ids=ids):
                    await q.signal(run := next(ids), "go")
                    await q.result(run)

                print(f"{number} workers: {rates}, signal to result {await median_ms(signal)}")


@command
@click.option("--minutes", default=10)
async def soak(database, minutes):
    """Memory and file sizes each minute, under 2,000 steps a second with 10 s of retention."""
    builder = five(count)
    async with Queuety(database, retention=10) as q:
        began = time.monotonic()
        for tick in range(1, minutes * 600 + 1):
            await in_flight(40, 40, lambda _: finish(q, builder))
            await asyncio.sleep(began + tick / 10 - time.monotonic())
            if not tick % 600:
                sizes = f"file {megabytes(database):.1f} MB, WAL {megabytes(Path(f'{database}-wal')):.1f} MB"
                print(f"minute {tick // 600}: resident {resident_megabytes():.0f} MB, {sizes}", flush=True)


if __name__ == "__main__":
    main()
