"""The time that metering adds to a request: `python -m benchmarks.metering [database]`.

The provider is a function in this process, so that the difference is not lost in a network's noise.
"""

from __future__ import annotations

import asyncio
import statistics
import tempfile
import time

import click
import httpx2
from openai import AsyncOpenAI

from queuety_async import Queuety, task, usd
from queuety_async.integrations.llm import metered

from .trial import check

REQUESTS = 20
"""Of each client in one run."""
RUNS = 30
TOGETHER = (1, 16)
MESSAGES = [{"role": "user", "content": "word " * 400}]
ANSWER = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "word " * 100}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 400, "completion_tokens": 100},
}
UNITS = 2_000


async def provider(request: httpx2.Request) -> httpx2.Response:
    await asyncio.sleep(0)
    return httpx2.Response(200, json=ANSWER)


PLAIN = AsyncOpenAI(
    api_key="unused",
    base_url="http://127.0.0.1/v1",
    http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(provider)),
)
CLIENTS = {"plain": PLAIN, "metered": metered(PLAIN), "unrecorded": metered(PLAIN, record=False)}


@task
async def converse(client: str) -> None:
    for _ in range(REQUESTS):
        await CLIENTS[client].chat.completions.create(model="gpt-4o", messages=MESSAGES)


async def seconds_each(client: str, together: int) -> tuple[float, float]:
    """By the clock, and of the processor."""
    began, used = time.perf_counter(), time.process_time()
    capped = converse.options(limits={"max_cost_units": usd(1)})
    for run in await asyncio.gather(*(capped.dispatch(client) for _ in range(together))):
        await run.result()
    count = REQUESTS * together
    return (time.perf_counter() - began) / count, (time.process_time() - used) / count


async def measure(database: str, runs: int) -> None:
    async with Queuety(database) as q:
        for together in TOGETHER:
            # The clients take turns, so that a slow spell of the machine falls on all of them.
            rounds = [[await seconds_each(client, together) for client in CLIENTS] for _ in range(runs)]
            for which, name in enumerate(("time", "processor time")):
                plain, recorded, unrecorded = (
                    1000 * statistics.median(pair[which] for pair in each) for each in zip(*rounds, strict=True)
                )
                print(
                    f"{together} at a time, {name}: a plain request takes {plain:.2f} ms; metering adds "
                    f"{recorded - plain:.2f} ms, or {unrecorded - plain:.2f} ms with record=False"
                )
        check(sum(row.metered for row in await q.usage()), 2 * runs * sum(TOGETHER) * REQUESTS * UNITS)


@click.command(help=__doc__)
@click.argument("database", required=False)
@click.option("--runs", default=RUNS, type=click.IntRange(1), help="Measurements to take the median of.")
def main(database: str | None, runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(database or f"{folder}/metering.db", runs))


if __name__ == "__main__":
    main()
