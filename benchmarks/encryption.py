"""What encryption costs: `python -m benchmarks.encryption --help`."""

import asyncio
import resource
import secrets
import time

import click

from queuety_async import Queuety

from .growth import count, five, in_flight
from .scale import PARKED, SPAWN, as_command

FIVE = five(count)
OLD, NEW = secrets.token_urlsafe(32), secrets.token_urlsafe(32)


@click.group()
def main():
    """Each command works on a new database in the current directory."""


async def timed(q, target, payload, runs, width=100):
    """Seconds by the clock, and of CPU."""

    async def one(_):
        await q.result(await q.dispatch(target, payload))

    began = time.perf_counter(), time.process_time()
    await in_flight(runs, width, one)
    return time.perf_counter() - began[0], time.process_time() - began[1]


@main.command()
@click.option("--url", help="A PostgreSQL URL with no query, whose schemas `plain` and `keyed` are empty.")
@as_command
async def cost(database, url):
    """The same runs with and without keys."""
    places = [f"{url}?schema={name}" if url else f"{database}.{name}" for name in ("plain", "keyed")]
    cases = {
        "a job": (count, {}, 5000),
        "five steps": (FIVE, {}, 2000),
        "five steps, 10 kB payload": (FIVE, {"text": secrets.token_hex(5000)}, 1000),
    }
    async with Queuety(places[0]) as plain, Queuety(places[1], encryption_keys=[NEW]) as keyed:
        for label, case in cases.items():
            rounds = [[await timed(q, *case) for q in (plain, keyed)] for _ in range(5)]
            (clock, cpu), (keyed_clock, keyed_cpu) = (map(min, zip(*each)) for each in zip(*rounds))  # noqa: B905
            print(
                f"{label}: {case[2] / clock:,.0f} runs/s, with keys {case[2] / keyed_clock:,.0f}: "
                f"{keyed_clock / clock:.2f} times the time and {keyed_cpu / cpu:.2f} times the CPU"
            )


def _reencrypt(database, keys):
    async def rewrite():
        async with Queuety(database, worker=False, encryption_keys=keys) as q:
            before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
            runs = await q.reencrypt()
            grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
            print(f"{runs:,} runs in {time.perf_counter() - began:.1f} s; peak memory grew by {grown:.0f} MB")

    asyncio.run(rewrite())


@main.command()
@click.option("--runs", default=100_000)
@click.option("--url", help="An empty PostgreSQL database, instead of SQLite.")
@as_command
async def rotate(database, runs, url):
    """Re-encrypt parked runs from another process, beside live traffic."""
    async with Queuety(url or database, worker=False, encryption_keys=[OLD]) as q:
        for start in range(0, runs, 5000):
            await q.dispatch_many(PARKED, [{"n": n} for n in range(start, min(start + 5000, runs))])
    async with Queuety(url or database, encryption_keys=[NEW, OLD]) as q:
        alone = [(await timed(q, FIVE, {}, 1000))[0] for _ in range(5)]
        (other := SPAWN.Process(target=_reencrypt, args=(url or database, [NEW, OLD]))).start()
        beside = []
        while other.is_alive():
            beside.append((await timed(q, FIVE, {}, 1000))[0])
    rates = [1000 * len(each) / sum(each) for each in (alone, beside)]
    print(f"live traffic: {rates[0]:,.0f} runs/s alone, {rates[1]:,.0f} beside it ({rates[1] / rates[0]:.0%})")


if __name__ == "__main__":
    main()
