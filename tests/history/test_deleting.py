"""Deleting runs on request, and retention by outcome."""

import asyncio
from datetime import timedelta

import pytest

from queuety_async import (
    Context,
    InvalidTransition,
    KeyConflict,
    NonRetryable,
    Queuety,
    QueuetyError,
    Run,
    WorkflowFailed,
    WorkflowNotFound,
    durable,
    handler,
    task,
    workflow,
)
from queuety_async.testing import FakeQueuety, MemoryQueuety


class Deps:
    def __init__(self):
        self.began, self.release, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.log = []


@pytest.fixture
def deps():
    return Deps()


@pytest.fixture
async def q(database, deps):
    async with Queuety(database, deps=deps, shutdown_grace=0) as runtime:
        yield runtime


@handler(name="deleting.work")
async def work(state):
    if state.get("fail"):
        raise NonRetryable("no")
    return {"done": True}


@handler(name="deleting.undo")
async def undo(ctx):
    ctx.deps.log.append("undone")


@handler(name="deleting.stubborn", concurrency_limit=1, cost_units=2)
async def stubborn(state, ctx):
    """Ignores its cancel, and then tries to write."""
    if not state.get("stubborn"):
        return {"left": await ctx.remaining_cost_units()}
    try:
        async with ctx.reserve(5):
            ctx.deps.began.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                await ctx.deps.release.wait()
            for write in (ctx.put_artifact("late", "secret"), Queuety.dispatch(work, {"late": "secret"})):
                try:
                    await write
                except QueuetyError as error:
                    ctx.deps.log.append(type(error).__name__)
    finally:
        ctx.deps.ended.set()


@task(name="deleting.note")
async def note(text: str) -> None:
    Context.current().deps.log.append(text)


@workflow(name="deleting.tidy")
async def tidy() -> str:
    try:
        return await durable.receive("go", str)
    finally:
        await note("tidied")


@workflow(name="deleting.parent")
async def parent() -> str:
    return await tidy()


def flow(name="deleting"):
    return Queuety.workflow(name)


HELD = flow("held").wait_for_signal("go")


async def stored(q):
    return {info.workflow_id for info in await q.list_workflows(limit=5000, brief=True)}


async def parked(q, target, payload=None, **options):
    run = await q.dispatch(target, payload, **options)
    await q.wait_for_status(run, "waiting_for_signal")
    return run


async def failure_of(q, run):
    with pytest.raises(WorkflowFailed) as failed:
        await q.result(run, timeout=30)
    return failed.value.error


async def test_tree_with_an_unfinished_descendant_is_refused_whole_until_cancel(q):
    other = await q.dispatch(HELD)
    middle = flow("middle").start_workflows("kids", HELD)
    root = await q.dispatch(flow().start_workflows("kids", middle), {"kids": [{"kids": [{}]}, {"kids": []}]})
    await q.result(root)
    before = await stored(q)

    with pytest.raises(InvalidTransition, match=rf"Workflow {max(before)} has not finished.*cancel=True"):
        await q.delete_workflow(root)
    assert await stored(q) == before
    assert await q.delete_workflow(root, cancel=True) == 4
    assert await stored(q) == {other}
    with pytest.raises(WorkflowNotFound):
        await q.delete_workflow(root)


async def test_descendants_are_found_past_a_purged_generation(q):
    middle = flow("middle").start_workflows("kids", HELD)
    root = await parked(q, flow().start_workflows("kids", middle).wait_for_signal("go"), {"kids": [{"kids": [{}]}]})
    await asyncio.sleep(0.01)
    await q.cancel_workflow(root)
    assert await q.purge({"completed": 0}) == 1
    assert await q.delete_workflow(root, cancel=True) == 2
    assert await stored(q) == set()


async def test_key_and_unique_name_are_free_again_and_no_process_answers_from_memory(q, database):
    first = await parked(q, HELD, {"secret": 1}, idempotency_key="k", unique="only")
    done = await q.dispatch(work)
    await q.result(done)
    async with Queuety(database, worker=False) as client:
        assert [await client.delete_workflow(run, cancel=True) for run in (first, done)] == [1, 1]

    assert await q.workflow_status(first) is None
    for call in (q.result(done), q.signal(first, "go"), q.workflow_timeline(done), q.export_workflow(done)):
        with pytest.raises(WorkflowNotFound):
            await call
    assert await q.dispatch(HELD, idempotency_key="k", unique="only") > done


