"""queuety-async with tasks and workflow functions, at default settings."""

import asyncio
from contextlib import asynccontextmanager

from queuety_async import Context, Queuety, durable, task, workflow

from ..trial import check
from . import queuety


@task
async def add_one(n: int) -> int:
    return n + 1


@task
async def job(n: int) -> int:
    Context.current().deps(n)
    return n + 1


@workflow
async def chain(steps: int, text: str) -> tuple[int, int]:
    n = 0
    for _ in range(steps):
        n = await add_one(n)
    return n, len(text)


@workflow
async def fan_out(items: list[int]) -> int:
    return sum(await asyncio.gather(*map(add_one, items)))


@workflow
async def gate() -> int:
    return await add_one(await durable.receive("go", int))


class Workflows:
    def __init__(self, q):
        self.q = q

    async def chain(self, steps, text):
        return await (await chain.dispatch(steps, text)).result()

    async def fan_out(self, items):
        return await (await fan_out.dispatch(items)).result()

    async def park(self):
        run = await gate.dispatch()
        await self.q.wait_for_status(run, "waiting_for_signal")
        return run

    async def signal(self, run, number):
        await run.signal("go", number)
        return await run.result()


class Jobs(queuety.Jobs):
    async def enqueue(self, number):
        await job.dispatch(number)

    async def enqueue_many(self, numbers):
        await self.q.dispatch_many([job.prepare(number) for number in numbers])


@asynccontextmanager
async def workflows(database):
    async with Queuety(database) as q:
        yield Workflows(q)


@asynccontextmanager
async def jobs(database, on_job):
    async with Queuety(database, worker=on_job is not None, deps=on_job) as q:
        yield Jobs(q)
        check(await q.list_workflows(status="failed", limit=1), [])
