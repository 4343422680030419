"""The workflow workloads. Each warms up, runs whole workflows for the time given, and checks every answer."""

import asyncio
import base64
import itertools
import random
import statistics
from time import perf_counter

from .durability import verify_postgres
from .trial import Outcome, check

# Long enough for any system to have parked a run that it has just started.
PARKING_TIME = 0.01


async def runs_per_second(run, in_flight, seconds):
    """No run starts after `seconds`, and the clock stops when the last one ends."""
    finished = 0
    start = perf_counter()

    async def lane():
        nonlocal finished
        while perf_counter() - start < seconds:
            await run()
            finished += 1

    await asyncio.gather(*(lane() for _ in range(in_flight)))
    return finished / (perf_counter() - start)


async def chains(trial, *, steps, in_flight, text_bytes=0):
    # Random, and rotated for each run, so that no system can compress it or store it once for all.
    noise = base64.b64encode(random.Random(0).randbytes(text_bytes * 3 // 4)).decode()
    cuts = itertools.cycle(range(text_bytes + 1))
    async with trial.module.workflows(trial.database, **trial.tuning) as system:

        async def run():
            cut = next(cuts)
            check(await system.chain(steps, noise[cut:] + noise[:cut]), (steps, text_bytes))

        await asyncio.gather(*(run() for _ in range(min(in_flight, 10))))
        rate = steps * await runs_per_second(run, in_flight, trial.seconds)
        return Outcome(rate, await verify_postgres(trial.database, run))


async def fan_out(trial, *, items):
    async with trial.module.workflows(trial.database, **trial.tuning) as system:

        async def run(count):
            check(await system.fan_out(list(range(count))), count * (count + 1) // 2)

        await run(100)
        rate = items * await runs_per_second(lambda: run(items), 1, trial.seconds)
        return Outcome(rate, await verify_postgres(trial.database, lambda: run(2)))


async def signal(trial):
    numbers = itertools.count(1)
    async with trial.module.workflows(trial.database, **trial.tuning) as system:

        async def milliseconds():
            run, number = await system.park(), next(numbers)
            await asyncio.sleep(PARKING_TIME)
            start = perf_counter()
            check(await system.signal(run, number), number + 1)
            return (perf_counter() - start) * 1000

        median = await median_of(milliseconds, trial.seconds)
        return Outcome(median, await verify_postgres(trial.database, milliseconds))


async def median_of(sample, seconds):
    await sample()
    end = perf_counter() + seconds
    samples = []
    while perf_counter() < end or len(samples) < 3:
        samples.append(await sample())
    return statistics.median(samples)