async def test_cancel_lets_compensations_and_a_function_clean_up_first(q, deps):
    saga = await parked(q, flow().then(work).compensate_with(undo).wait_for_signal("go"))
    function = await parent.dispatch()
    await q.wait_for_status(function.id, "waiting_for_workflows")
    await q.wait_for_status(max(await stored(q)), "waiting_for_signal")
    assert [await q.delete_workflow(run, cancel=True) for run in (saga, function)] == [1, 2]
    assert deps.log == ["undone", "tidied"]


async def test_cleanup_that_no_worker_runs_is_given_up_only_by_force_and_logged(database, deps, caplog):
    async with Queuety(database, deps=deps) as q:
        ids = [await parked(q, flow().then(work).compensate_with(undo).wait_for_signal("go")), await parked(q, tidy)]
        waiter = await q.dispatch(flow().wait_for_workflows(ids, mode="any"))
    async with Queuety(database, worker=False) as client:
        for run in ids:
            with pytest.raises(InvalidTransition, match=rf"Cancelled workflow {run}, whose.*force=True"):
                await client.delete_workflow(run, cancel=True, grace=0.01)
            with pytest.raises(ValueError, match="needs cancel"):
                await client.delete_workflow(run, force=True)
            assert await client.delete_workflow(run, cancel=True, grace=0.01, force=True) == 1
            assert f"Deleting workflows {run} although" in caplog.text
        assert (await failure_of(client, waiter)).type == "DependencyFailed"
    assert deps.log == []


async def test_cleanup_that_outlasts_the_grace_still_runs_and_the_next_call_deletes(q, deps):
    run = await parked(q, flow().then(work).compensate_with(undo).wait_for_signal("go"), tags={"tenant": "acme"})
    await q.queues.pause("default")
    with pytest.raises(InvalidTransition, match="force=True"):
        await q.delete_workflows(tags={"tenant": "acme"}, cancel=True, grace=0)
    assert ((await q.workflow_status(run)).status, deps.log) == ("cancelled", [])
    await q.queues.resume("default")
    assert await q.delete_workflows(tags={"tenant": "acme"}, cancel=True) == 1
    assert deps.log == ["undone"]


async def test_id_of_a_chain_stands_for_the_links_that_it_made(q):
    others = {await q.dispatch(work), (await tidy.options(unique="taken").dispatch()).id}
    done = await q.chain([work, work, work])
    await q.result(done)
    assert await q.delete_workflow(done) == 3
    shared = tidy.options(unique="taken")
    assert await q.delete_workflow(await q.chain([work, shared, HELD, work]), cancel=True) == 3
    assert await stored(q) == others


@pytest.mark.parametrize("start", [Queuety.chain, Queuety.create_batch], ids=["chain", "batch"])
async def test_later_job_may_have_a_unique_name_and_a_conflict_over_it_stores_nothing(start):
    async with FakeQueuety() as q:
        first = await start([work, parent.options(unique="fresh")])
        before = await stored(q)
        with pytest.raises(KeyConflict):
            await start([work, tidy.options(unique="fresh")])
        assert await stored(q) == before
        assert await q.delete_workflow(first, cancel=True) == len(before)


async def test_chain_across_batches_is_counted_once_and_found_again_after_an_interruption():
    async with FakeQueuety() as q:
        await q.chain([work] * 300, tags={"tenant": "acme"}, idempotency_key="acme:1")
        for filters in ({"tags": {"tenant": "acme"}}, {"key_prefix": "acme:"}):
            assert await q.delete_workflows(cancel=True, dry_run=True, **filters) == 300
        deleting = asyncio.create_task(q.delete_workflow((await q.find("acme:1")).id, cancel=True))
        while sum((await q.count_workflows()).values()) == 300:
            await asyncio.sleep(0)
        deleting.cancel()
        await asyncio.wait([deleting])
        assert 0 < await q.delete_workflows(key_prefix="acme:") < 300
        assert await stored(q) == set()


