"""queuety-async through its public API, at default settings."""

from contextlib import asynccontextmanager
from functools import cache

from queuety_async import Queuety, handler

from ..trial import check


@handler
async def add_one(state):
    return {"n": state["n"] + 1}


@handler
async def add_one_to_item(state, item):
    return item + 1


@handler
async def job(state, ctx):
    ctx.deps(state["n"])
    return {"n": state["n"] + 1}


@cache
def chain_of(steps):
    builder = Queuety.workflow(f"chain_{steps}")
    for _ in range(steps):
        builder = builder.then(add_one)
    return builder


FAN_OUT = Queuety.workflow("fan_out").for_each("items", add_one_to_item, "added")
GATE = Queuety.workflow("gate").wait_for_signal("go").then(add_one)


class Workflows:
    def __init__(self, q):
        self.q = q

    async def chain(self, steps, text):
        state = await self.q.result(await self.q.dispatch(chain_of(steps), {"n": 0, "text": text}))
        return state["n"], len(state["text"])

    async def fan_out(self, items):
        state = await self.q.result(await self.q.dispatch(FAN_OUT, {"items": items}))
        return sum(branch["output"] for branch in state["added"]["results"])

    async def park(self):
        run = await self.q.dispatch(GATE)
        await self.q.wait_for_status(run, "waiting_for_signal")
        return run

    async def signal(self, run, number):
        await self.q.signal(run, "go", {"n": number})
        return (await self.q.result(run))["n"]


class Jobs:
    def __init__(self, q):
        self.q = q

    async def enqueue(self, number):
        await self.q.dispatch(job, {"n": number})

    async def enqueue_many(self, numbers):
        await self.q.dispatch_many(job, [{"n": number} for number in numbers])

    async def idle(self):
        return not await self.q.list_workflows(status="running", limit=1)


@asynccontextmanager
async def workflows(database):
    async with Queuety(database) as q:
        yield Workflows(q)


@asynccontextmanager
async def jobs(database, on_job):
    async with Queuety(database, worker=on_job is not None, deps=on_job) as q:
        yield Jobs(q)
        check(await q.list_workflows(status="failed", limit=1), [])
