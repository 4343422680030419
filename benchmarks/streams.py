"""Stream throughput and latency: `python -m benchmarks.streams [database]` (default: a temporary SQLite file)."""

from __future__ import annotations

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import click

from queuety_async import Context, Queuety, State, handler

from .trial import check

TOKENS = 100_000
PINGS = 200
CHILDREN = (1_000, 10_000)


@handler
async def tokens(state: State, ctx: Context) -> None:
    for _ in range(state["count"]):
        await ctx.emit("token ")
        await asyncio.sleep(0)  # As a producer that reads each token from a socket does.


@handler
async def pings(state: State, ctx: Context) -> None:
    for _ in range(PINGS):
        await asyncio.sleep(0.023)  # Out of step with any poll.
        await ctx.emit(time.time())


async def delays(q: Queuety) -> list[float]:
    run = await q.dispatch(pings)
    return [time.time() - chunk.data async for chunk in q.stream(run)]


def delays_of_a_client(database: str) -> list[float]:
    async def read() -> list[float]:
        async with Queuety(database, worker=False) as q:
            return await delays(q)

    return asyncio.run(read())


def show_latency(where: str, seconds: list[float]) -> None:
    check(len(seconds), PINGS)
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    print(f"latency to a reader in {where}: median {cuts[49] * 1000:.1f} ms, p99 {cuts[98] * 1000:.1f} ms")


async def measure(database: str) -> None:
    async with Queuety(database) as q:
        began = time.perf_counter()
        await q.result(run := await q.dispatch(tokens, {"count": TOKENS}))
        print(f"one producer: {TOKENS / (time.perf_counter() - began):,.0f} chunks/s")
        check(sum([1 async for _ in q.stream(run)]), TOKENS)
        began = time.perf_counter()
        read = sum([1 async for _ in q.stream(await q.dispatch(tokens, {"count": TOKENS}))])
        print(f"one producer and a live reader: {read / (time.perf_counter() - began):,.0f} chunks/s")
        check(read, TOKENS)
        show_latency("the same process", await delays(q))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            show_latency("another process", await asyncio.wrap_future(pool.submit(delays_of_a_client, database)))
        child = q.workflow("child").then(tokens)
        tree = q.workflow("tree").start_agents("tasks", child).wait_for_agents()
        for children in CHILDREN:
            began = time.perf_counter()
            run = await q.dispatch(tree, {"tasks": [{"count": 3}] * children})
            sizes = [len(chunk.cursor) async for chunk in q.stream(run, descendants=True)]
            check(len(sizes), 3 * children)
            each = (time.perf_counter() - began) / children
            print(f"{children:,} children run and read: {each * 1e6:,.0f} µs each, longest cursor {max(sizes)} bytes")


@click.command(help=__doc__)
@click.argument("database", required=False)
def main(database: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(database or f"{folder}/streams.db"))


if __name__ == "__main__":
    main()
