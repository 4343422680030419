"""Two releases of a program as real processes, alone and side by side. This process has none of their code."""

import asyncio
import itertools

import pytest

from queuety_async import Queuety

HEADER = """
import asyncio, sys
from queuety_async import Queuety, durable, task, workflow
"""

BILLING = """
class Declined(Exception):
    pass

@task(max_attempts=1, aliases={aliases}("charge"))
async def charge(card: str) -> str:
    if card == "bad":
        raise Declined
    return "charged"

@workflow(aliases={aliases}("invoice"))
async def invoice() -> str:
    return await charge("good")

@workflow(aliases={aliases}("moved"))
async def moved() -> list[str]:
    path = []
    for signal in ("on", "go"):
        path += [await charge("good"), await invoice(), await (await charge.dispatch("good")).result()]
        try:
            await charge("bad")
        except Declined:
            path.append("declined")
        await durable.receive(signal)
    return path
"""

SHOP = """
@task
async def step(name: str) -> str:
    return name

async def two_steps(second):
    path = [await step("first")]
    await durable.receive("on")
    path += [await step(name) for name in second()]
    await durable.receive("go")
    return path

@workflow
async def patched() -> list[str]:
    return await two_steps(lambda: ["added", "last"] if NEW and durable.patched("added") else ["last"])

@workflow
async def unpatched() -> list[str]:
    return await two_steps(lambda: ["added", "last"] if NEW else ["last"])

@workflow
async def edited() -> list[str]:
    return await two_steps(lambda: ["new prompt" if NEW else "old prompt"])

@workflow(name="shop.versioned", version="1")
async def first_version() -> list[str]:
    return await two_steps(lambda: ["one"])

if NEW:
    @workflow(name="shop.versioned", version="2")
    async def second_version() -> list[str]:
        return await two_steps(lambda: ["two", "too"])
"""

# Each line of input starts or stops the worker, which is quicker than a new interpreter.
SERVE = """
async def serve():
    while await asyncio.to_thread(sys.stdin.readline):
        async with Queuety(sys.argv[1]):
            print("started")
            await asyncio.to_thread(sys.stdin.readline)
        print("stopped")

if __name__ == "__main__":
    asyncio.run(serve())
"""

OLD_PATHS = {
    "patched": ["first", "last"],
    "unpatched": ["first", "last"],
    "edited": ["first", "old prompt"],
    "versioned": ["first", "one"],
    "moved": ["charged", "charged", "charged", "declined"] * 2,
}
NEW_PATHS = OLD_PATHS | {
    "patched": ["first", "added", "last"],
    "unpatched": ["first", "added", "last"],
    "edited": ["first", "new prompt"],
    "versioned": ["first", "two", "too"],
}


class Worker:
    def __init__(self, child):
        self._child = child

    async def __aenter__(self):
        await self._child.send()
        await self._child.expect("started")

    async def __aexit__(self, *_):
        await self._child.send()
        await self._child.expect("stopped")


@pytest.fixture
async def client(database):
    async with Queuety(database, worker=False) as q:
        yield q


@pytest.fixture
def files(tmp_path):
    def write(name, *parts):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(HEADER + "".join(parts))
        return path

    return write


@pytest.fixture
async def releases(client, database, spawn, files):
    """The old one is a script. The new one imports it, and has moved a part to another module."""
    script = files("old/shop.py", "NEW = False", SHOP, BILLING.format(aliases="(lambda name: [])"), SERVE)
    files("new/shop.py", "NEW = True\nimport billing", SHOP)
    files("new/billing.py", BILLING.format(aliases="(lambda name: ['shop.' + name])"))
    return Worker(await spawn(script, database)), Worker(
        await spawn(files("new/main.py", "import shop", SERVE), database)
    )


async def until(q, run, holds):
    async with asyncio.timeout(20):
        while not holds(info := await q.workflow_status(run)):
            assert info.status != "failed", info.error
            await asyncio.sleep(0.01)
    return info


async def park(q, runs, signal):
    for run in runs.values():
        await until(q, run, lambda info: info.waiting_for == [signal])


async def begin(q):
    runs = {name: await q.dispatch(f"shop.{name}") for name in OLD_PATHS}
    await park(q, runs, "on")
    return runs


async def send(q, runs, signal):
    await asyncio.gather(*(q.signal(run, signal) for run in runs.values()))


