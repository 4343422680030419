"""Limits, batches and schedules across real processes, some of them killed."""

import asyncio
import itertools
from pathlib import Path

import pytest

WORKER = """
    import asyncio, os, sys
    from queuety_async import Queuety, handler

    def log(*words):
        with open("log", "a") as file:
            file.write(" ".join(map(str, words)) + "\\n")

    @handler(name="jobs.holder", concurrency_limit=1, queue="scarce")
    async def holder(state):
        print("holding", state["n"])
        if state["n"] == 0 and sys.argv[2] == "doomed":
            await asyncio.Event().wait()

    @handler(name="jobs.counted", concurrency_group="{tenant}", concurrency_limit=2, cost_units=2)
    async def counted(state):
        log(state["tenant"], 1, os.getpid())
        await asyncio.sleep(0.003)
        log(state["tenant"], -1, os.getpid())

    @handler(name="jobs.rated", rate_limit=(5, 3600))
    async def rated(state):
        log(state["n"])

    @handler(name="jobs.tick")
    async def tick(ctx):
        print("tick")
        return ctx.scheduled_at.timestamp()

    @handler(name="jobs.idle")
    async def idle():
        pass

    async def main():
        async with Queuety(sys.argv[1], concurrency=3, lease=1 if sys.argv[2] == "doomed" else 15):
            print("ready")
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.fixture
def workers(spawn, database, client):
    async def start(*roles):
        children = [await spawn(WORKER, database, role) for role in roles]
        for child in children:
            await child.expect("ready")
        return children

    return start


async def test_place_of_a_killed_holder_comes_back(client, workers, results):
    (doomed,) = await workers("doomed")
    await client.queues.set_budget("scarce", 1)
    ids = await client.dispatch_many("jobs.holder", [{"n": n} for n in range(3)], queue="scarce")
    await doomed.expect("holding 0")
    (heir,) = await workers("heir")
    await client.result(await client.dispatch("jobs.idle"), timeout=30)
    (stats,) = await client.queues.stats("scarce")
    assert (stats.running, stats.ready) == (1, 2)
    await doomed.kill()
    await results(client, ids)
    assert [await heir.expect("holding") for _ in ids] == ["holding 0", "holding 1", "holding 2"]


async def test_group_limits_and_a_budget_hold_across_processes(client, workers, tmp_path):
    await workers("one", "two")
    await client.queues.set_budget("default", 10)
    batch = await client.create_batch(("jobs.counted", {"tenant": f"t{n % 3}"}) for n in range(150))
    assert (await client.result(batch, timeout=90))["completed"] == 150
    log = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert len(log) == 300

    def peak(tenants):
        return max(itertools.accumulate(int(change) for tenant, change, _ in log if tenant in tenants))

    assert max(peak([tenant]) for tenant in ("t0", "t1", "t2")) <= 2
    assert peak(["t0", "t1", "t2"]) <= 5


async def test_rate_is_shared_by_processes_and_remembered_after_they_are_killed(client, workers, tmp_path):
    children = await workers("one", "two")
    ids = await client.dispatch_many("jobs.rated", [{"n": n} for n in range(20)])
    done = asyncio.as_completed(waits := [asyncio.create_task(client.result(each)) for each in ids])
    for finished in itertools.islice(done, 5):
        await finished
    for wait in waits:
        wait.cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    for child in children:
        await child.kill()
    await workers("three")
    await client.dispatch("jobs.rated", {"n": 20})
    await client.result(await client.dispatch("jobs.idle"), timeout=30)
    assert len((tmp_path / "log").read_text().split()) == 5
    assert (await client.queues.stats("default"))[0].ready == 16


async def test_each_tick_fires_once_while_workers_race_and_die(client, workers, results):
    (doomed,) = await workers("doomed")
    await client.schedules.add("fast", "jobs.tick", every=0.2, catch_up="all")
    await doomed.expect("tick")
    await workers("one", "two")
    await doomed.kill()
    wanted = len(await client.list_workflows(limit=1000)) + 5
    while len(await client.list_workflows(limit=1000)) < wanted:
        await asyncio.sleep(0.05)
    await client.schedules.remove("fast")
    states = await results(client, [run.workflow_id for run in await client.list_workflows(limit=1000)])
    ticks = sorted(state["result"] for state in states)
    assert {round(later - earlier, 3) for earlier, later in itertools.pairwise(ticks)} == {0.2}


@pytest.mark.parametrize("name", ["jobs", "schedules"])
async def test_example_reaches_its_outcome(spawn, name):
    child = await spawn(Path(__file__).parents[2] / "examples" / f"{name}.py")
    assert await child.finish()
