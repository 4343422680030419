import pytest

from queuety_async import NonRetryable, Queuety, handler


@handler(name="jobs.queued")
async def queued(state):
    if state.get("fail"):
        raise NonRetryable("no")


async def figures(runtime):
    return {s.name: (s.ready, s.running, s.waiting, s.failed) for s in await runtime.queues.stats()}


async def test_pause_lets_running_work_finish_and_starts_nothing_until_resumed(q, client, door):
    @handler(queue="mail")
    async def send(ctx):
        await door(ctx.step_name)

    run = await q.dispatch(Queuety.workflow("two").then(send, "first").then(send, "second"))
    await door.reached(1)
    await client.queues.pause("mail")
    job = await q.dispatch(send)
    await door.open()
    for _ in range(3):
        await q.result(await q.dispatch(queued))
    assert door.entered == ["first"]
    assert (await q.workflow_status(job)).stalled_reason == "The queue 'mail' is paused."
    await client.queues.resume("mail")
    await q.result(run, timeout=30)
    await q.result(job, timeout=30)


async def test_pause_outlasts_a_restart(database):
    async with Queuety(database) as q:
        await q.queues.pause("mail")
        await q.queues.pause("mail")
        job = await q.dispatch(queued, queue="mail")
    async with Queuety(database) as q:
        await q.result(await q.dispatch(queued))
        (stats,) = await q.queues.stats()
        assert (stats.name, stats.paused, stats.ready) == ("mail", True, 1)
        await q.queues.resume("mail")
        await q.result(job, timeout=30)
        assert await q.queues.stats() == []


async def test_stats_count_work_in_the_queue_where_it_stands(timed, door):
    @handler(queue="gpu", concurrency_limit=2)
    async def render():
        await door("render")

    @handler(backoff=3600)
    async def flaky():
        raise OSError

    await timed.dispatch_many(queued, [{}, {"fail": True}])
    await timed.dispatch(queued, delay=3600)
    await timed.dispatch(flaky)
    await timed.dispatch(Queuety.workflow("gate").wait_for_approval())
    await timed.dispatch("jobs.nobody_has_this")
    await timed.advance()
    await timed.dispatch_many(Queuety.workflow("film").must_complete_within(600).then(render), [{}] * 5)
    await door.reached(2)
    assert await figures(timed) == {"default": (1, 0, 3, 1), "gpu": (3, 2, 0, 0)}


async def test_stats_of_one_queue_show_its_budget_even_when_empty(client):
    await client.dispatch(queued)
    await client.queues.set_budget("llm", 100, per=60)
    await client.queues.set_group_budget("tenant:acme", 5)
    (llm,) = await client.queues.stats("llm")
    assert (llm.ready, llm.budget.cost_units, llm.budget.per) == (0, 100, 60)
    assert [stats.name for stats in await client.queues.stats()] == ["default", "llm"]
    assert [stats.budget for stats in await client.queues.stats("unheard of")] == [None]


async def test_bad_queue_arguments_are_refused(client):
    queues = client.queues
    for call, arguments, named in [
        (queues.pause, [""], "queue"),
        (queues.stats, ["a\0"], "queue"),
        (queues.set_budget, ["llm", 0], "cost_units"),
        (queues.set_budget, ["llm", 1.5], "cost_units"),
        (queues.set_group_budget, ["llm", 5, 0], "per"),
    ]:
        with pytest.raises(ValueError, match=named):
            await call(*arguments)
    assert await queues.stats() == []


@pytest.mark.parametrize(("old", "new", "waiting"), [(86400, 60, 0), (60, 86400, 2)])
async def test_starts_already_made_count_for_a_budgets_new_period(timed, old, new, waiting):
    await timed.queues.set_budget("default", 2, per=old)
    await timed.dispatch_many(queued, [{}] * 4)
    await timed.advance(1)
    await timed.queues.set_budget("default", 2, per=new)
    await timed.advance(3600)
    assert (await timed.queues.stats("default"))[0].ready == waiting
