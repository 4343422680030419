"""The command line: `python -m benchmarks.agents queuety`, and the same for `dbos`."""

import asyncio
import importlib
import json
import resource
import statistics
import time
from contextlib import nullcontext

import click

from tests.support.postgres import Cluster

from ..__main__ import empty_database
from ..scale import SPAWN, process
from ..trial import check
from . import model


async def run(module, database, count, port, tuning):
    witness, added = model.Witness(port), []
    async with module.agents(database, count, witness, **tuning) as system:

        async def one(number):
            asked = time.perf_counter()
            started = await system.start(number)
            await witness.wants_approval[number].wait()
            await system.approve(started)
            check(await system.result(started), 2 * model.TOKENS + 2)
            added.append(witness.first_token[number] - asked - model.LATENCY)

        began = time.perf_counter()
        await asyncio.gather(*map(one, range(count)))
        rate = count / (time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    late = f"median {statistics.median(added):.3f} s, at most {max(added):.3f} s"
    print(f"{count:,} agents: {rate:,.1f} a second, peak {peak:.0f} MB, first token later by {late}")


@click.command()
@click.argument("system", type=click.Choice(["queuety", "dbos"]))
@click.option("--agents", "count", default=5000, help="How many are started at once.")
@click.option("--store", type=click.Choice(["sqlite", "postgres"]), default="sqlite")
@click.option("--tuning", type=json.loads, default="{}", help="For DBOS: threads and pool, as JSON.")
def main(system, count, store, tuning):
    """Agents finished each second, the process's memory, and the time added to the first token. Linux only."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    module, ports = importlib.import_module(f"{__package__}.{system}"), SPAWN.Queue()
    with (
        Cluster(durable=True) if store == "postgres" else nullcontext() as cluster,
        empty_database(cluster, None) as database,
        process(model.serve, ports),
    ):
        asyncio.run(run(module, database, count, ports.get(), tuning))


if __name__ == "__main__":
    main()
