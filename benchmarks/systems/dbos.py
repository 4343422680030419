"""DBOS, with plain functions in a pool of `threads`, or coroutines if that is 0. A fan-out needs coroutines."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

import sqlalchemy
from dbos import DBOS, DBOSClient

from . import CONCURRENCY, POLL, is_postgres

QUEUE = "jobs"


@DBOS.step()
def add_one(n):
    return n + 1


@DBOS.step()
async def add_one_async(n):
    return n + 1


@DBOS.workflow()
def chain(steps, text):
    # The text is stored once, as the workflow's input; only the counter is checkpointed.
    n = 0
    for _ in range(steps):
        n = add_one(n)
    return n, len(text)


@DBOS.workflow()
async def fan_out(items):
    return sum(await asyncio.gather(*map(add_one_async, items)))


@DBOS.workflow()
def gate():
    return add_one(DBOS.recv("go"))


@DBOS.workflow()
async def chain_async(steps, text):
    n = 0
    for _ in range(steps):
        n = await add_one_async(n)
    return n, len(text)


@DBOS.workflow()
async def gate_async():
    return await add_one_async(await DBOS.recv_async("go"))


class AsyncWorkflows:
    async def chain(self, steps, text):
        return await chain_async(steps, text)

    async def fan_out(self, items):
        return await fan_out(items)

    async def park(self):
        return await DBOS.start_workflow_async(gate_async)

    async def signal(self, run, number):
        await DBOS.send_async(run.workflow_id, number, "go")
        return await run.get_result()


class Workflows(AsyncWorkflows):
    async def chain(self, steps, text):
        return await asyncio.to_thread(chain, steps, text)

    async def park(self):
        return await asyncio.to_thread(DBOS.start_workflow, gate)

    async def signal(self, run, number):
        def send_and_wait():
            DBOS.send(run.workflow_id, number, "go")
            return run.get_result()

        return await asyncio.to_thread(send_and_wait)


class Jobs:
    def __init__(self, client, engine):
        self.client = client
        self.engine = engine
        self.options = {"workflow_name": "job", "queue_name": QUEUE}

    async def enqueue(self, number):
        await DBOS.enqueue_workflow_with_options_async(self.options, number)

    async def enqueue_many(self, numbers):
        def in_one_transaction():
            with self.engine.begin() as connection:
                for number in numbers:
                    self.client.enqueue_in_transaction(connection, self.options, number)

        await asyncio.to_thread(in_one_transaction)

    async def idle(self):
        return not await self.client.list_queued_workflows_async(limit=1)


def url_of(database):
    return database if is_postgres(database) else f"sqlite:///{database}"


@asynccontextmanager
async def launched(database, threads, pool, queues=()):
    if threads:
        # The loop's own has only four threads more than there are cores.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
    if not is_postgres(database):
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url_of(database),
            "sys_db_pool_size": pool,
            "max_executor_threads": threads or None,
            "log_level": "ERROR",
            "notification_listener_polling_interval_sec": POLL,
        }
    )
    DBOS.listen_queues(queues)
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=5)


@asynccontextmanager
async def workflows(database, threads=0, pool=20):
    async with launched(database, threads, pool):
        yield Workflows() if threads else AsyncWorkflows()


@asynccontextmanager
async def jobs(database, on_job, threads=0, pool=20):
    @DBOS.workflow(name="job")
    def job(number):
        # No step inside: it would cost a second checkpoint that a job does not need.
        on_job(number)
        return number + 1

    async with launched(database, threads, pool, queues=[QUEUE] if on_job else []):
        await DBOS.register_queue_async(QUEUE, worker_concurrency=CONCURRENCY, polling_interval_sec=POLL)
        url = url_of(database)
        client = DBOSClient(system_database_url=url, application_name="bench")
        engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        yield Jobs(client, engine)
        engine.dispose()
        client.destroy()
