"""DBOS with coroutines. It has no budgets, so in its favour a tenant's spend is only counted in memory."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from dbos import DBOS

from ..systems.dbos import launched
from ..trial import check
from .model import TENANTS, TOKENS


@asynccontextmanager
async def agents(database, count, witness, threads=20, pool=20):
    spent = Counter()

    @DBOS.step()
    async def ask(agent):
        tokens = 0
        async for token in witness.stream(agent):
            await DBOS.write_stream_async("text", token)
            tokens += 1
        spent[agent % TENANTS] += tokens
        return tokens

    @DBOS.step()
    async def tool(agent, last):
        if last:
            witness.wants_approval[agent].set()
        return 1

    @DBOS.workflow()
    async def agent(number):
        first = await ask(number)
        tools = await asyncio.gather(tool(number, False), tool(number, True))
        await DBOS.recv_async("approval", timeout_seconds=3600)
        return first + sum(tools) + await ask(number)

    class Agents:
        async def start(self, number):
            return await DBOS.start_workflow_async(agent, number)

        async def approve(self, run):
            await DBOS.send_async(run.workflow_id, True, "approval")

        async def result(self, run):
            return await run.get_result()

    async with launched(database, threads, pool):
        yield Agents()
        check(spent.total(), 2 * TOKENS * count)