async def test_bulk_deletion_refuses_an_unfinished_descendant_before_it_deletes_anything():
    async with MemoryQueuety() as q:
        family = flow().start_workflows("kids", HELD)
        await q.result((await q.dispatch_many(family, [{"kids": []}] * 110 + [{"kids": [{}]}]))[-1])
        before = await stored(q)
        with pytest.raises(InvalidTransition, match=f"Workflow {max(before)} has not finished"):
            await q.delete_workflows(name="deleting")
        assert await stored(q) == before


async def test_handler_that_ignores_the_cancel_gives_up_its_holds_and_can_store_nothing_more(q, deps):
    await q.budgets.set("tenant", 100)
    tree = flow().max_tree_cost_units(50).start_workflows("kids", flow("kid").then(stubborn))
    root = await q.dispatch(tree, {"kids": [{"stubborn": True}]}, budgets=["tenant"])
    await deps.began.wait()
    behind = await q.dispatch(stubborn)

    assert await q.delete_workflow(max(await stored(q) - {behind}), cancel=True, grace=0.01) == 1
    await q.result(behind)
    budget = await q.budgets.get("tenant")
    assert (budget.spent, budget.reserved) == (5, 0)
    assert (await q.workflow_status(root)).budget["tree_cost_units"] == 5
    deps.release.set()
    await deps.ended.wait()
    assert deps.log == ["ClaimLost", "ClaimLost"]
    assert await stored(q) == {root, behind}

    await q.delete_workflow(root)
    (usage,) = await q.usage(budget="tenant")
    assert (usage.cost_units, usage.estimated) == (5, 5)


async def test_fork_under_a_deleted_tree_cap_cannot_spend(q):
    kid = flow("kid").wait_for_signal("go").then(stubborn)
    root = await q.dispatch(flow().max_tree_cost_units(3).start_workflows("kids", kid), {"kids": [{}]})
    fork = await q.fork_workflow((await q.result(root))["started_workflow_ids"][0])
    assert await q.delete_workflow(root, cancel=True) == 2
    await q.signal(fork, "go")
    error = await failure_of(q, fork)
    assert (error.type, error.message) == (
        "BudgetExceeded",
        f"Workflow {root}, whose tree cap covered this run, was deleted.",
    )


@workflow(name="deleting.awaiting")
async def awaiting(run: Run[None]) -> None:
    await run.result()


@handler(name="deleting.waiting", max_attempts=1)
async def waiting(state, ctx):
    ctx.deps.began.set()
    await Queuety.result(state["run"])


async def test_whatever_waits_for_a_deleted_run_ends_with_an_error_that_names_it(q, deps):
    target, done = await parked(q, HELD), await q.dispatch(work)
    await q.result(done)
    slow = await q.dispatch(HELD)
    collecting = await q.dispatch(flow().wait_for_workflows([done, slow]))
    waiters = [
        await q.dispatch(flow().wait_for_workflow(target, "theirs")),
        await q.dispatch(work, after=[target]),
        (await awaiting.dispatch(q.get_run(target))).id,
        await q.dispatch(waiting, {"run": target}),
    ]
    await deps.began.wait()
    await q.wait_for_status(waiters[2], "waiting_for_workflows")
    await q.delete_workflow(target, cancel=True)
    await q.delete_workflow(done)
    await q.signal(slow, "go")

    assert f"Workflow {done} was rewound or deleted" in (await failure_of(q, collecting)).message
    for waiter in waiters:
        assert f"orkflow {target} " in (await failure_of(q, waiter)).message
        await q.retry_workflow(waiter)
        assert f"orkflow {target} " in (await failure_of(q, waiter)).message
    assert "it was deleted" in (await failure_of(q, waiters[1])).message


async def test_parent_of_a_deleted_child_ends_and_can_be_retried(q):
    nesting = await q.dispatch(flow().run_workflow(HELD))
    await q.delete_workflow(max(await stored(q)), cancel=True)
    assert (await failure_of(q, nesting)).type == "DependencyFailed"
    await q.retry_workflow(nesting)
    await q.signal(max(await stored(q)), "go")
    await q.result(nesting)

    function = (await parent.dispatch()).id
    await q.wait_for_status(function, "waiting_for_workflows")
    await q.delete_workflow(child := max(await stored(q)), cancel=True)
    error = await failure_of(q, function)
    assert (error.type, error.message) == ("WorkflowNotFound", f"Workflow {child} was cancelled and deleted.")
    await q.retry_workflow(function)
    assert f"orkflow {child} " in (await failure_of(q, function)).message


