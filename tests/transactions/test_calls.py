"""What a call in the caller's transaction does beside other runs, whatever the library."""

import asyncio
import os
import sqlite3
import threading
from contextlib import closing

import pytest
from sqlalchemy import event, text
from sqlalchemy.orm import Session

from queuety_async import (
    KeyConflict,
    Queuety,
    StoreUnavailable,
    SyncQueuety,
    UnknownBudget,
    WorkflowCancelled,
    handler,
    task,
)
from queuety_async.testing import FakeQueuety, MemoryQueuety
from support.connections import engine_of, orders_table

LISTENER = Queuety.workflow("calls.listener").wait_for_signal("go")


@task(cost_units=1)
async def ship(order: int) -> int:
    return order


async def test_keys_names_and_budgets_work_as_without_a_connection(q, connect):
    own = await connect()
    await q.budgets.set("tenant:*", 10)
    async with own.transaction():
        shipping = ship.options(
            connection=own.connection, budgets=["tenant:acme"], idempotency_key="order", tags={"tenant": "acme"}
        )
        run = await shipping.dispatch(1)
        assert await shipping.dispatch(1) == run
        with pytest.raises(KeyConflict):
            await shipping.dispatch(2)
        with pytest.raises(UnknownBudget):
            await own.call("dispatch", ship.prepare(3), budgets=["nobody"])
        named = await own.call("dispatch", LISTENER, unique="one")
    async with own.transaction():
        assert await own.call("dispatch", LISTENER, unique="one", idempotency_key="second") == named
    assert await run.result(30) == 1
    assert len(await q.list_workflows(tags={"tenant": "acme"})) == 1
    assert (await q.budgets.get("tenant:acme")).spent == 1
    assert await q.dispatch(LISTENER, idempotency_key="second") == named


async def test_signals_arrive_in_order_also_at_a_run_of_the_same_transaction(q, connect):
    flow = Queuety.workflow("calls.three")
    for key in "abc":
        flow = flow.wait_for_signal("go", result_key=key, name=key)
    own = await connect()
    async with own.transaction():
        run = q.get_run(await own.call("dispatch", flow))
        for number in (1, 1, 2, 3):
            await run.signal("go", number, idempotency_key=str(number), connection=own.connection)
    assert await run.result(30) == {"a": 1, "b": 2, "c": 3}


async def test_signal_that_is_refused_after_the_commit_is_logged(q, connect, caplog):
    own, ended, waiting = await connect(), await q.dispatch(LISTENER), await q.dispatch(LISTENER)
    await q.cancel_workflow(ended)
    async with own.transaction():
        for run in (ended, 999, waiting):
            await own.call("signal", run, "go")
    await q.result(waiting, timeout=30)
    assert [message.rpartition(" ")[2] for message in caplog.messages] == ["WorkflowFinished.", "WorkflowNotFound."]


@pytest.mark.stores("postgres", "pgbouncer")
async def test_open_transaction_holds_up_no_run_that_it_refers_to(q, connect):
    own = await connect()
    await q.budgets.set("shared", 10)
    signalled, awaited, named = [await q.dispatch(LISTENER, unique=name) for name in "abc"]
    async with own.transaction():
        await own.call("signal", signalled, "go")
        later = await own.call("dispatch", ship.prepare(1), after=awaited, budgets=["shared"])
        calls = [ship.options(budgets=["shared"]).prepare(2), ship.options(idempotency_key="k").prepare(3)]
        others = await own.call("dispatch_many", calls)
        assert await own.call("dispatch", LISTENER, unique="c", idempotency_key="c") == named
        async with asyncio.timeout(20):
            for run in (signalled, awaited, named):
                await q.signal(run, "go")
                await q.result(run)
            assert await (await ship.options(budgets=["shared"]).dispatch(4)).result() == 4
    assert [await q.get_run(run).result(30) for run in (later, *others)] == [1, 2, 3]


@pytest.mark.stores("postgres", "pgbouncer")
async def test_dispatch_of_a_key_that_an_open_transaction_holds_waits_by_itself(q, connect):
    own, same = await connect(), ({"idempotency_key": "order"}, {"unique": "order"})
    async with own.transaction():
        held = [await own.call("dispatch", LISTENER, **options) for options in same]
        waiting = asyncio.gather(*(q.dispatch(LISTENER, **options) for options in same))
        for order in range(3):
            assert await (await ship.options(idempotency_key=str(order)).dispatch(order)).result(30) == order
        assert not waiting.done()
    assert await waiting == held


@pytest.mark.stores("postgres")
async def test_handlers_transaction_holds_up_not_even_its_own_run(q, connect):
    own = await connect()

    @handler
    async def parent(ctx):
        async with own.transaction():
            child = await own.call("dispatch", ship.prepare(1))
            await ctx.emit("still writable")
        return {"child": child}

    child = (await q.result(await q.dispatch(parent), timeout=30))["child"]
    assert await q.get_run(child).result(30) == 1


async def test_plain_def_that_starts_again_repeats_no_call_and_keeps_its_children(q, database, store):
    engine, seen = engine_of(database, "pysqlite" if store == "sqlite" else "psycopg"), []
    listener = await q.dispatch(Queuety.workflow("calls.deaf").wait_for_signal("other"))

    @handler(backoff=0)
    def parent(ctx):
        with Session(engine) as session, session.begin():
            seen.append(Queuety.dispatch_many(LISTENER, [{}, {}], connection=session))
            Queuety.signal(listener, "go", connection=session)
        if ctx.attempt == 1:
            raise OSError("after the commit")

    run = await q.dispatch(Queuety.workflow("calls.parent").then(parent).wait_for_signal("go").max_tree_cost_units(5))
    await q.wait_for_status(run, "waiting_for_signal", timeout=30)
    engine.dispose()
    assert seen[0] == seen[1] and len({*seen[0]}) == 2
    await q.cancel_workflow(run, cascade=True)
    for child in seen[0]:
        with pytest.raises(WorkflowCancelled):
            await q.result(child, timeout=30)
    assert [event.kind for event in await q.workflow_timeline(listener)].count("signal") == 1


