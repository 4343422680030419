"""`dispatch(connection=)`."""

import asyncio
import contextlib

import asyncpg
import pytest

from queuety_async import Queuety, handler

pytestmark = pytest.mark.stores("postgres", "pgbouncer")

BLOCKED = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


@handler(name="transactions.job")
async def job(state):
    return {"done": True}


@pytest.fixture
async def own(q, connect, schema):
    connection = await connect()
    await connection.execute(f"CREATE TABLE {schema}.orders (run int8)")
    return connection


async def test_run_commits_with_the_callers_row(q, own, schema):
    async with own.transaction():
        run = await q.dispatch(job, connection=own)
        await own.execute(f"INSERT INTO {schema}.orders VALUES ($1)", run)
        assert await q.workflow_status(run) is None
    assert await q.result(run, timeout=30) == {"done": True}
    assert await own.fetchval(f"SELECT run FROM {schema}.orders") == run


async def test_rollback_takes_back_the_run_and_frees_its_key(q, own):
    with contextlib.suppress(ZeroDivisionError):
        async with own.transaction():
            gone = await q.dispatch(job, idempotency_key="order", connection=own)
            assert await q.dispatch(job, idempotency_key="order", connection=own) == gone
            raise ZeroDivisionError
    async with own.transaction():
        run = await q.dispatch(job, idempotency_key="order", connection=own)
    assert run > gone
    assert await q.result(run, timeout=30) == {"done": True}
    assert await q.workflow_status(gone) is None


async def test_connection_outside_a_transaction_commits_at_once(q, own):
    runs = await q.dispatch_many(job, [{}, {}], connection=own)
    assert [await q.result(run, timeout=30) for run in runs] == [{"done": True}] * 2


async def test_open_transaction_holds_up_neither_its_workflow_nor_the_queues(q, own, connect):
    other = await connect()
    async with own.transaction(), other.transaction():
        held = [await q.dispatch(job, connection=connection) for connection in (own, other)]
        await q.queues.pause("another")
        assert await q.result(await q.dispatch(job), timeout=30) == {"done": True}
    assert [await q.result(run, timeout=30) for run in held] == [{"done": True}] * 2


@pytest.mark.parametrize("option", ["idempotency_key", "unique"])
async def test_losing_a_race_for_a_key_gives_the_winners_id_and_spoils_nothing(q, own, connect, schema, until, option):
    other, options = await connect(), {option: "once", "delay": 3600}
    async with other.transaction():
        await other.execute(f"INSERT INTO {schema}.orders VALUES (0)")
        async with own.transaction():
            winner = await q.dispatch(job, connection=own, **options)
            loser = asyncio.create_task(q.dispatch(job, connection=other, **options))
            plain = asyncio.create_task(q.dispatch(job, **options))
            await until(BLOCKED)
        assert await loser == winner
    assert await plain == winner
    assert await own.fetchval(f"SELECT count(*) FROM {schema}.orders") == 1
    assert len(await q.list_workflows()) == 1


async def test_callers_settings_are_left_alone(q, own):
    settings = "SELECT name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql%' ORDER BY name"
    async with own.transaction(isolation="repeatable_read"):
        await own.execute("SET LOCAL synchronous_commit = off; SET LOCAL search_path = pg_catalog")
        before = await own.fetch(settings)
        await q.dispatch(job, connection=own)
        assert await own.fetch(settings) == before


async def test_handler_starts_a_child_in_its_own_transaction(q, own):
    @handler
    async def parent():
        async with own.transaction():
            return {"child": await Queuety.dispatch(job, connection=own)}

    run = await q.dispatch(parent)
    child = (await q.result(run, timeout=30))["child"]
    await q.result(child, timeout=30)
    assert (await q.workflow_status(child)).parent_workflow_id == run


async def test_pooled_connection_is_taken_and_the_pool_itself_refused(q, database):
    async with asyncpg.create_pool(database.partition("?")[0], min_size=1, statement_cache_size=0) as pool:
        with pytest.raises(TypeError, match="pool.acquire"):
            await q.dispatch(job, connection=pool)
        async with pool.acquire() as connection, connection.transaction():
            run = await q.dispatch(job, connection=connection)
    assert await q.result(run, timeout=30) == {"done": True}
