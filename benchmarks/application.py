"""Blocking dispatches and child processes: `python -m benchmarks.application --help`."""

import asyncio
import statistics
import time

import click

from queuety_async import Queuety, SyncQueuety, task

from .scale import as_command
from .trial import check

url_option = click.option("--url", help="An empty PostgreSQL database, instead of SQLite.")


@task(name="application.crunch", process=True)
def crunch(size: int) -> int:
    return sum(number * number for number in range(size)) % 1000


@click.group()
def main():
    """Each command works on a new database in the current directory."""


@main.command()
@url_option
@click.option("--calls", default=300, help="In each round.")
@click.option("--rounds", default=9)
@as_command
async def dispatch(database, url, calls, rounds):
    """One dispatch at a time, awaited and blocking."""

    def since(began=(0, 0)):
        """By the clock, and of the processor."""
        return time.perf_counter() - began[0], time.process_time() - began[1]

    async def awaited(job):
        began = since()
        for size in range(calls):
            await job.dispatch(size)
        return since(began)

    def blocking(job):
        began = since()
        for size in range(calls):
            job.dispatch_sync(size)
        return since(began)

    # They take turns, so that a slow spell of the machine falls on both. Only one is open at a time.
    times = []
    for _ in range(rounds):
        async with Queuety(url or database, worker=False) as q:
            await q.count_workflows()
            first = await awaited(crunch.options(queuety=q))
        with SyncQueuety(url or database) as client:
            await asyncio.to_thread(client.count_workflows)
            times.append((first, await asyncio.to_thread(blocking, crunch.options(queuety=client))))
    async with Queuety(url or database, worker=False) as q:
        check(sum((await q.count_workflows(cap=10**9)).values()), 2 * calls * rounds)
    for which, name in enumerate(("time", "processor time")):
        first, second = (
            1e6 / calls * statistics.median(each[which] for each in side) for side in zip(*times, strict=True)
        )
        print(f"{name}: async {first:,.0f} µs, blocking {second:,.0f} µs, {second / first:.2f} times")


@main.command()
@url_option
@click.option("--tasks", default=100, help="In each round.")
@click.option("--size", default=1_000_000, help="Numbers that each task squares.")
@click.option("--rounds", default=3)
@as_command
async def cores(database, url, tasks, size, rounds):
    """CPU-bound tasks in one child process, and in two."""
    expected = crunch(size)

    async def rate(processes):
        async with Queuety(url or database, processes=processes) as q:

            async def finish(count):
                for run in await q.dispatch_many([crunch.prepare(size)] * count):
                    check(await q.get_run(run).result(), expected)

            await finish(2 * processes)  # The children start.
            began = time.perf_counter()
            await finish(tasks)
            return tasks / (time.perf_counter() - began)

    rates = [(await rate(1), await rate(2)) for _ in range(rounds)]
    one, two = map(statistics.median, zip(*rates, strict=True))
    print(f"one process {one:.1f} tasks/s, two {two:.1f}: {two / one:.2f} times")


if __name__ == "__main__":
    main()