@pytest.mark.stores("sqlite")
async def test_unsupported_connection_is_refused_by_name(q, database):
    with pytest.raises(TypeError, match="not sqlalchemy.engine.base.Engine"):
        await q.dispatch(LISTENER, connection=engine_of(database, "pysqlite"))
    with pytest.raises(TypeError, match="not str"):
        await q.signal(1, "go", connection=database)
    assert await q.list_workflows() == []


@pytest.mark.stores("postgres")
async def test_failed_transaction_and_the_other_kind_of_database_are_refused(q, connect, tmp_path):
    own = await connect("psycopg")
    with pytest.raises(Exception, match="division by zero"):
        await own.execute("SELECT 1 / 0")
    with pytest.raises(ValueError, match="Roll it back"):
        await own.call("dispatch", LISTENER)
    with pytest.raises(ValueError, match="another database, a SQLite file"):
        await (await connect("sqlite3", str(tmp_path / "app.db"))).call("dispatch", LISTENER)
    async with Queuety(tmp_path / "app.db") as local:
        with pytest.raises(ValueError, match="on a PostgreSQL server"):
            await local.dispatch(LISTENER, connection=own.connection)


@pytest.mark.stores("sqlite")
async def test_call_does_not_wait_for_the_writer_that_waits_for_the_caller(q, connect):
    own = await connect()
    async with own.transaction(commit=False):
        await own.order()
        plain = asyncio.create_task(q.dispatch(ship.prepare(1)))
        lost = [await own.call("dispatch", ship.prepare(2)) for _ in range(5)]
        assert not plain.done()
    assert await plain not in lost


@pytest.mark.stores("sqlite")
async def test_callers_that_dispatch_without_pause_do_not_starve_the_writer(q, database, caplog):
    done, ids = threading.Event(), []

    def view():
        with closing(sqlite3.connect(database, timeout=30)) as own:
            while not done.wait(0.005):
                with own:
                    ids.append(SyncQueuety(q).dispatch(LISTENER, connection=own))

    views = asyncio.gather(*(asyncio.to_thread(view) for _ in range(2)))
    try:
        while len(ids) < 80:
            ids.append(await q.dispatch(LISTENER))
    finally:
        done.set()
        await views
    assert len({*ids}) == len(ids)
    assert "keeps holding rows" not in caplog.text


@pytest.mark.stores("sqlite")
async def test_transaction_that_has_read_stale_rows_is_told_how_to_begin(q, connect):
    own = await connect("sqlite3")
    await own.execute("BEGIN")
    await own.execute("SELECT * FROM orders")
    await q.dispatch(LISTENER)
    with pytest.raises(StoreUnavailable, match="BEGIN IMMEDIATE"):
        await own.call("dispatch", LISTENER)


@pytest.mark.stores("sqlite")
async def test_callers_leave_checkpoints_to_the_runtime_which_makes_them_while_idle(database, monkeypatch):
    monkeypatch.setattr("queuety_async.store.sqlite.borrowing._WAL_RESET_BUG", True)
    monkeypatch.setattr("queuety_async.store.sqlite.setup.WAL_LIMIT", 5_000_000)
    async with Queuety(database, worker=False) as idle, asyncio.timeout(20):
        with closing(sqlite3.connect(database, isolation_level=None)) as own:
            await idle.dispatch(LISTENER, connection=own)
            assert own.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
            own.execute("CREATE TABLE big AS SELECT zeroblob(6000000)")
            while os.path.getsize(database) < 6_000_000:
                await asyncio.sleep(0.02)


async def test_runtimes_for_tests_take_any_connection_and_commit_at_once():
    async with MemoryQueuety() as q:
        run = await q.dispatch(LISTENER, connection=object())
        await q.signal(run, "go", connection=object())
        await q.result(run)
    async with FakeQueuety() as fake:
        await ship.options(connection=object()).dispatch(1)
        fake.assert_dispatched(ship, {"order": 1})


async def test_blocking_client_opens_inside_the_transaction_and_runs_its_statements_on_the_callers_thread(
    q, database, store, connect, orders
):
    engine = engine_of(database, "pysqlite" if store == "sqlite" else "psycopg")
    asynchronous = (await connect()).connection

    def view():
        with SyncQueuety(database) as client, Session(engine) as session:
            threads = set()
            event.listen(engine, "before_cursor_execute", lambda *_: threads.add(threading.get_ident()))
            shipping = ship.options(queuety=client, connection=session)
            session.execute(text(f"INSERT INTO {orders_table(database)} VALUES (1)"))
            shipping.dispatch_sync(1)
            session.rollback()
            run, listener = shipping.dispatch_sync(2), client.dispatch(LISTENER, connection=session)
            client.get_run(listener).signal("go", connection=session)
            session.commit()
            assert threads == {threading.get_ident()}
            with pytest.raises(TypeError, match="Await the call on a Queuety"):
                client.dispatch(LISTENER, connection=asynchronous)
            return run.result(30), client.result(listener, timeout=30)

    assert await asyncio.to_thread(view) == (2, {})
    engine.dispose()
    assert (len(await q.list_workflows()), orders()) == (2, [])