@handler(name="deleting.eraser", backoff=0)
async def eraser(state, ctx):
    deleted = await Queuety.delete_workflow(state.get("run", ctx.workflow_id), cancel=True, grace=None)
    ctx.deps.log.append(deleted)
    if ctx.attempt == 1:
        raise OSError("after the deletion")


async def test_handler_lends_its_slot_to_the_cleanup_may_repeat_the_call_and_cannot_delete_itself(deps):
    async with MemoryQueuety(deps=deps, concurrency=1) as q:
        await q.result(await q.dispatch(eraser, {"run": await parked(q, tidy)}))
        assert deps.log == ["tidied", 1, 0]
        assert "whose handler is asking" in (await failure_of(q, await q.dispatch(eraser))).message


async def test_batch_larger_than_a_commit_goes_whole_on_a_fake_too():
    async with FakeQueuety() as q:
        assert await q.delete_workflow(await q.create_batch([work] * 600), cancel=True) == 601
        await q.scrub()
        assert await stored(q) == set()


async def test_bulk_deletion_takes_one_tenant_with_its_descendants_and_messages(q):
    await q.queues.pause("hooks")
    await q.webhooks.add("hook", "http://127.0.0.1/never-sent", queue="hooks", events=["completed"])
    family = flow().start_workflows("kids", flow("kid").then(work))
    await q.dispatch(family, {"kids": []}, tags={"tenant": "a_me"})
    others = await stored(q)
    await q.dispatch_many(family, [{"kids": [{}]}] * 110, tags={"tenant": "acme"})
    held = await q.dispatch(HELD, tags={"tenant": "acme"})
    for child in await q.list_workflows(name="kid", limit=200):
        await q.result(child.workflow_id)
    before = await stored(q)

    for dry_run in (True, False):
        with pytest.raises(InvalidTransition, match=f"Workflow {held} has not finished"):
            await q.delete_workflows(tags={"tenant": "acme"}, dry_run=dry_run)
    assert await q.delete_workflows(tags={"tenant": "acme"}, cancel=True, dry_run=True) == 221
    assert await stored(q) == before
    assert await q.delete_workflows(tags={"tenant": "acme"}, status="waiting_for_signal", cancel=True) == 1
    reports = []
    assert await q.delete_workflows(tags={"tenant": "acme"}, progress=reports.append) == 220
    assert await stored(q) == others
    assert (reports[0].total, reports[0].checking, reports[-1].changed, reports[-1].checking) == (220, True, 220, False)


@pytest.mark.parametrize("filters", [{}, {"tags": {}}, {"key_prefix": ""}, {"name": None}])
async def test_bulk_deletion_without_a_filter_is_refused(filters):
    async with FakeQueuety() as q:
        run = await q.dispatch(work)
        with pytest.raises(ValueError, match=r"filter|empty"):
            await q.delete_workflows(cancel=True, **filters)
        assert await stored(q) == {run}


async def test_retention_is_set_apart_for_each_outcome():
    async with MemoryQueuety(retention={"completed": 0.1, "failed": timedelta(days=9)}) as q:
        _, failed = await q.dispatch_many(work, [{}, {"fail": True}])
        await q.cancel_workflow(cancelled := await q.dispatch(HELD))
        batch = await q.create_batch([work, (work, {"fail": True})], allow_failures=False)
        await q.advance(days=1)
        retryable = {batch, *(await q.batch_status(batch)).job_ids}
        for kept, days in (({failed, cancelled, *retryable}, 9), ({cancelled}, 0)):
            async with asyncio.timeout(30):
                while await stored(q) > kept:
                    await asyncio.sleep(0.01)
            assert await stored(q) == kept
            await q.advance(days=days)


@pytest.mark.parametrize("retention", [{}, {"running": 5}, {"failed": -1}, {"failed": "soon"}])
def test_unclear_retention_is_refused(retention):
    with pytest.raises(ValueError, match="retention"):
        Queuety(retention=retention)
