"""Who goes next, and how work spreads over workers."""

import asyncio
import uuid
from collections import Counter
from datetime import UTC, datetime

import pytest

from queuety_async import Context, Queuety, handler, task, workflow
from queuety_async.testing import MemoryQueuety

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
async def client(database):
    async with MemoryQueuety(database, worker=False, now=NOW) as runtime:
        yield runtime


@pytest.fixture
def served():
    return []


@pytest.fixture
def note(served):
    @handler(name="order.note")
    async def note(state):
        served.append(state["who"])

    return note


@pytest.fixture
def work_off(database, results):
    """The clock stands still, so nothing here depends on how fast the machine is."""

    async def work_off(ids, concurrency=1):
        async with MemoryQueuety(database, concurrency=concurrency, now=NOW) as worker:
            await results(worker, ids)

    return work_off


@pytest.mark.parametrize("limit", [None, 1])
async def test_keys_take_turns_whatever_their_handlers_and_runs_without_one_are_one_key(
    client, work_off, served, limit
):
    def noting(name):
        @handler(name=name, concurrency_limit=limit, concurrency_group=limit and "all")
        async def note(state):
            served.append(state["who"])

        return note

    one, two = noting("order.one"), noting("order.two")
    ids = await client.dispatch_many(one, [{"who": "none"}] * 12)
    for target in (one, two):
        ids += await client.dispatch_many(target, [{"who": "large"}] * 12, fairness_key="large")
    ids += await client.dispatch_many(two, [{"who": "small"}] * 5, fairness_key=7)
    await work_off(ids, concurrency=4 if limit else 1)
    assert served[:15] == ["none", "large", "small"] * 5


async def test_key_with_many_groups_gets_one_share(client, work_off, served, note):
    @handler(concurrency_group="document:{n}")
    async def grouped(state):
        served.append("large")

    ids = await client.dispatch_many(grouped, [{"n": n} for n in range(20)], fairness_key="large")
    ids += await client.dispatch_many(note, [{"who": "small"}] * 4, fairness_key="small")
    await work_off(ids)
    assert served[:8] == ["large", "small"] * 4


async def test_priority_comes_before_turns_with_many_slots(client, work_off, served, note):
    ids = [await client.dispatch(note, {"who": "normal"}, fairness_key=key) for key in range(8)]
    ids += await client.dispatch_many(note, [{"who": "high"}] * 30, fairness_key="a", priority="high")
    ids += await client.dispatch_many(note, [{"who": "high"}], fairness_key="b", priority="high")
    await work_off(ids, concurrency=10)
    assert served == ["high"] * 31 + ["normal"] * 8


async def test_key_that_arrives_late_takes_turns_with_a_fan_out_and_a_gather(database, door, results):
    @task
    async def call(who: str):
        await door(who)

    @workflow
    async def wide():
        await asyncio.gather(*(call("gather") for _ in range(20)))

    fan = Queuety.workflow("fan").for_each("items", call)
    async with MemoryQueuety(database, concurrency=1) as q:
        ids = [await q.dispatch(fan, {"who": "fan", "items": ["fan"] * 20}, fairness_key="fan")]
        await door.reached(1)
        ids.append(await wide.options(fairness_key="gather").dispatch())
        ids += await q.dispatch_many([call.options(fairness_key="small").prepare("small")] * 4)
        await door.open()
        await results(q, ids)
    assert Counter(door.entered[1:13]) == {"fan": 4, "gather": 4, "small": 4}


async def test_descendants_batches_chains_schedules_and_forks_have_the_key(timed, note):
    keys, key = [], uuid.uuid4()

    @task
    async def leaf():
        keys.append((await timed.workflow_status(Context.current().workflow_id)).fairness_key)

    @task
    async def starter():
        await (await leaf.dispatch()).result()
        await (await leaf.options(fairness_key="own").dispatch()).result()

    @workflow
    async def inner():
        await starter()

    @workflow
    async def outer():
        await inner()

    await (await outer.options(fairness_key=key).dispatch()).result()
    nested = await timed.dispatch(Queuety.workflow("w").run_workflow(Queuety.workflow("n").then(leaf)), fairness_key=1)
    await timed.result(nested)
    await timed.result(await timed.fork_workflow(nested, at_step=0))
    await timed.result(await timed.create_batch([leaf.prepare()], fairness_key="batch"))
    await timed.result(await timed.chain([leaf.prepare()], fairness_key="chain"))
    await timed.schedules.add("tick", leaf, every=60, fairness_key="schedule")
    await timed.advance(60)
    assert keys == [str(key), "own", "1", "1", "batch", "chain", "schedule"]


