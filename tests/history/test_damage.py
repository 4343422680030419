"""Stored data that cannot be read costs one run, or one record, and nothing else."""

import asyncio
import contextlib
import sqlite3
from urllib.parse import parse_qs, urlsplit

import asyncpg
import pytest

from queuety_async import DamagedData, Queuety, WorkflowCancelled, WorkflowFailed, handler

HEAD = "UPDATE queuety_runs SET head = {} WHERE id = RUN"
ORIGIN = "UPDATE queuety_runs SET origin = {} WHERE id = RUN"
ENTRY = "UPDATE queuety_journal SET events = {} WHERE run = RUN AND seq = 1"
DEFINITION = "queuety_definitions {} WHERE hash = (SELECT definition FROM queuety_runs WHERE id = RUN)"
NOT_UTF8 = "CAST(x'5bff5d' AS TEXT)"
DAMAGE = {
    "header": HEAD.format("'garbage'"),
    "header shape": HEAD.format("'[1, 2]'"),
    "origin": ORIGIN.format("'\"abc\"'"),
    "journal": ENTRY.format("'[[1]]'"),
    "no entry": "DELETE FROM queuety_journal WHERE run = RUN AND seq = 1",
    "definition": "UPDATE " + DEFINITION.format("SET body = '{}'"),
    "no definition": "DELETE FROM " + DEFINITION.format(""),
}
BYTES = {"header": HEAD, "origin": ORIGIN, "journal": ENTRY}


@handler(name="damage.work")
async def work(state):
    return {"done": True}


@handler(name="damage.alone", concurrency_limit=1)
async def alone(state):
    if state.get("hang"):
        await asyncio.Event().wait()


@pytest.fixture
def sql(database, store):
    async def run(statement, run_id=0):
        statement = statement.replace("RUN", str(run_id))
        if store == "sqlite":
            with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as connection:
                return connection.execute(statement).fetchall()
        url = urlsplit(database)
        path = {"search_path": parse_qs(url.query)["schema"][0]}
        connection = await asyncpg.connect(url._replace(query="").geturl(), server_settings=path)
        try:
            return [*map(tuple, await connection.fetch(statement))]
        finally:
            await connection.close()

    return run


async def set_aside(sql, run):
    async with asyncio.timeout(30):
        while await sql("SELECT 1 FROM queuety_lanes WHERE run = RUN", run):
            await asyncio.sleep(0.02)


async def check_only_one_run_is_lost(database, sql, caplog, statement):
    async with Queuety(database, worker=False) as client:
        bad = await client.dispatch(client.workflow("bad").must_complete_within(3600).then(work), unique="only")
        good = [await client.dispatch(work) for _ in range(5)]
    await sql(statement, bad)
    async with Queuety(database, concurrency=1) as q:
        for run in [*good, await q.dispatch(q.workflow("timed").delay(0.01).then(work))]:
            assert await q.result(run, timeout=30) == {"done": True}
        await set_aside(sql, bad)
        assert f"Workflow {bad} is damaged" in caplog.text
        listed = [(await q.list_workflows(brief=brief))[-1] for brief in (True, False)]
        for info in (*listed, await q.workflow_status(bad), (await q.workflow_outline(bad)).info):
            assert (info.workflow_id, info.name, info.status) == (bad, "bad", "running")
            assert "is damaged" in info.stalled_reason
        for call in (q.pause_workflow, q.workflow_timeline, q.fork_workflow, lambda run: q.signal(run, "go")):
            with pytest.raises(DamagedData, match=f"Workflow {bad} is damaged"):
                await call(bad)
        await q.queues.stats()
        assert await q.purge(0) == 6
        assert await sql("SELECT version FROM queuety_runs") == [(1,)]

        waiting = asyncio.create_task(q.result(bad, timeout=30))
        await q.cancel_workflow(bad)
        with pytest.raises(WorkflowCancelled):
            await waiting
        assert (await q.workflow_status(bad)).status == "cancelled"
        assert await q.purge(0) == 1
        assert await q.dispatch(work, unique="only") != bad
    assert await sql("SELECT name FROM queuety_records WHERE name = 'damaged'") == []


