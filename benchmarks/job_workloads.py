"""The job workloads. Each checks that jobs ran once, with the numbers they were given."""

import asyncio
import itertools
import json
import random
import sys
import time
from time import perf_counter

from .durability import verify_postgres
from .trial import Outcome, check
from .workflow_workloads import median_of

PRODUCERS = 100
# Producers pause above this many waiting jobs, so that the queue stays all but empty.
MOST_WAITING = 1_000
LOAD_BATCH = 1_000
TICK = 0.005


async def until(condition):
    while not condition():
        await asyncio.sleep(TICK)


async def throughput(trial):
    """Jobs enqueued one by one and run in the same process, until the database shows the last one done."""
    ran = []
    sent = 0
    async with trial.module.jobs(trial.database, ran.append, **trial.tuning) as system:

        async def send():
            nonlocal sent
            sent += 1
            await system.enqueue(sent)

        async def drain():
            await until(lambda: len(ran) >= sent)
            while not await system.idle():
                await asyncio.sleep(TICK)

        async def one_job():
            await send()
            await drain()

        async def produce():
            while perf_counter() - start < trial.seconds:
                if sent - len(ran) < MOST_WAITING:
                    await send()
                else:
                    await asyncio.sleep(10 * TICK)

        await one_job()
        start = perf_counter()
        await asyncio.gather(*(produce() for _ in range(PRODUCERS)))
        await drain()
        rate = (sent - 1) / (perf_counter() - start)
        check(sorted(ran), list(range(1, sent + 1)))
        return Outcome(rate, await verify_postgres(trial.database, one_job))


async def backlog(trial):
    """Jobs run each second by a worker that starts on a full queue, while at least half of it is left."""
    loaded = 0
    async with trial.module.jobs(trial.database, None, **trial.tuning) as client:
        start = perf_counter()
        while loaded < trial.backlog and perf_counter() - start < trial.load_seconds:
            numbers = range(loaded, min(loaded + LOAD_BATCH, trial.backlog))
            await client.enqueue_many(numbers)
            loaded = numbers.stop
        loading = f"{loaded:,} jobs in {perf_counter() - start:.1f} s"

    ran = []
    async with trial.module.jobs(trial.database, lambda n: ran.append((perf_counter(), n)), **trial.tuning) as worker:
        await until(lambda: ran)
        await until(lambda: perf_counter() - ran[0][0] > trial.seconds or len(ran) > loaded // 2)
        times, numbers = zip(*ran[: loaded // 2 + 1], strict=True)
        check(len(set(numbers) & set(range(loaded))), len(numbers))
        # The first tenth is start-up: slots fill at once, before any job has had to be committed.
        first = len(times) // 10
        rate = (len(times) - 1 - first) / (times[-1] - times[first])
        synced = await verify_postgres(trial.database, lambda: worker.enqueue(loaded))
    if loaded < trial.backlog:
        return Outcome(rate, synced, shortfall=f"loaded only {loading}, and was measured on those")
    return Outcome(rate, synced, note=f"loaded {loading}")


async def delay(trial):
    """Milliseconds from calling enqueue to the job's first line, in an idle worker in another process."""
    numbers = itertools.count(1)
    pauses = random.Random(0)
    async with trial.module.jobs(trial.database, None, **trial.tuning) as client:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "benchmarks.worker", trial.system, trial.database, json.dumps(trial.tuning)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )

        async def milliseconds():
            # An uneven pause keeps the samples from falling in step with a worker's polls.
            await asyncio.sleep(pauses.uniform(0.01, 0.05))
            number, start = next(numbers), time.time()
            await client.enqueue(number)
            line = await worker.stdout.readline()
            check(line.split()[:1], [b"%d" % number])
            return (float(line.split()[1]) - start) * 1000

        try:
            median = await median_of(milliseconds, trial.seconds)
            return Outcome(median, await verify_postgres(trial.database, milliseconds))
        finally:
            worker.stdin.close()
            await worker.wait()
