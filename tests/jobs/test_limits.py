import asyncio
from collections import Counter

import pytest

from queuety_async import NonRetryable, Queuety, WorkflowFailed, handler


@handler(name="jobs.bystander")
async def bystander():
    pass


async def let_others_through(q):
    """Work that no limit holds gets done, which also gives held work its chance to start wrongly."""
    for _ in range(3):
        await q.result(await q.dispatch(bystander), timeout=30)


def numbered(count, **extra):
    return [{"n": n, **extra} for n in range(count)]


async def test_held_jobs_take_no_slot_and_start_in_order(database, door, results):
    @handler(concurrency_limit=2)
    async def work(state):
        await door(state["n"])

    async with Queuety(database, concurrency=3) as q:
        ids = await q.dispatch_many(work, numbered(60))
        await door.reached(2)
        await let_others_through(q)
        assert door.entered == [0, 1]
        await door.open()
        await results(q, ids)
    assert (door.entered, door.peak) == ([*range(60)], 2)


async def test_each_tenant_has_a_limit_of_its_own(q, door, results):
    @handler(concurrency_group="tenant:{tenant}")
    async def work(state):
        await door(state["tenant"])

    tenants = ["acme", 7, "x" * 5000, "nul\0 and \x1f", "{braces}"]
    ids = await q.dispatch_many(work, [{"tenant": tenant} for tenant in tenants for _ in range(4)])
    await door.reached(5)
    await let_others_through(q)
    assert Counter(door.entered) == Counter(tenants)
    await door.open()
    await results(q, ids)
    with pytest.raises(WorkflowFailed, match="no key 'tenant'"):
        await q.result(await q.dispatch(work))


async def test_jobs_steps_and_branches_share_a_group(q, door, results):
    @handler(concurrency_group="api", concurrency_limit=3)
    async def call():
        await door("call")

    @handler(concurrency_group="api", concurrency_limit=3)
    async def branch(state, item):
        await door("branch")

    ids = [await q.dispatch(call), await q.dispatch(Queuety.workflow("steps").then(call).then(call))]
    ids.append(await q.dispatch(Queuety.workflow("fan").for_each("items", branch), {"items": [*range(20)]}))
    await door.reached(3)
    await let_others_through(q)
    assert len(door.entered) == 3
    await door.open()
    await results(q, ids)
    assert (len(door.entered), door.peak) == (23, 3)


async def test_run_that_keeps_coming_back_does_not_starve_a_job_at_the_same_limit(q, door, results):
    @handler(concurrency_limit=1)
    async def work(state):
        await door(state["who"])
        return {"laps": state.get("laps", 0) + 1}

    loop = Queuety.workflow("loop").then(work, "work").repeat_until("work", "laps", 30)
    ids = [await q.dispatch(loop, {"who": "loop"})]
    await door.reached(1)
    ids.append(await q.dispatch(work, {"who": "job"}))
    await door.open()
    await results(q, ids)
    assert door.entered.index("job") == 1


async def test_fan_out_does_not_starve_a_job_at_the_same_limit(q, door, results):
    @handler(concurrency_limit=2)
    async def work(state):
        await door(state["who"])

    fan = Queuety.workflow("fan").for_each("items", work)
    ids = [await q.dispatch(fan, {"who": "fan", "items": [*range(60)]})]
    await door.reached(2)
    ids.append(await q.dispatch(work, {"who": "job"}))
    await door.open()
    await results(q, ids)
    assert door.entered.index("job") < 8


@pytest.mark.parametrize("ending", ["failure", "backoff", "timeout", "cancel", "signal"])
async def test_place_comes_back_however_its_holder_leaves(q, door, ending):
    @handler(concurrency_limit=1, backoff=3600, timeout=0.05 if ending == "timeout" else None)
    async def work(state, ctx):
        if not state:
            return
        await door("holder")
        if ending == "signal":
            await ctx.wait_for_signal("go", "go")
        raise NonRetryable("no") if ending == "failure" else OSError()

    holder = await q.dispatch(work, {"holder": True})
    waiter = await q.dispatch(work)
    await door.reached(1)
    if ending == "cancel":
        await q.cancel_workflow(holder)
    elif ending != "timeout":
        await door.open()
    assert await q.result(waiter, timeout=30) == {}


async def test_cancelled_holder_keeps_its_place_until_it_has_stopped(q, door):
    @handler(concurrency_limit=1)
    async def work(state):
        try:
            await door(f"body {state['n']}")
        finally:
            await door(f"finally {state['n']}")

    first, second = await q.dispatch_many(work, numbered(2))
    await door.reached(1)
    await q.cancel_workflow(first)
    await door.reached(2)
    await let_others_through(q)
    assert door.entered == ["body 0", "finally 0"]
    await door.open()
    await q.result(second, timeout=30)