@pytest.mark.parametrize("kind", DAMAGE)
async def test_damaged_run_is_set_aside_shown_cancelled_and_purged(database, sql, caplog, kind):
    await check_only_one_run_is_lost(database, sql, caplog, DAMAGE[kind])


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("kind", BYTES)
async def test_text_that_is_not_utf8_is_damage_too(database, sql, caplog, kind):
    await check_only_one_run_is_lost(database, sql, caplog, BYTES[kind].format(NOT_UTF8))


async def test_damaged_run_with_a_due_timer_holds_up_no_other_timer(database, sql):
    async with Queuety(database, worker=False) as client:
        bad, good = [await client.dispatch(work, delay=delay) for delay in (0.01, 0.2)]
    await sql(DAMAGE["header"], bad)
    async with Queuety(database) as q:
        await q.result(good, timeout=30)
        await set_aside(sql, bad)


@pytest.mark.parametrize("kind", ["header", "journal", "origin"])
async def test_cancel_releases_the_parent_and_early_and_late_waiters(database, sql, kind):
    async with Queuety(database, worker=False) as client:
        child = client.workflow("child").wait_for_signal("never")
        parent = await client.dispatch(client.workflow("parent").max_tree_cost_units(9).run_workflow(child))
        bad = (await client.list_workflows(name="child"))[0].workflow_id
        waiter = client.workflow("waiter").wait_for_workflows([bad])
        early = await client.dispatch(waiter)
    await sql(DAMAGE[kind], bad)
    async with Queuety(database) as q:
        late = await q.dispatch(waiter)
        await q.cancel_workflow(bad)
        for run in (parent, early, late):
            with pytest.raises(WorkflowFailed, match=f"workflow {bad} is cancelled"):
                await q.result(run, timeout=30)
        assert await q.purge(0) == 4


async def test_children_of_a_damaged_run_go_on_and_a_cascade_reaches_them(database, sql):
    async with Queuety(database, worker=False) as client:
        child = client.workflow("child").wait_for_signal("go").then(work)
        bad = await client.dispatch(client.workflow("w").start_agents("n", child).wait_for_agents(), {"n": [1, 2]})
        first, second = [info.workflow_id for info in await client.list_workflows(name="child")]
    await sql(DAMAGE["journal"], bad)
    async with Queuety(database) as q:
        await q.signal(first, "go")
        assert (await q.result(first, timeout=30))["done"]
        await q.cancel_workflow(bad, cascade=True)
        assert (await q.workflow_status(second)).status == "cancelled"


async def test_tree_cap_of_a_damaged_run_is_not_lifted(database, sql):
    async with Queuety(database, worker=False) as client:
        child = client.workflow("child").wait_for_signal("go").then(work)
        flow = client.workflow("w").max_tree_cost_units(5).start_agents("n", child).wait_for_agents()
        bad = await client.dispatch(flow, {"n": [1]})
        run = (await client.list_workflows(name="child"))[0].workflow_id
    await sql(DAMAGE["journal"], bad)
    async with Queuety(database) as q:
        await q.cancel_workflow(bad)
        assert await q.purge(0) == 0
        await q.signal(run, "go")
        with pytest.raises(WorkflowFailed, match="max_tree_cost_units"):
            await q.result(run, timeout=30)


async def test_restored_run_goes_on_when_a_worker_starts(database, sql):
    async with Queuety(database, worker=False) as client:
        bad = await client.dispatch(work)
    ((head,),) = await sql("SELECT head FROM queuety_runs")
    await sql(DAMAGE["header"], bad)
    async with Queuety(database) as q:
        await set_aside(sql, bad)
        waiter = await q.dispatch(q.workflow("waiter").wait_for_workflows([bad]))
    await sql(HEAD.format(f"'{head}'"), bad)
    async with Queuety(database) as q:
        await q.result(waiter, timeout=30)
        assert [info.stalled_reason for info in await q.list_workflows(brief=True)] == [None, None]


