"""Purging, retention and backups."""

import asyncio
import contextlib
import os
import sqlite3
import stat
from datetime import timedelta

import pytest

from queuety_async import NonRetryable, Queuety, WorkflowFinished, WorkflowNotFound, handler
from queuety_async.testing import MemoryQueuety


@handler(name="retention.work")
async def work(state, ctx):
    if state.get("artifact"):
        await ctx.put_artifact("report", "text")
    return {"done": True}


CHILD = Queuety.workflow("child").then(work)
GATE = Queuety.workflow("gate").wait_for_approval()


async def finished(q, *ids):
    for run in ids:
        await q.wait_for_status(run)


async def stored(q):
    return {info.workflow_id for info in await q.list_workflows(limit=5000, brief=True)}


async def until_purged(q, run):
    async with asyncio.timeout(60):
        while await q.workflow_status(run):
            await asyncio.sleep(0.02)


def query(path, sql):
    """From this process, but through SQLite, which keeps the runtime's locks intact."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()


async def test_purge_deletes_only_runs_that_ended_long_enough_ago_and_frees_their_keys(q):
    live = await q.dispatch(GATE)
    done = await q.dispatch(work, idempotency_key="k")
    await finished(q, done)
    assert await q.purge(timedelta(hours=1)) == 0
    assert await q.dispatch(work, idempotency_key="k") == done

    assert await q.purge(0) == 1
    assert await stored(q) == {live}
    with pytest.raises(WorkflowNotFound):
        await q.result(done)
    assert await q.dispatch(work, idempotency_key="k") > done
    with pytest.raises(ValueError, match="older_than"):
        await q.purge(-1)


async def test_purge_spares_what_a_live_run_started_and_pages_past_it(q):
    flow = Queuety.workflow("parent").start_workflows("items", CHILD, group_key="g").wait_for_approval()
    parent = await q.dispatch(flow.wait_for_workflow_group("g", result_key="results"), {"items": [*range(300)]})
    children = (await q.wait_for_status(parent, "waiting_for_signal")).state["started_workflow_ids"]
    await finished(q, *children)
    await finished(q, *await q.dispatch_many(work, [{}] * 300))

    assert await q.purge(0) == 300
    await q.approve_workflow(parent)
    assert len((await q.result(parent))["results"]) == 300
    assert await q.purge(0) == 301


async def test_purge_spares_what_a_live_run_waits_for(q):
    done, slow = await q.dispatch(work), await q.dispatch(GATE)
    await finished(q, done)
    waiter = await q.dispatch(Queuety.workflow("waiter").wait_for_workflows([done, slow]))
    assert await q.purge(0) == 0
    await q.approve_workflow(slow)
    assert (await q.result(waiter))["done"]
    assert await q.purge(0) == 3


async def test_purge_spares_the_children_of_a_failed_run_that_is_still_kept():
    async with MemoryQueuety() as q:
        flow = Queuety.workflow("parent").start_workflows("items", CHILD).wait_for_approval()
        parent = await q.dispatch(flow, {"items": [1]})
        await q.advance(days=10)
        await q.reject_workflow(parent)
        assert await q.purge(timedelta(days=5)) == 0
        await q.advance(days=6)
        assert await q.purge(timedelta(days=5)) == 2


async def test_purge_deletes_the_earlier_generations_of_a_workflow_that_starts_itself():
    @handler
    async def start_next(state):
        await Queuety.dispatch(saga, {"left": state["left"] - 1})

    @handler
    async def route(state):
        return {"_next_step": "start_next" if state["left"] else None}

    saga = CHILD.compensate_with(work).then(route).wait_for_approval().then(start_next)
    async with MemoryQueuety() as q:
        await q.dispatch(saga, {"left": 3})
        await q.advance()
        assert await q.purge(0) == 3


async def test_purge_spares_a_tree_cap_while_it_covers_a_live_run(q):
    root = await q.dispatch(Queuety.workflow("root").max_tree_cost_units(5).start_workflows("i", GATE), {"i": [1]})
    (child,) = (await q.result(root))["started_workflow_ids"]
    assert await q.purge(0) == 0
    await q.approve_workflow(child)
    assert await q.purge(0) == 2


async def test_purge_spares_a_cancelled_run_until_its_handler_has_stopped(q):
    began, release = asyncio.Event(), asyncio.Event()

    @handler
    async def stubborn(state):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            await release.wait()

    run = await q.dispatch(stubborn)
    await began.wait()
    await q.cancel_workflow(run)
    await finished(q, run)
    assert await q.purge(0) == 0
    release.set()
    async with asyncio.timeout(60):
        while not await q.purge(0):
            await asyncio.sleep(0.01)
    assert await stored(q) == set()


async def test_two_runtimes_purging_together_delete_each_run_once(q, database):
    @handler
    async def fail(state):
        raise NonRetryable("no")

    await finished(q, *await q.dispatch_many(fail, [{}] * 300))
    async with Queuety(database, worker=False) as other:
        assert sum(await asyncio.gather(q.purge(0), other.purge(0))) == 300


async def test_retention_deletes_ended_runs_by_itself(database):
    async with Queuety(database, retention=0.05) as q:
        live = await q.dispatch(GATE)
        await until_purged(q, await q.dispatch(work))
        assert await stored(q) == {live}


@pytest.mark.stores("postgres")
async def test_retention_outlives_a_database_outage(database, cluster, caplog):
    async with Queuety(database, retention=0.05) as q:
        run = await q.dispatch(GATE)
        await asyncio.to_thread(cluster.stop)
        await asyncio.sleep(0.3)  # Several rounds.
        await asyncio.to_thread(cluster.start)
        await q.approve_workflow(run)
        await until_purged(q, run)
    assert "Could not delete" not in caplog.text


@pytest.mark.stores("sqlite")
async def test_purge_leaves_no_row_behind_and_the_file_stops_growing(q, database):
    pages = []
    for lap in range(8):
        payload = {"artifact": True, "text": "x" * 2000}
        await finished(
            q, *await q.dispatch_many(work, [payload] * 150), await q.dispatch(work, idempotency_key=f"{lap}")
        )
        assert await q.purge(0) == 151
        pages += query(database, "PRAGMA page_count")[0]
    assert pages[-1] <= pages[1] * 1.05
    for table in ("runs", "journal", "artifacts", "workflow_dispatch_keys", "lanes"):
        assert query(database, f"SELECT count(*) FROM queuety_{table}") == [(0,)]


@pytest.mark.stores("sqlite")
async def test_purge_drops_definitions_that_have_been_unused_for_a_day(q, database):
    await finished(q, await q.dispatch(CHILD))
    await q.dispatch(GATE)
    query(database, "UPDATE queuety_definitions SET used_at = used_at - 2 * 86400")
    await finished(q, await q.dispatch(CHILD.version("recent")))
    await q.purge(0)
    kept = {row[0] for row in query(database, "SELECT hash FROM queuety_definitions")}
    assert kept == {GATE.definition.hash, CHILD.version("recent").definition.hash}


@pytest.mark.stores("sqlite")
async def test_backup_of_a_live_database_resumes_its_runs(q, tmp_path):
    began = asyncio.Event()

    @handler
    async def interrupted(state):
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        return {"resumed": True}

    run = await q.dispatch(CHILD.then(interrupted))
    await began.wait()
    folder = tmp_path / "it's é?"
    folder.mkdir()
    await q.backup(folder / "copy.db")
    await q.cancel_workflow(run)

    assert os.listdir(folder) == ["copy.db"]
    assert stat.S_IMODE((folder / "copy.db").stat().st_mode) == 0o600
    async with Queuety(folder / "copy.db", create=False) as restored:
        assert await restored.result(run) == {"done": True, "resumed": True}


@pytest.mark.stores("sqlite")
async def test_backup_never_overwrites(q, database, tmp_path):
    (tmp_path / "empty.db").touch()
    for path in (database, tmp_path / "empty.db", tmp_path):
        with pytest.raises(ValueError, match="already exists"):
            await q.backup(path)
    with pytest.raises(ValueError, match="no directory"):
        await q.backup(tmp_path / "missing" / "copy.db")


@pytest.mark.stores("postgres")
async def test_backup_on_postgres_names_pg_dump(q, tmp_path):
    with pytest.raises(ValueError, match="pg_dump"):
        await q.backup(tmp_path / "copy.db")
    assert not os.listdir(tmp_path)


async def test_run_whose_tree_cap_was_purged_cannot_spend_again(database):
    async with MemoryQueuety(database) as q:
        child = Queuety.workflow("child").delay(100).then(work, cost_units=20)
        root = await q.dispatch(q.workflow("root").max_tree_cost_units(10).start_workflows("t", child), {"t": [1]})
        await q.advance(100)
        assert await q.purge(50) == 1
        (failed,) = await stored(q)
        for call in (q.retry_workflow, q.fork_workflow, lambda run: q.rewind_workflow(run, 0)):
            with pytest.raises(WorkflowFinished, match=f"workflow {root}, whose tree cap"):
                await call(failed)


@pytest.mark.parametrize("purges", ["at once", "one by one"])
async def test_cascade_reaches_a_live_descendant_across_purged_runs(database, purges):
    flow = GATE
    for _ in range(5):
        flow = Queuety.workflow("link").delay(10).start_workflows("t", flow, inherit_state=["t"])
    async with MemoryQueuety(database) as q:
        root = await q.dispatch(flow.wait_for_approval(), {"t": [1]})
        for _ in range(5):
            await q.advance(10)
            if purges == "one by one":
                await q.purge(0)
        await q.purge(0)
        _, _, leaf = sorted(await stored(q))
        await q.cancel_workflow(root, cascade=True)
        assert (await q.workflow_status(leaf)).status == "cancelled"
