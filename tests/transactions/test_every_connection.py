"""`connection=` with each library that it takes."""

import asyncio
import sys

import pytest

from queuety_async import Queuety, handler
from support.connections import KINDS

LISTENER = Queuety.workflow("transactions.listener").wait_for_signal("paid")


@handler(name="connections.job")
async def job(state):
    return {"done": True}


async def stored(q):
    return sorted(info.workflow_id for info in await q.list_workflows(name="connections.job"))


async def each_kind(connect, store):
    for kind in KINDS[store]:
        print(kind)  # Shown beside a failure.
        yield await connect(kind)


async def test_order_and_run_are_both_there_or_both_gone(q, store, connect, orders):
    given = []
    async for own in each_kind(connect, store):
        async with own.transaction(commit=False):
            given.append(await own.call("dispatch", job, idempotency_key=own.kind))
            await own.order(given[-1])
        async with own.transaction():
            given.append(kept := await own.call("dispatch", job, {"text": "100% $1 'é\\"}, idempotency_key=own.kind))
            await own.order(kept)
            async with own.transaction(commit=False):
                given += await own.call("dispatch_many", job, [{}, {}])
                await own.order(given[-1])
            assert await q.workflow_status(kept) is None
        assert await q.result(kept, timeout=30) == {"text": "100% $1 'é\\", "done": True}
        async with own.transaction():  # With no statement of the application's.
            given.append(alone := await own.call("dispatch", job))
        async with own.transaction():
            await own.order(alone)
        assert await stored(q) == orders()
    assert len(orders()) == 2 * len(KINDS[store])
    assert given == sorted({*given})


async def test_calls_gathered_on_one_connection_take_turns(q, store, connect):
    given = set()
    for kind in KINDS[store]:
        if ("async" in kind or "aio" in kind) and "scoped" not in kind:  # A scoped session is another in each task.
            own = await connect(kind)
            async with own.transaction():
                calls = [own.call("dispatch", job, idempotency_key=f"{kind} {n}") for n in (1, 1, 2)]
                first, again, other = await asyncio.gather(*calls)
            assert first == again != other
            given |= {first, other}
    assert await stored(q) == sorted(given) != []


async def test_signal_follows_the_transaction(q, store, connect):
    async for own in each_kind(connect, store):
        run = await q.dispatch(LISTENER)
        async with own.transaction(commit=False):
            await own.call("signal", run, "paid", {"by": "a rollback"})
        async with own.transaction():
            await own.order()
            async with own.transaction(commit=False):
                await own.call("signal", run, "paid", {"by": "a savepoint"})
            await own.call("signal", run, "paid", {"by": "card"})
            assert (await q.workflow_status(run)).status == "waiting_for_signal"
        assert await q.result(run, timeout=30) == {"by": "card"}


async def test_connection_to_another_database_is_refused(q, store, connect, request, tmp_path):
    other = request.getfixturevalue("cluster").new_database() if store == "postgres" else str(tmp_path / "other.db")
    async with Queuety(other, worker=False) as theirs:
        for kind in KINDS[store]:
            own = await connect(kind, other)
            async with own.transaction():
                with pytest.raises(ValueError, match=r"another database, '(test_|.*other\.db)"):
                    await own.call("dispatch", job)
        assert await theirs.list_workflows() == await q.list_workflows() == []


KILLED = """
    import asyncio, contextlib, os, signal, sys
    from queuety_async import Queuety
    from support.connections import Own, is_postgres
    import django.db.backends.postgresql.base, django.db.backends.sqlite3.base, queuety_async.store.postgres
    import sqlalchemy.dialects.postgresql, sqlalchemy.dialects.sqlite

    async def main(kinds):
        async with Queuety(sys.argv[1], worker=False) as q, contextlib.AsyncExitStack() as stack:
            for kind in kinds:
                own = await stack.enter_async_context(Own(kind, sys.argv[1], q))
                await own.begin()
                await own.order(run := await own.call("dispatch", "connections.job"))
                await own.call("signal", int(sys.argv[2]), "paid", {"by": "the dead"})
                print(run)
            os.kill(os.getpid(), signal.SIGKILL)

    # SQLite has one open transaction at a time.
    for kinds in [sys.argv[3:]] if is_postgres(sys.argv[1]) else [[kind] for kind in sys.argv[3:]]:
        if not os.fork():
            asyncio.run(main(kinds))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


async def test_kill_before_the_commit_leaves_nothing_and_its_id_unused(q, store, database, orders, spawn):
    listener = await q.dispatch(LISTENER)
    lost = [*map(int, await (await spawn(KILLED, database, listener, *KINDS[store])).finish(100))]
    assert len({*lost}) == len(KINDS[store])
    assert await stored(q) == orders() == []
    assert await q.dispatch(job) > max(lost)
    await q.signal(listener, "paid", {"by": "card"})
    assert await q.result(listener, timeout=30) == {"by": "card"}


async def test_none_of_the_libraries_is_imported_for_another(spawn):
    child = await spawn("""
        import asyncio, sqlite3, sys
        from queuety_async import Queuety

        async def main():
            async with Queuety("app.db") as q:
                await q.dispatch("job", connection=sqlite3.connect("app.db", isolation_level=None))
            print(*sys.modules, sep="\\n")

        asyncio.run(main())
    """)
    optional = {"sqlalchemy", "django", "psycopg", "psycopg2", "asyncpg"}
    assert optional <= sys.modules.keys()
    assert optional.isdisjoint(await child.finish())
