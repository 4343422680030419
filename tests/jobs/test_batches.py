import pytest

from queuety_async import (
    BudgetExceeded,
    NonRetryable,
    Queuety,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
    handler,
)


@pytest.fixture
def broken():
    """The jobs and callbacks that fail."""
    return set()


@pytest.fixture
def job(door, broken):
    @handler
    async def job(state):
        await door(state["n"])
        if state["n"] in broken:
            raise NonRetryable(f"job {state['n']} broke")
        return state["n"]

    return job


@pytest.fixture
def jobs(job):
    return [(job, {"n": n}) for n in range(3)]


@pytest.fixture
def called():
    return []


@pytest.fixture
def callbacks(called, broken):
    def make(role):
        @handler(name=f"jobs.batch_{role}")
        async def callback(state):
            called.append((role, state["completed"], state["failed"], state["cancelled"]))
            if role in broken:
                raise NonRetryable(role)

        return callback

    return {role: make(role) for role in ("then", "catch", "finally_")}


def counts(info):
    return info.status, info.pending, info.completed, info.failed, info.cancelled


async def test_batch_shows_progress_then_runs_then_and_finally(q, client, jobs, door, callbacks, called, results):
    batch = await client.create_batch(jobs, name="import", **callbacks)
    info = await client.batch_status(batch)
    assert (info.name, info.total, info.progress) == ("import", 3, 0)
    await door.open(1)
    await q.result(info.job_ids[1])
    assert counts(await client.batch_status(batch)) == ("waiting_for_workflows", 2, 1, 0, 0)
    await door.open()
    assert (await q.result(batch))["job_ids"] == info.job_ids
    assert called == [("then", 3, 0, 0), ("finally_", 3, 0, 0)]
    assert counts(await client.batch_status(batch)) == ("completed", 0, 3, 0, 0)
    assert [state["result"] for state in await results(q, info.job_ids)] == [0, 1, 2]
    assert (await q.workflow_status(info.job_ids[0])).parent_workflow_id == batch


async def test_failure_cancels_the_rest_and_retry_redoes_only_what_is_missing(q, jobs, door, broken, callbacks, called):
    broken.add(1)
    batch = await q.create_batch(jobs, **callbacks)
    ids = (await q.batch_status(batch)).job_ids
    await door.open(0)
    await q.result(ids[0])
    await door.reached(3)
    await door.open(1)
    with pytest.raises(WorkflowFailed, match="job 1 broke"):
        await q.result(batch)
    with pytest.raises(WorkflowCancelled):
        await q.result(ids[2])
    info = await q.batch_status(batch)
    assert (counts(info), info.failed_job_ids) == (("failed", 0, 1, 1, 1), [ids[1]])
    assert called == [("catch", 1, 1, 1), ("finally_", 1, 1, 1)]

    broken.clear()
    await door.open()
    await q.retry_workflow(batch)
    assert (await q.result(batch))["completed"] == 3
    assert sorted(door.entered) == [0, 1, 1, 2, 2]
    assert called[2:] == [("then", 3, 0, 0), ("finally_", 3, 0, 0)]


async def test_allow_failures_runs_every_job_and_every_callback(q, jobs, door, broken, callbacks, called):
    broken.add(0)
    await door.open()
    batch = await q.create_batch(jobs, allow_failures=True, **callbacks)
    state = await q.result(batch)
    assert state["failed_job_ids"] == state["job_ids"][:1]
    assert called == [("catch", 2, 1, 0), ("then", 2, 1, 0), ("finally_", 2, 1, 0)]


async def test_cancelling_a_batch_cancels_its_jobs_and_runs_finally(q, client, jobs, door, callbacks, called):
    batch = await q.create_batch(jobs, **callbacks)
    await door.reached(3)
    await client.cancel_workflow(batch)
    for each in [batch, *(await q.batch_status(batch)).job_ids]:
        with pytest.raises(WorkflowCancelled):
            await q.result(each)
    assert called == [("finally_", 0, 0, 3)]
    assert counts(await q.batch_status(batch)) == ("cancelled", 0, 0, 0, 3)


@pytest.mark.parametrize("role", ["then", "finally_"])
async def test_failing_callback_fails_the_batch_and_none_runs_twice(q, jobs, door, broken, callbacks, called, role):
    broken.add(role)
    await door.open()
    with pytest.raises(WorkflowFailed, match=role):
        await q.result(await q.create_batch(jobs, **callbacks))
    assert [call[0] for call in called] == ["then", "finally_"]


async def test_empty_batch_completes_and_its_tally_survives_a_callbacks_output(q):
    @handler
    async def add_up():
        return {"total": "12.50 EUR"}

    batch = await q.create_batch([], then=add_up)
    assert (await q.result(batch))["total"] == "12.50 EUR"
    info = await q.batch_status(batch)
    assert (info.total, info.progress) == (0, 1)


async def test_large_batch_of_names_and_workflows_finishes_after_a_restart(client, database):
    @handler(name="jobs.batch_member")
    async def member():
        pass

    flow = Queuety.workflow("member").then(member).then(member)
    batch = await client.create_batch(["jobs.batch_member", flow, member] * 200, queue="bulk", priority="low")
    async with Queuety(database, queues=["bulk"]) as q:
        assert (await q.result(batch, timeout=60))["completed"] == 600


async def test_batch_or_chain_made_again_with_its_key_is_the_first(client, jobs):
    for create, key in ((client.create_batch, "batch"), (client.chain, "chain")):
        assert await create(jobs, idempotency_key=key) == await create(jobs, idempotency_key=key)
    assert len(await client.list_workflows()) == 4 + 3


async def test_batch_made_in_a_handler_counts_under_its_tree_cap(q, jobs, door):
    @handler
    async def plan():
        return {"batch": await Queuety.create_batch(jobs, allow_failures=True)}

    await door.open()
    state = await q.result(await q.dispatch(plan, limits={"max_tree_cost_units": 3}))
    tally = await q.result(state["batch"], timeout=30)
    assert (tally["completed"], tally["failed"]) == (2, 1)


async def test_one_bad_job_refuses_the_whole_batch_or_chain(client, job, jobs):
    small = Queuety.workflow("small").max_state_bytes(5).then(job)
    cases = [(print, TypeError), ((job, {}, 1), TypeError), ((small, {"n": "long"}), BudgetExceeded)]
    for create in (client.create_batch, client.chain):
        for bad, error in [*cases, (small.idempotency_key("k"), ValueError)]:
            with pytest.raises(error):
                await create([*jobs, bad])
        with pytest.raises(TypeError, match="list"):
            await create(job)
    with pytest.raises(TypeError, match="not a handler"):
        await client.create_batch(jobs, then=print)
    with pytest.raises(ValueError, match="at least one"):
        await client.chain([])
    assert await client.list_workflows() == []
    with pytest.raises(WorkflowNotFound):
        await client.batch_status(404)
    with pytest.raises(ValueError, match="not a batch"):
        await client.batch_status(await client.dispatch(job))


async def test_chain_runs_in_order_one_at_a_time(q, job, door):
    last = await q.chain((job, {"n": n}) for n in range(20))
    for n in range(20):
        await door.reached(n + 1)
        await door.open(n)
    assert await q.result(last) == {"n": 19, "result": 19}
    assert (door.entered, door.peak) == ([*range(20)], 1)


async def test_chain_stops_at_a_failure_however_long_it_is(q, job, door, broken):
    broken.add(1)
    await door.open()
    with pytest.raises(WorkflowFailed, match="DependencyFailed"):
        await q.result(await q.chain((job, {"n": n}) for n in range(1200)))
    assert door.entered == [0, 1]
