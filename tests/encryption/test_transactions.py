"""Encryption of what is written through a caller's own connection."""

import asyncio
import contextlib
import sqlite3

import asyncpg
import pytest

from queuety_async import MissingKey, Queuety, handler
from support.keys import NEW, OLD

MARKER = "zq7secret"
HELD = Queuety.workflow("held").wait_for_signal("go", result_key="heard")


@contextlib.asynccontextmanager
async def transaction(database):
    if database.startswith("postgresql"):
        connection = await asyncpg.connect(database.partition("?")[0])
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(connection.close)
            await stack.enter_async_context(connection.transaction())
            yield connection
    else:
        with contextlib.closing(sqlite3.connect(database, check_same_thread=False)) as connection, connection:
            yield connection


def client(database, *keys):
    return Queuety(database, worker=False, encryption_keys=keys or None)


async def test_a_run_and_a_signal_are_encrypted_and_rotated_before_any_worker_has_seen_them(database, found):
    async with client(database, OLD) as q, transaction(database) as connection:
        run = await q.dispatch(HELD, {"who": MARKER}, unique=True, connection=connection)
        await q.signal(run, "go", MARKER, connection=connection)
    assert await found(MARKER) == set()
    async with client(database) as keyless, transaction(database) as connection:
        with pytest.raises(MissingKey):
            await keyless.dispatch(HELD, connection=connection)
    async with client(database, NEW, OLD) as q:
        await q.reencrypt()
    async with Queuety(database, encryption_keys=[NEW]) as q:
        assert await q.result(run, timeout=10) == {"who": MARKER, "heard": MARKER}


@handler(name="transactions.enqueue")
async def enqueue(state, ctx):
    async with transaction(ctx.deps) as connection:
        return {"child": await Queuety.dispatch(HELD, {"pin": 1234}, connection=connection)}


async def test_the_key_that_a_handlers_dispatch_is_given_is_no_plain_digest_of_its_payload(database):
    async with Queuety(database, deps=database, encryption_keys=[NEW]) as q:
        children = [(await q.result(await q.dispatch(enqueue)))["child"] for _ in range(2)]
        keys = [(await q.workflow_status(child)).idempotency_key for child in children]
    assert len({key.split("-")[-2] for key in keys}) == 2


@pytest.mark.stores("postgres")
async def test_an_open_transaction_that_is_the_first_with_a_key_holds_up_no_run(database):
    async with client(database, NEW) as web, transaction(database) as connection:
        await web.dispatch(HELD, connection=connection)
        async with client(database, NEW) as q, asyncio.timeout(5):
            await q.dispatch(HELD)


@pytest.mark.stores("postgres")
async def test_reencrypt_waits_for_an_open_transaction_that_wrote_with_the_old_key(database):
    async with client(database, OLD, NEW) as web, client(database, NEW, OLD) as q:
        async with transaction(database) as connection:
            run = await web.dispatch(HELD, {"n": 1}, connection=connection)
            rewriting = asyncio.create_task(q.reencrypt())
            assert not (await asyncio.wait([rewriting], timeout=0.3))[0]
        assert await rewriting == 1
    async with client(database, NEW) as q:
        assert (await q.workflow_status(run)).state == {"n": 1}
