"""What a step costs the PostgreSQL server, by the number of workers: `python -m benchmarks.fleet`. Linux only."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import click

from queuety_async import Queuety
from tests.support.postgres import Cluster

from .growth import count, finish, five, in_flight
from .scale import process, work
from .trial import check


def server_seconds(cluster):
    """The CPU time of the postmaster, of its children that have ended, and of those that live."""
    master = int((cluster.folder / "data" / "postmaster.pid").read_text().split()[0])
    ticks = 0
    for pid in (master, *Path(f"/proc/{master}/task/{master}/children").read_text().split()):
        with contextlib.suppress(FileNotFoundError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def wal_bytes(cluster):
    return int(cluster.sql("SELECT pg_current_wal_lsn() - '0/0'"))


async def measure(cluster, workers, runs, width):
    url, builder = cluster.new_database(), five(count)
    async with Queuety(url, worker=False) as q:

        async def one(_):
            check((await finish(q, builder))["n"], 5)

        with contextlib.ExitStack() as stack:
            for _ in range(workers):
                stack.enter_context(process(work, url))
            while len(await q.workers()) != workers:
                await asyncio.sleep(0.05)
            await in_flight(width, width, one)
            wal, cpu, began = wal_bytes(cluster), server_seconds(cluster), time.perf_counter()
            await in_flight(runs, width, one)
            seconds, cpu = time.perf_counter() - began, server_seconds(cluster) - cpu
            steps, wal = 5 * runs, wal_bytes(cluster) - wal
    print(f"| {workers} | {width:,} | {steps / seconds:,.0f} | {cpu / steps * 1e6:,.0f} | {wal / steps:,.0f} |")


@click.command()
@click.option("--runs", default=8000, help="Of five steps each, dispatched and awaited by a client process.")
def main(runs):
    print("| Workers | Runs in flight | Steps/s | Server CPU, µs a step | WAL, bytes a step |\n|--:|--:|--:|--:|--:|")
    with Cluster(durable=True) as cluster:
        cluster.configure({}, "max_connections = 200")
        for workers in (1, 4, 16):
            asyncio.run(measure(cluster, workers, runs, 400))
        asyncio.run(measure(cluster, 1, runs // 20, 1))


if __name__ == "__main__":
    main()