async def test_damaged_result_is_not_handed_out_or_purged(database, sql):
    async with Queuety(database) as q:
        bad = await q.dispatch(work)
        await q.result(bad)
    await sql(DAMAGE["journal"], bad)
    async with Queuety(database) as q:
        for reading in (q.result(bad), q.workflow_timeline(bad), anext(q.stream(bad))):
            with pytest.raises(DamagedData):
                await reading
        assert "is damaged" in (await q.recent_events(bad)).damage
        assert await q.purge(0) == 0
        await q.cancel_workflow(bad)
        assert await q.purge(0) == 1


HANGING = """
import asyncio, sys
from queuety_async import Queuety, handler

@handler(name="damage.alone", concurrency_limit=1)
async def alone(state):
    print("started", flush=True)
    await asyncio.Event().wait()

async def main():
    async with Queuety(sys.argv[1], lease=1) as q:
        await q.result(await q.dispatch(alone))

asyncio.run(main())
"""


async def test_damaged_run_of_a_dead_worker_gives_up_its_place_in_a_limit(database, sql, spawn):
    child = await spawn(HANGING, database)
    await child.expect("started")
    await child.kill()
    await sql("UPDATE queuety_runs SET head = 'garbage'")
    async with Queuety(database) as q:
        await q.result(await q.dispatch(alone), timeout=30)


@pytest.mark.parametrize("value", ["garbage", "[1]"])
async def test_damaged_records_are_kept_aside_and_count_as_absent(database, sql, caplog, value):
    async with Queuety(database, worker=False) as client:
        for name in ("bad", "good"):
            await client.schedules.add(name, work, every=3600)
    await sql(f"UPDATE queuety_records SET value = '{value}', due = 1 WHERE name = 'schedule:bad'")
    for name in ("limit:running:handler:damage.alone", "unique:once", "worker:gone", "policy"):
        await sql(f"INSERT INTO queuety_records VALUES ('{name}', 1, '{value}', NULL, NULL)")
    async with Queuety(database) as q:
        await q.result(await q.dispatch(alone, unique="once"), timeout=30)
        assert [schedule.name for schedule in await q.schedules.list()] == ["good"]
        assert len(await q.workers()) == 1
        await q.schedules.add("bad", work, every=3600)
        assert len(await q.schedules.list()) == 2
    assert "'schedule:bad' is damaged" in caplog.text
    assert value in (await sql("SELECT value FROM queuety_records WHERE name = 'damaged:schedule:bad'"))[0][0]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("table", ["sqlite_master", "queuety_runs"])
async def test_damaged_file_is_called_damaged(database, sql, table):
    async with Queuety(database) as q:
        await q.result(await q.dispatch(work))
    pages = dict(await sql("SELECT name, rootpage FROM sqlite_master"))
    with open(database, "r+b") as file:
        file.seek((pages[table] - 1) * 4096 if table in pages else 100)
        file.write(b"\xff" * 500)
    with pytest.raises(DamagedData, match="is damaged"):
        async with Queuety(database, worker=False) as q:
            await q.list_workflows()


@contextlib.asynccontextmanager
async def damaged_for_a_while(sql, run):
    ((head,),) = await sql("SELECT head FROM queuety_runs WHERE id = RUN", run)
    await sql(DAMAGE["header"], run)
    yield
    await sql(HEAD.format(f"'{head}'"), run)


async def test_restored_run_hears_what_its_children_did_meanwhile(database, sql):
    child = Queuety.workflow("child").wait_for_signal("go")
    parent = Queuety.workflow("parent").max_tree_cost_units(5).start_agents("kids", child).wait_for_agent_group()
    async with Queuety(database, worker=False) as client:
        run = await client.dispatch(parent, {"kids": [{}]})
        (kid,) = (await client.workflow_status(run)).state["agent_workflow_ids"]
    async with damaged_for_a_while(sql, run), Queuety(database, worker=False) as client:
        await client.signal(kid, "go")

    async with Queuety(database) as q:
        await q.result(run, timeout=10)
        assert await q.purge(0) == 2


