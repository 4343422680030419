"""A worker in a process of its own: it prints when each job starts, and ends when its input closes."""

import asyncio
import importlib
import json
import os
import sys
import time


def report(number):
    os.write(sys.stdout.fileno(), f"{number} {time.time()}\n".encode())


async def work(system, database, tuning):
    async with importlib.import_module(f"benchmarks.systems.{system}").jobs(database, report, **json.loads(tuning)):
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
