"""`dispatch(connection=)` from SQLAlchemy, and with a connection that leads elsewhere."""

import asyncpg
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import Queuety, handler

pytestmark = pytest.mark.stores("postgres")


@handler(name="sqlalchemy.job")
async def job():
    return {"done": True}


@pytest.fixture
async def engine(database):
    engine = create_async_engine(database.partition("?")[0].replace("postgresql", "postgresql+asyncpg"))
    yield engine
    await engine.dispose()


@pytest.mark.parametrize("opening", [AsyncSession, lambda engine: engine.connect()], ids=["session", "connection"])
async def test_run_follows_the_transaction_even_as_its_first_statement(q, engine, opening):
    async with opening(engine) as own:
        await q.dispatch(job, connection=own)
        await own.rollback()
        kept = await q.dispatch(job, connection=own)
        savepoint = await own.begin_nested()
        await q.dispatch_many(job, [{}, {}], connection=own)
        await savepoint.rollback()
        assert await q.list_workflows() == []
        await own.commit()
    assert await q.result(kept, timeout=30) == {"done": True}
    assert [info.workflow_id for info in await q.list_workflows()] == [kept]


async def test_drivers_connection_is_refused_until_sqlalchemy_has_begun(q, engine, connect):
    async with AsyncSession(engine) as session:
        driver = (await (await session.connection()).get_raw_connection()).driver_connection
        with pytest.raises(ValueError, match="Pass the AsyncSession"):
            await q.dispatch(job, connection=driver)
        unrelated = await q.dispatch(job, connection=await connect())
        await session.execute(text("SELECT 1"))
        await q.dispatch(job, connection=driver)
        await session.rollback()
    assert [info.workflow_id for info in await q.list_workflows()] == [unrelated]


async def test_connection_to_another_database_is_refused(q, cluster, schema):
    elsewhere = cluster.new_database()
    async with Queuety(f"{elsewhere}?schema={schema}", worker=False) as other:
        connection = await asyncpg.connect(elsewhere)
        try:
            with pytest.raises(ValueError, match="another database"):
                await q.dispatch(job, connection=connection)
        finally:
            await connection.close()
        assert await other.list_workflows() == []