async def test_rate_limit_holds_in_every_window_and_wastes_none(timed):
    starts = []

    @handler(rate_limit=(3, 60))
    async def call():
        starts.append(round((timed.now - begin).total_seconds()))

    begin = timed.now
    await timed.dispatch(call)
    await timed.advance(50)
    await timed.dispatch_many(call, numbered(7))
    await let_others_through(timed)
    await timed.advance(hours=1)
    await timed.dispatch_many(call, numbered(4))
    await timed.advance(hours=1)
    assert starts == [0, 50, 50, 60, 110, 110, 120, 170, 3650, 3650, 3650, 3710]


async def test_retries_count_against_the_rate_of_their_tenant_alone(timed):
    starts = []

    @handler(concurrency_group="{tenant}", rate_limit=(1, 10), backoff=0)
    async def call(state, ctx):
        starts.append((round((timed.now - begin).total_seconds()), state["tenant"]))
        if state["tenant"] == "a" and ctx.attempt < 3:
            raise OSError

    begin = timed.now
    await timed.dispatch_many(call, [{"tenant": "a"}, {"tenant": "b"}])
    await timed.advance(60)
    assert sorted(starts) == [(0, "a"), (0, "b"), (10, "a"), (20, "a")]


async def test_job_under_two_limits_obeys_both(timed):
    starts = Counter()
    inside = []

    @handler(concurrency_limit=1, rate_limit=(4, 60))
    async def call():
        inside.append(1)
        await asyncio.sleep(0)
        starts[round((timed.now - begin).total_seconds()), len(inside)] += 1
        inside.pop()

    begin = timed.now
    await timed.dispatch_many(call, numbered(10))
    await timed.advance(600)
    assert starts == {(0, 1): 4, (60, 1): 4, (120, 1): 2}


@pytest.mark.parametrize("scope", ["queue", "group"])
async def test_budget_weighs_what_runs_at_once_and_follows_changes(q, client, door, results, scope):
    @handler(cost_units=4, queue="llm", concurrency_group="llm" if scope == "group" else None)
    async def ask(state):
        await door(state["n"])

    set_budget = client.queues.set_budget if scope == "queue" else client.queues.set_group_budget
    await set_budget("llm", 10)
    ids = await q.dispatch_many(ask, numbered(6))
    for budget, running in ((10, 2), (16, 4)):
        await set_budget("llm", budget)
        await door.reached(running)
        await let_others_through(q)
        assert door.inside == running
    await set_budget("llm", None)
    await door.reached(6 if scope == "queue" else 5)
    await door.open()
    await results(q, ids)


async def test_group_budget_releases_jobs_that_were_going_one_at_a_time(q, door):
    @handler(concurrency_group="tenant:{tenant}")
    async def work(state):
        await door(state["n"])

    await q.dispatch_many(work, numbered(5, tenant="acme"))
    await door.reached(1)
    await q.queues.set_group_budget("tenant:acme", 2)
    await door.reached(3)
    await let_others_through(q)
    assert door.inside == 1 + 2, "the one that was already running, and the budget"
    await door.open()


async def test_budget_per_period_weighs_starts(timed):
    starts = []

    @handler(cost_units=4)
    async def ask():
        starts.append(round((timed.now - begin).total_seconds()))

    begin = timed.now
    await timed.queues.set_budget("default", 10, per=60)
    await timed.dispatch_many(ask, numbered(5))
    await timed.advance(600)
    assert starts == [0, 0, 60, 60, 120]


async def test_light_jobs_do_not_starve_a_heavy_one(q, door, results):
    @handler(cost_units=1, queue="llm")
    async def light(state):
        await door(state["n"])

    @handler(cost_units=4, queue="llm")
    async def heavy():
        await door("heavy")

    await q.queues.set_budget("llm", 4)
    ids = [*await q.dispatch_many(light, numbered(2)), await q.dispatch(heavy)]
    ids += await q.dispatch_many(light, numbered(12)[2:])
    await door.open(0)
    await q.result(ids[0])
    await let_others_through(q)
    await door.open()
    await results(q, ids)
    assert door.entered[:3] == [0, 1, "heavy"]


async def test_job_that_can_never_fit_its_budget_fails_instead_of_waiting(q):
    @handler(cost_units=11)
    async def huge():
        pass

    await q.queues.set_budget("default", 10)
    job = await q.dispatch(huge)
    with pytest.raises(WorkflowFailed, match="queue:default is 10"):
        await q.result(job)
    await q.queues.set_budget("default", 11)
    await q.retry_workflow(job)
    assert await q.result(job) == {}


async def test_handler_that_waits_for_a_job_in_its_own_full_group_can_time_out(q):
    @handler(concurrency_limit=1)
    async def work(state):
        if state.get("outer"):
            inner = await Queuety.dispatch(work)
            with pytest.raises(TimeoutError):
                await Queuety.result(inner, timeout=0.05)
            return {"inner": inner}

    state = await q.result(await q.dispatch(work, {"outer": True}), timeout=30)
    assert await q.result(state["inner"], timeout=30) == {}
