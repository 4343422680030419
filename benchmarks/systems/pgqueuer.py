"""PgQueuer on asyncpg, with its default, durable tables."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import asyncpg
from pgqueuer import Queries, QueueManager


class Jobs:
    def __init__(self, queries):
        self.queries = queries

    async def enqueue(self, number):
        await self.queries.enqueue("job", b"%d" % number)

    async def enqueue_many(self, numbers):
        count = len(numbers)
        await self.queries.enqueue(["job"] * count, [b"%d" % number for number in numbers], [0] * count)

    async def idle(self):
        return not await self.queries.queue_size()


@asynccontextmanager
async def working(database, on_job, batch):
    connection = await asyncpg.connect(database)
    manager = QueueManager(Queries.from_asyncpg_connection(connection))

    @manager.entrypoint("job")
    async def job(job):
        on_job(int(job.payload))

    running = asyncio.create_task(manager.run(batch_size=batch))
    try:
        yield
    finally:
        manager.shutdown.set()
        await running
        await connection.close()


@asynccontextmanager
async def jobs(database, on_job, batch=10, pool=10):
    async with asyncpg.create_pool(database, min_size=pool, max_size=pool) as connections:
        queries = Queries.from_asyncpg_pool(connections)
        if not await queries.schema_is_installed():
            await queries.install()
        async with working(database, on_job, batch) if on_job else nullcontext():
            yield Jobs(queries)
