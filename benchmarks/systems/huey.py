"""Huey's SQLite storage, with its consumer's threads in the measuring process."""

import asyncio
from contextlib import asynccontextmanager

from huey import SqliteHuey

from . import POLL


class Jobs:
    def __init__(self, huey, job):
        self.huey = huey
        self.job = job

    async def enqueue(self, number):
        # Huey has no async enqueue, and blocking the loop is quicker than a hop to a thread.
        self.job(number)
        await asyncio.sleep(0)

    async def enqueue_many(self, numbers):
        self.job.map(numbers)

    async def idle(self):
        return self.huey.pending_count() == 0


@asynccontextmanager
async def jobs(database, on_job, workers=1):
    huey = SqliteHuey(filename=database, fsync=True)

    @huey.task()
    def job(number):
        on_job(number)
        return number + 1

    if on_job is None:
        yield Jobs(huey, job)
        return
    consumer = huey.create_consumer(workers=workers, periodic=False, initial_delay=POLL, max_delay=POLL)
    consumer.start()
    try:
        yield Jobs(huey, job)
    finally:
        consumer.stop(graceful=True)