async def halfway(q):
    runs = await begin(q)
    await send(q, runs, "on")
    await park(q, runs, "go")
    return runs


async def paths(q, runs, *, but=()):
    return {name: (await q.result(run, timeout=20))["result"] for name, run in runs.items() if name not in but}


def differs(info):
    return "differs from its record" in (info.stalled_reason or "")


async def check(spawn, folder, database):
    source = f"import os, sys; from queuety_async.cli import main; os.chdir({folder!r}); main(sys.argv[1:])"
    child = await spawn(source, "check", "shop", env={"QUEUETY_DATABASE": database})
    return await child.wait(), {int(word) for line in child.lines if (word := line.split(" ")[0]).isdigit()}


async def test_every_run_keeps_its_path_through_a_rolling_deploy(client, releases, spawn, database):
    old, new = releases
    q, unsafe = client, ("unpatched", "edited")
    async with old:
        early, late = await asyncio.gather(begin(q), halfway(q))

    before = [await q.workflow_timeline(run) for run in late.values()]
    verdicts = await asyncio.gather(check(spawn, "old", database), check(spawn, "new", database))
    assert verdicts == [(0, set()), (1, {late[name] for name in unsafe})]
    assert [await q.workflow_timeline(run) for run in late.values()] == before

    async with new:
        await asyncio.gather(send(q, late, "go"), send(q, early, "on"))
        assert (await paths(q, late, but=unsafe)).items() <= OLD_PATHS.items()
        for name in unsafe:
            assert "shop.py, line" in (await until(q, late[name], differs)).stalled_reason
        await park(q, early, "go")
        fresh = await halfway(q)

        async with old:
            assert await paths(q, late) == OLD_PATHS
            mixed = await asyncio.gather(*(halfway(q) for _ in range(4)))
            await asyncio.gather(*(send(q, runs, "go") for runs in (early, *mixed)))
            assert await paths(q, early) == NEW_PATHS | {"versioned": OLD_PATHS["versioned"]}
            for runs in mixed:
                for name, path in (await paths(q, runs)).items():
                    assert path in (OLD_PATHS[name], NEW_PATHS[name])

    async with old:  # A rollback.
        await send(q, fresh, "go")
        for name in ("patched", *unsafe):
            await until(q, fresh[name], differs)
        await until(q, fresh["versioned"], lambda info: "shop.versioned@2" in (info.stalled_reason or ""))
        assert await check(spawn, "old", database) == (1, {*fresh.values()})
        async with new:
            assert await paths(q, fresh) == NEW_PATHS

    for run in itertools.chain(late.values(), fresh.values()):
        assert [event.kind for event in await q.workflow_timeline(run)].count("stalled") <= 1


async def test_key_finds_its_run_after_its_target_has_moved(client, releases, spawn, files, database):
    old, _ = releases
    async with old:
        first = await client.dispatch("shop.invoice", idempotency_key="key")
        await client.result(first, timeout=20)
    again = """
import billing

async def main():
    async with Queuety(sys.argv[1], worker=False):
        print(await billing.invoice.options(idempotency_key="key").dispatch())

asyncio.run(main())
"""
    assert await (await spawn(files("new/again.py", again), database)).finish() == [str(first)]


async def test_function_and_its_tasks_may_each_have_workers_of_their_own(client, database, spawn, files):
    shared = """
class Declined(Exception):
    pass

@task(queue="work", max_attempts=1)
async def where(fail: bool) -> str:
    if fail:
        raise Declined
    return sys.argv[2]
"""
    tasks = files("split/tasks.py", shared, SERVE)
    function = """
from tasks import Declined, where

@workflow(name="split")
async def split() -> list[str]:
    try:
        await where(True)
    except Declined:
        return await asyncio.gather(*(where(False) for _ in range(3)))
"""
    flows = files("split/flows.py", function, SERVE.replace("argv[1]", "argv[1], queues=['default']"))
    doing, deciding = Worker(await spawn(tasks, database, "tasks")), Worker(await spawn(flows, database, "flows"))
    run = await client.dispatch("split")
    async with doing:
        await until(client, run, lambda info: "split" in (info.stalled_reason or ""))
    async with deciding:
        await until(client, run, lambda info: "work" in (info.stalled_reason or "").replace("worker", ""))
        async with doing:
            assert await client.result(run, timeout=20) == {"result": ["tasks"] * 3}