@pytest.mark.parametrize("key", ["", "a\x1fb", "x" * 513, 1.5, True])
async def test_key_that_is_no_name_is_refused(note, key):
    async with MemoryQueuety() as q:
        with pytest.raises(ValueError, match="fairness key"):
            await q.dispatch(note, fairness_key=key)


@pytest.mark.parametrize("style", ["builder", "function"])
async def test_fan_out_gets_the_share_that_as_many_jobs_would(client, work_off, served, note, style):
    @task
    async def branch(item: int):
        served.append("branch")

    @workflow
    async def wide(items: list[int]):
        await asyncio.gather(*map(branch, items))

    target = wide if style == "function" else Queuety.workflow("fan").for_each("items", branch)
    ids = await client.dispatch_many(note, [{"who": "earlier"}] * 20)
    ids.append(await client.dispatch(target, {"items": [*range(100)]}))
    ids += await client.dispatch_many(note, [{"who": "later"}] * 100)
    await work_off(ids, concurrency=10)
    assert served[:20] == ["earlier"] * 20
    assert served[20:140].count("branch") == 100


@pytest.mark.parametrize("style", ["builder", "nested", "children"])
async def test_runs_that_have_begun_go_first(client, work_off, served, style):
    @task
    async def step(who: int):
        served.append(who)

    @workflow
    async def child(who: int):
        await step(who)

    @workflow
    async def parent(who: int):
        for _ in range(3):
            await child(who)

    flow, one = Queuety.workflow("three"), Queuety.workflow("one").then(step)
    for name in "abc":
        flow = flow.then(step, name) if style == "builder" else flow.run_workflow(one, name=name)
    await work_off(await client.dispatch_many(parent if style == "children" else flow, [{"who": n} for n in range(12)]))
    assert served == [n for n in range(12) for _ in range(3)]


@pytest.mark.parametrize("style", ["loop", "children", "fan-out"])
async def test_run_without_end_gives_way(client, database, served, note, style):
    @workflow
    async def child():
        await busy()

    @task
    async def busy():
        served.append("endless")

    @workflow
    async def parent():
        while True:
            await child()

    target, payload, most = {
        "loop": (Queuety.workflow("loop").then(busy, "busy").repeat_until("busy", "never"), {}, 10),
        "children": (parent, {}, 10),
        "fan-out": (Queuety.workflow("fan").for_each("items", note), {"who": "endless", "items": [0] * 10_000}, 128),
    }[style]
    endless = await client.dispatch(target, payload)
    await client.advance(1)
    job = await client.dispatch(note, {"who": "job"})
    async with MemoryQueuety(database, concurrency=1, now=client.now) as worker:
        await worker.result(job)
        await worker.cancel_workflow(endless)
    assert 0 < served.index("job") <= most


@pytest.mark.parametrize("burst", ["jobs", "fan-out"])
async def test_burst_spreads_over_idle_workers(database, door, results, burst):
    @handler
    async def work(ctx):
        await door(ctx.deps)

    async with Queuety(database, deps="first") as first, Queuety(database, deps="second") as second:
        while not (first._engine.scheduler.in_company and second._engine.scheduler.in_company):
            await asyncio.sleep(0.01)
        if burst == "jobs":
            ids = await first.dispatch_many(work, [{}] * 40)
        else:
            ids = [await first.dispatch(Queuety.workflow("fan").for_each("items", work), {"items": [0] * 40})]
        await door.reached(40)
        await door.open()
        await results(first, ids)
    assert min(door.entered.count(name) for name in ("first", "second")) >= 8
