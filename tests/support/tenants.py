"""Tenants' agents on three processes, checked against the provider's own bill.

At full size, from `tests`: `python -m support.tenants [kills [empty database]]`.
"""

import asyncio
import contextlib
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from openai import AsyncOpenAI

from queuety_async import InvalidTransition, Queuety, handler, usd
from queuety_async.integrations.llm import metered
from support.processes import Spawner
from support.providers import serving

TURNS = 4
WORKER = """
    import asyncio, sys
    from support.tenants import work
    asyncio.run(work(*sys.argv[1:]))
"""


@handler(name="tenants.converse", backoff=0, max_attempts=30)
async def converse(state, ctx):
    client = ctx.deps.with_options(api_key=state["tenant"])
    messages = [{"role": "user", "content": f"I am agent {ctx.workflow_id}"}]
    for turn in range(TURNS):
        response = await client.chat.completions.create(model="gpt-4o", messages=messages, stream=bool(turn % 2))
        if turn % 2:
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in response])
        else:
            text = response.choices[0].message.content
        print(f"got|{ctx.workflow_id}:{turn}|{text}")
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
        await asyncio.sleep(0.05)


async def work(database, url):
    client = metered(AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3, max_retries=1), max_tokens=50)
    async with Queuety(database, deps=client, lease=2, concurrency=10):
        print("ready")
        await asyncio.Future()


async def trial(database, spawn, *, agents, tenants, kills):
    """With no `kills` there are no cancels or provider faults either. Every other tenant cannot afford its agents."""
    chance = random.Random(1)
    budgets = {f"tenant:{n}": usd(1) if n % 2 else usd(0.0005 * agents / tenants + 0.002) for n in range(tenants)}
    async with serving() as providers, Queuety(database, worker=False) as q:
        providers.reasoning = 20
        if kills:
            providers.faults = chance.choices([None, 429, 500, "cut", "stop"], [16, 1, 1, 1, 1], k=agents * TURNS)
            providers.faults[:: agents * TURNS // kills] = ["hang"] * len(providers.faults[:: agents * TURNS // kills])
        for name, units in budgets.items():
            await q.budgets.set(name, units, per="month")
        workers = [await spawn(WORKER, database, providers.url) for _ in range(3)]
        for worker in workers:
            await worker.expect("ready", timeout=60)
        flow = q.workflow("agent").then(converse, cost_units=0)
        names = [*budgets] * (agents // tenants)
        runs = [await q.dispatch(flow, {"tenant": name}, budgets=[name]) for name in names]
        for kill in range(kills):
            while len(providers.entries) < (kill + 1) * agents * 2 // kills:
                await asyncio.sleep(0.01)
            await workers[kill].kill()
            workers.append(await spawn(WORKER, database, providers.url))
            latest = int(providers.entries[-1].body["messages"][0]["content"].split()[-1])
            with contextlib.suppress(InvalidTransition):
                await q.cancel_workflow(latest)
        ends = [await q.wait_for_status(run, "completed", "failed", "cancelled", timeout=100) for run in runs]
        for name in budgets:
            while (await q.budgets.get(name)).reserved:
                await asyncio.sleep(0.05)
        rows = {row.budget: row for row in await q.usage(by=["budget"])}
    received = defaultdict(set)
    for worker in workers:
        await worker.kill()
        for _, request, text in (line.split("|") for line in worker.lines if line.startswith("got|")):
            received[request].add(text)
    assert all(len(texts) == 1 for texts in received.values()), "A recorded response was paid for again."
    used = set().union(*received.values())
    for name, budget in budgets.items():
        row, entries = rows[name], [entry for entry in providers.entries if entry.key == name]
        bill, completed = sum(each.cost for each in entries), sum(each.cost for each in entries if each.completed)
        assert 0 < bill <= budget and bill - row.metered <= row.estimated
        # A response that was on its way to a process when that was killed is complete only to the provider.
        assert sum(each.cost for each in entries if each.text in used) <= row.metered <= completed
        assert kills or (row.metered, row.estimated) == (bill, 0)
    failures = [end.error for end in ends if end.status == "failed"]
    assert failures and all("BudgetExceeded" in str(error) for error in failures), failures
    assert any(end.status == "completed" for end in ends)
    return providers.bill, sum(row.metered for row in rows.values()), sum(row.estimated for row in rows.values())


async def main(kills=5, database=None):
    with tempfile.TemporaryDirectory() as folder:
        spawn = Spawner(Path(folder))
        try:
            totals = await trial(database or f"{folder}/tenants.db", spawn, agents=200, tenants=20, kills=int(kills))
        finally:
            await spawn.close()
    print("billed {}, metered {}, estimated {}".format(*totals))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
