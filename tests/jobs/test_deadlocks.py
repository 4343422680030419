"""A handler that waits for work which needs the place it holds."""

import asyncio

import pytest

from queuety_async import Queuety, WorkflowFailed, handler


@handler(name="deadlocks.inner", concurrency_group="one")
async def inner():
    pass


@handler(name="deadlocks.relay")
async def relay():
    await Queuety.result(await Queuety.dispatch(inner))


PARENT = Queuety.workflow("parent").run_workflow(Queuety.workflow("nested").then(inner))


async def read_stream(q, run_id):
    async for _ in q.stream(run_id):
        pass


@pytest.mark.parametrize(
    ("target", "wait"),
    [
        (inner, lambda q, run_id: q.result(run_id)),
        (PARENT, lambda q, run_id: q.wait_for_status(run_id)),
        (relay, read_stream),
    ],
    ids=["result of a job", "status of its parent", "stream of a handler that waits for it"],
)
async def test_wait_that_needs_the_handlers_own_place_fails_with_the_cause(q, target, wait):
    started = []

    @handler(concurrency_group="one")
    async def holder():
        started.append(await Queuety.dispatch(target))
        await wait(q, started[0])

    with pytest.raises(WorkflowFailed, match=r"group 'one'.*wait_for_workflow"):
        await q.result(await q.dispatch(holder), timeout=30)
    assert len(started) == 1
    await q.result(started[0], timeout=30)


async def test_only_one_holder_fails_when_all_in_two_runtimes_wait(q, database, door):
    @handler(concurrency_limit=2)
    async def work(state):
        if "outer" in state:
            await door(state["outer"])
            await asyncio.gather(*map(Queuety.result, await Queuety.dispatch_many(work, [{}, {}])))

    async with Queuety(database) as other:
        ids = [await runtime.dispatch(work, {"outer": n}) for n, runtime in enumerate((q, other))]
        await door.reached(2)
        await door.open()
        ended = [await q.wait_for_status(each, timeout=30) for each in ids]
    assert sorted(info.status for info in ended) == ["completed", "failed"]


async def test_wait_goes_on_while_another_holder_is_working(q, door, results):
    @handler(concurrency_limit=2)
    async def work(state):
        await door(state["name"])
        if state["name"] == "waiter":
            await Queuety.result(await Queuety.dispatch(work, {"name": "awaited"}))

    @handler(concurrency_group="one")
    async def stuck():
        await Queuety.result(await Queuety.dispatch(relay))

    ids = await q.dispatch_many(work, [{"name": "worker"}, {"name": "waiter"}])
    await door.reached(2)
    await door.open("waiter")
    # By the time this later wait is found out, the first has been examined.
    assert (await q.wait_for_status(await q.dispatch(stuck), timeout=30)).status == "failed"
    assert "awaited" not in door.entered
    await door.open()
    await results(q, ids)


@pytest.mark.parametrize("scope", ["queue", "group"])
@pytest.mark.parametrize(("weights", "indirect"), [((5, 5), False), ((6, 2), False), ((7,), True)])
async def test_parents_that_hold_the_budget_their_children_need_are_found(q, door, scope, weights, indirect):
    place = {"queue": "llm"} if scope == "queue" else {"concurrency_group": "llm"}
    await (q.queues.set_budget if scope == "queue" else q.queues.set_group_budget)("llm", 10)

    @handler(cost_units=5, **place)
    async def child():
        pass

    @handler
    async def go_between():
        await Queuety.result(await Queuety.dispatch(child))

    @handler(**place)
    async def parent(ctx):
        await door(ctx.workflow_id)
        await Queuety.result(await Queuety.dispatch(go_between if indirect else child))

    ids = [await q.dispatch(Queuety.workflow("parent").then(parent, cost_units=weight)) for weight in weights]
    await door.reached(len(ids))
    await door.open()
    errors = [info.error for each in ids if (info := await q.wait_for_status(each, timeout=15)).error]
    assert errors
    assert all(f"cost budget of {scope}:llm" in error.message for error in errors)
    assert len(errors) == 1 or weights == (6, 2), "the other parent is served, if what came back is enough"
    for each in ids:
        await q.cancel_workflow(each, cascade=True)


@pytest.mark.parametrize("needs", ["declares", "reserves"])
async def test_parent_whose_reservation_keeps_its_child_out_of_a_period_is_found(q, needs):
    @handler(cost_units=5 if needs == "declares" else 1)
    async def child(ctx):
        async with ctx.reserve(5 if needs == "reserves" else 0):
            pass

    @handler
    async def parent(ctx):
        async with ctx.reserve(8):
            await Queuety.result(await Queuety.dispatch(child))

    await q.queues.set_budget("default", 10, per=3600)
    run = await q.dispatch(parent)
    with pytest.raises(WorkflowFailed, match="cost budget of queue:default"):
        await q.result(run, timeout=15)
    await q.cancel_workflow(run, cascade=True)
