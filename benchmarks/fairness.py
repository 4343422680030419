"""What fairness keys add to the cost of working off a backlog: `python -m benchmarks.fairness --help`."""

import asyncio
import tempfile
import time
import uuid
from pathlib import Path

import click

from queuety_async import Queuety, task

BATCH = 10_000


class Countdown:
    def __init__(self, left):
        self.left, self.done = left, asyncio.Event()


@task(name="fairness.job")
async def job() -> None:
    countdown = COUNTDOWNS[-1]
    countdown.left -= 1
    if not countdown.left:
        countdown.done.set()


@task(name="fairness.limited", concurrency_limit=20)
async def limited() -> None:
    await job()


COUNTDOWNS = []


async def cost(database, target, keys, backlog, timed):
    """Wall and CPU microseconds for each of the first jobs of a backlog."""
    calls = [target.options(fairness_key=key).prepare() for key in (range(keys) if keys else [None])]
    async with Queuety(database, worker=False) as client:
        for first in range(0, backlog, BATCH):
            await client.dispatch_many([calls[n % len(calls)] for n in range(first, min(first + BATCH, backlog))])
    COUNTDOWNS.append(countdown := Countdown(timed))
    async with Queuety(database):
        began = time.perf_counter(), time.process_time()
        await countdown.done.wait()
        return (time.perf_counter() - began[0]) / timed * 1e6, (time.process_time() - began[1]) / timed * 1e6


@click.command()
@click.option("--postgres", metavar="URL", help="Use new schemas of this database instead of SQLite files.")
@click.option("--keys", default=10_000, show_default=True)
@click.option("--jobs", default=20_000, show_default=True, help="How many are timed.")
@click.option("--long", default=200_000, show_default=True, help="The backlog under one key.")
@click.option("--limit", is_flag=True, help="Put the jobs under a concurrency limit.")
def main(postgres, keys, jobs, long, limit):
    """Times the same jobs with no key, with many keys, and at the head of one key's long line."""
    target, base = limited if limit else job, None
    for count, backlog in ((0, jobs), (keys, jobs), (1, long)):
        with tempfile.TemporaryDirectory(dir=".") as directory:
            schema = f"{'&' if '?' in (postgres or '') else '?'}schema=fairness_{uuid.uuid4().hex[:8]}"
            database = postgres + schema if postgres else Path(directory, "fairness.db")
            wall, cpu = asyncio.run(cost(database, target, count, backlog, jobs))
        base = base or (wall, cpu)
        click.echo(
            f"{count:>7,} keys, {backlog:>9,} waiting: {wall:.0f} µs a job ({wall / base[0]:.2f}x), "
            f"{cpu:.0f} µs of this process's CPU ({cpu / base[1]:.2f}x)"
        )


if __name__ == "__main__":
    main()