async def test_run_that_was_cancelled_while_damaged_is_purged_once_its_tree_has_ended(database, sql):
    child = Queuety.workflow("child").wait_for_signal("go")
    parent = Queuety.workflow("parent").max_tree_cost_units(5).start_agents("kids", child).wait_for_signal("go")
    async with Queuety(database, worker=False) as client:
        run = await client.dispatch(parent, {"kids": [{}]})
        (kid,) = (await client.workflow_status(run)).state["agent_workflow_ids"]
    ((origin,),) = await sql("SELECT origin FROM queuety_runs WHERE id = RUN", run)
    await sql(DAMAGE["origin"], run)
    async with Queuety(database, worker=False) as client:
        await client.cancel_workflow(run)
        await client.signal(kid, "go")
    await sql(ORIGIN.format(f"'{origin}'"), run)

    async with Queuety(database) as q, asyncio.timeout(10):
        while await q.list_workflows():
            await q.purge(0)


@pytest.mark.parametrize("middle", ["purged", "damaged"])
async def test_tree_stops_counting_a_cancelled_grandchild_that_has_lost_its_origin(database, sql, middle):
    leaf = Queuety.workflow("leaf").wait_for_signal("go")
    child = Queuety.workflow("child").start_agents("kids", leaf)
    async with Queuety(database, worker=False) as client:
        root = Queuety.workflow("root").max_tree_cost_units(5).start_agents("kids", child)
        await client.dispatch(root, {"kids": [{"kids": [{}]}]})
        ids = {run.name: run.workflow_id for run in await client.list_workflows()}
        await (client.purge(0) if middle == "purged" else sql(DAMAGE["origin"], ids["child"]))
    await sql(DAMAGE["origin"], ids["leaf"])
    async with Queuety(database, worker=False) as client:
        await client.cancel_workflow(ids["leaf"])
        await client.purge(0)
        assert "root" not in [run.name for run in await client.list_workflows()]


async def test_cancelling_a_damaged_child_frees_what_it_held_of_the_tree_cap(database, sql):
    child = Queuety.workflow("child").then(alone, cost_units=5)
    parent = Queuety.workflow("parent").max_tree_cost_units(5).start_agents("kids", child).wait_for_signal("go")
    async with Queuety(database, shutdown_grace=0) as worker:
        run = await worker.dispatch(parent.then(work), {"kids": [{"hang": True}]})
        (kid,) = (await worker.workflow_status(run)).state["agent_workflow_ids"]
        await sql(DAMAGE["header"], kid)
        async with Queuety(database, worker=False) as client:
            await client.cancel_workflow(kid)
            await client.signal(run, "go")

        assert (await worker.result(run, timeout=10))["done"]


@pytest.mark.parametrize("part", ["header", "origin"])
async def test_cancelling_a_damaged_run_settles_what_it_held_of_a_named_budget(database, sql, part):
    holding = asyncio.Semaphore(0)

    @handler(cost_units=3)
    async def hold(state, ctx):
        async with ctx.reserve(10):
            holding.release()
            await asyncio.Event().wait()

    async with Queuety(database, shutdown_grace=0) as worker, Queuety(database, worker=False) as client:
        await worker.budgets.set("acme", 100)
        bad, _ = await worker.dispatch_many(hold, [{}, {}], budgets=["acme"])
        await asyncio.gather(holding.acquire(), holding.acquire())
        await sql(DAMAGE[part], bad)
        await client.cancel_workflow(bad)
        budget, (row,) = await client.budgets.get("acme"), await client.usage()
        assert (budget.reserved, budget.spent, row.estimated) == (13, 10, 10)


async def test_attempt_that_ends_while_its_run_is_damaged_is_reported_once_it_is_restored(database, sql):
    began, go_on = asyncio.Event(), asyncio.Event()

    @handler
    async def slow():
        began.set()
        await go_on.wait()
        return {"done": True}

    async with Queuety(database, concurrency=1) as q, Queuety(database, worker=False) as client:
        run = await q.dispatch(slow)
        await began.wait()
        await client.signal(run, "noise")
        async with damaged_for_a_while(sql, run):
            q._engine.cache.runs.pop(run)
            go_on.set()
            await q.result(await q.dispatch(work), timeout=10)

        assert await client.result(run, timeout=10) == {"done": True}
