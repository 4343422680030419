"""Workflow functions, with a monthly budget for each tenant. Only `concurrency` is not the default."""

import asyncio
from contextlib import asynccontextmanager

from queuety_async import Context, Queuety, durable, task, workflow

from ..trial import check
from .model import TENANTS, TOKENS


@task
async def ask(agent: int) -> int:
    ctx, tokens = Context.current(), 0
    async with ctx.reserve(2 * TOKENS):
        async for token in ctx.deps.stream(agent):
            await ctx.emit(token)
            tokens += 1
        await ctx.charge(tokens, model="fake", output_tokens=tokens, final=True)
    return tokens


@task
async def tool(agent: int, last: bool) -> int:
    if last:
        Context.current().deps.wants_approval[agent].set()
    return 1


@workflow
async def agent(number: int) -> int:
    first = await ask(number)
    tools = await asyncio.gather(tool(number, False), tool(number, True))
    await durable.receive("approval")
    return first + sum(tools) + await ask(number)


class Agents:
    async def start(self, number):
        return await agent.options(budgets=[f"tenant:{number % TENANTS}"]).dispatch(number)

    async def approve(self, run):
        await run.signal("approval")

    async def result(self, run):
        return await run.result()


@asynccontextmanager
async def agents(database, count, witness):
    async with Queuety(database, concurrency=count, deps=witness) as q:
        await q.budgets.set("tenant:*", 10**9, per="month")
        yield Agents()
        check((await q.usage())[0].cost_units, 2 * TOKENS * count)
