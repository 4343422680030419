import asyncio
from datetime import datetime, timedelta

import pytest

from queuety_async import InvalidPayload, NonRetryable, Queuety, WorkflowFailed, handler


@handler(name="jobs.double")
async def double(state):
    return state["n"] * 2


@handler(name="jobs.refuse")
async def refuse():
    raise NonRetryable("no")


async def test_job_keeps_its_payload_and_stores_a_plain_value_as_result(q):
    assert await q.result(await q.dispatch(double, {"n": 4})) == {"n": 4, "result": 8}


async def test_job_dispatched_by_name_takes_the_options_of_the_handler_that_turns_up(client, database, store):
    job = await client.dispatch(f"jobs.late_on_{store}", {"n": 1})
    attempts = []

    @handler(name=f"jobs.late_on_{store}", queue="mail", max_attempts=4, backoff=0, cost_units=7)
    async def late(ctx):
        attempts.append(ctx.attempt)
        if ctx.attempt < 4:
            raise OSError("again")
        return "sent"

    async with Queuety(database, queues=["mail"]) as worker:
        assert await worker.result(job, timeout=30) == {"n": 1, "result": "sent"}
    info = await client.workflow_status(job)
    assert (attempts, info.queue, info.budget["cost_units"]) == ([1, 2, 3, 4], "mail", 7)


async def test_worker_takes_only_its_queues(database):
    async with Queuety(database, queues=["fast"]) as q:
        other = await q.dispatch(double, {"n": 1}, queue="slow")
        await q.result(await q.dispatch(double, {"n": 2}, queue="fast"))
        assert "'slow'" in (await q.workflow_status(other)).stalled_reason
        async with Queuety(database, queues=["slow"]):
            assert (await q.result(other, timeout=30))["result"] == 2


@pytest.mark.parametrize("limited", [False, True])
async def test_higher_priority_goes_first_and_equals_go_in_order(client, database, results, limited):
    order = []

    @handler(concurrency_limit=1 if limited else None)
    async def note(state):
        order.append(state["tag"])

    priorities = ["low", "normal", "urgent", "high"]
    ids = [await client.dispatch(note, {"tag": f"{p}{n}"}, priority=p) for n in (1, 2) for p in priorities]
    async with Queuety(database, concurrency=10 if limited else 1) as q:
        await results(q, ids)
    assert order == [f"{p}{n}" for p in ("urgent", "high", "normal", "low") for n in (1, 2)]


async def test_urgent_job_overtakes_a_backlog_on_a_busy_worker(database, door, results):
    @handler
    async def work(state):
        await door(state["tag"])

    async with Queuety(database, concurrency=1) as q:
        ids = await q.dispatch_many(work, [{"tag": n} for n in range(5)])
        await door.reached(1)
        ids.append(await q.dispatch(work, {"tag": "urgent"}, priority="urgent"))
        await door.open()
        await results(q, ids)
    assert door.entered == [0, "urgent", 1, 2, 3, 4]


async def test_delay_and_at_hold_a_job_until_then(timed):
    started = {}

    @handler
    async def note(state):
        started[state["tag"]] = round((timed.now - begin).total_seconds())

    begin = timed.now
    delayed = await timed.dispatch(note, {"tag": "delay"}, delay=timedelta(minutes=5))
    await timed.dispatch(note, {"tag": "at"}, at=begin + timedelta(hours=1))
    await timed.dispatch(note, {"tag": "past"}, at=begin - timedelta(days=1))
    assert (await timed.workflow_status(delayed)).status == "waiting_for_timer"
    await timed.advance(hours=2)
    assert started == {"past": 0, "delay": 300, "at": 3600}


async def test_max_attempts_of_the_dispatch_beats_the_handlers_and_on_failure_runs_once(q):
    attempts, heard = [], []

    @handler
    async def alert(state, error):
        heard.append((dict(state), error["type"], error["message"]))

    @handler(max_attempts=9, backoff=0, on_failure=alert)
    async def flaky(ctx):
        attempts.append(ctx.attempt)
        raise OSError("down")

    with pytest.raises(WorkflowFailed):
        await q.result(await q.dispatch(flaky, {"to": "ann"}, max_attempts=2))
    assert attempts == [1, 2]
    assert heard == [({"to": "ann"}, "OSError", "down")]


async def test_unique_job_exists_once_until_it_ends(q, client, door):
    @handler
    async def sync(state):
        await door(state["a"])

    racing = [runtime.dispatch(sync, {"a": 1, "b": 2}, unique=True) for runtime in (q, client) for _ in range(5)]
    (first,) = set(await asyncio.gather(*racing))
    assert await client.dispatch(sync, {"b": 2, "a": 1}, unique=True) == first
    assert await q.dispatch(sync, {"a": 2, "b": 2}, unique=True) != first
    await door.open()
    await q.result(first)
    assert await client.dispatch(sync, {"a": 1, "b": 2}, unique=True) > first


async def test_unique_name_is_freed_by_cancelling_and_holds_within_one_call(client):
    first, second = await client.dispatch_many(double, [{"n": 1}, {"n": 2}], unique="report")
    assert first == second
    await client.cancel_workflow(first)
    assert await client.dispatch(double, {"n": 3}, unique="report") > first


async def test_builders_own_dispatch_takes_the_same_options(q):
    run = await Queuety.workflow("later").then(double).dispatch(delay=60, queue="slow", priority="low")
    info = await q.workflow_status(run)
    assert (info.status, info.queue, info.priority) == ("waiting_for_timer", "slow", "low")


async def test_retried_job_takes_its_unique_name_again(q):
    gate = Queuety.workflow("gate").wait_for_approval()
    first = await q.dispatch(gate, unique="report")
    await q.reject_workflow(first)
    await q.retry_workflow(first)
    assert await q.dispatch(gate, {"n": 3}, unique="report") == first


async def test_after_waits_for_every_job_and_fails_with_one(q, door):
    @handler
    async def work(state):
        await door(state["tag"])

    before = await q.dispatch_many(work, [{"tag": "a"}, {"tag": "b"}])
    last = await q.dispatch(double, {"n": 1}, after=before)
    await door.open("a")
    await q.result(before[0])
    assert (await q.workflow_status(last)).status == "waiting_for_workflows"
    await door.open("b")
    assert await q.result(last) == {"n": 1, "result": 2}
    for cause in (await q.dispatch(refuse), 10**9):
        with pytest.raises(WorkflowFailed, match="DependencyFailed"):
            await q.result(await q.dispatch(double, {"n": 1}, after=cause))


async def test_dispatch_many_is_all_or_none_and_in_order(q, results):
    with pytest.raises(InvalidPayload):
        await q.dispatch_many(double, [{"n": 1}, {"n": float("nan")}])
    assert await q.dispatch_many(double, []) == await q.list_workflows() == []
    ids = await q.dispatch_many(double, ({"n": n} for n in range(300)))
    assert [state["result"] for state in await results(q, ids)] == [*range(0, 600, 2)]


async def test_progress_is_seen_from_another_runtime(q, client, door):
    @handler
    async def export(ctx):
        await ctx.progress(3, 10, "rows")
        await door("half")

    job = await q.dispatch(export)
    await door.reached(1)
    assert (await client.workflow_status(job)).progress == {"done": 3, "total": 10, "message": "rows"}
    await door.open()


async def test_middleware_wraps_each_attempt_outermost_first_and_may_answer_itself(q):
    calls = []

    async def outer(ctx, call_next):
        calls.append(f"outer {ctx.attempt}")
        return await call_next()

    async def inner(ctx, call_next):
        calls.append(f"inner {ctx.attempt}")
        return "cached" if ctx.attempt == 2 else await call_next()

    @handler(middleware=[outer, inner], backoff=0)
    def work():
        calls.append("work")
        raise OSError

    assert await q.result(await q.dispatch(work)) == {"result": "cached"}
    assert calls == ["outer 1", "inner 1", "work", "outer 2", "inner 2"]


async def test_bad_options_are_refused_and_store_nothing(client):
    naive = datetime(2030, 1, 1)
    bad = [{"priority": "asap"}, {"delay": -1}, {"at": naive}, {"max_attempts": 0}, {"queue": ""}, {"unique": ""}]
    for options in [*bad, {"after": "soon"}, {"qeueu": "mail"}, {"delay": 1, "at": naive.astimezone()}]:
        with pytest.raises((ValueError, TypeError)):
            await client.dispatch(double, {"n": 1}, **options)
    assert await client.list_workflows() == []
