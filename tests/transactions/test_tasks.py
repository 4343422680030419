"""`@task(transaction=...)`."""

import asyncio
import contextlib
import os
import threading

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker
from sqlalchemy.pool import NullPool

from queuety_async import (
    Context,
    InvalidTransition,
    Queuety,
    SyncQueuety,
    WorkflowCancelled,
    WorkflowFailed,
    durable,
    handler,
    task,
    workflow,
)
from queuety_async.testing import MemoryQueuety
from support.connections import engine_of, is_postgres, rows

KILLS = int(os.environ.get("QUEUETY_KILLS", 4))
ADD = text("UPDATE account SET balance = balance + 1 RETURNING balance")


class Bank:
    """The application's tables, in the runtime's own database."""

    def __init__(self, database):
        self.database = database
        self.prefix = f"{database.partition('?schema=')[2]}." if is_postgres(database) else ""
        rows(database, f"CREATE TABLE {self.prefix}account AS SELECT 0 AS balance")
        if self.prefix:
            path = self.prefix[:-1]
            self.engine = engine_of(database, "asyncpg", connect_args={"server_settings": {"search_path": path}})
            self.blocking_engine = engine_of(database, "psycopg", connect_args={"options": f"-c search_path={path}"})
        else:
            self.engine, self.blocking_engine = engine_of(database, "aiosqlite"), engine_of(database, "pysqlite")
        self.sessions, self.blocking_sessions = async_sessionmaker(self.engine), sessionmaker(self.blocking_engine)

    def balance(self):
        return rows(self.database, f"SELECT balance FROM {self.prefix}account")[0][0]

    def receipts(self):
        return [result for (result,) in rows(self.database, f"SELECT result FROM {self.prefix}_queuety_receipts")]

    async def cleared(self):
        async with asyncio.timeout(30):
            while self.receipts():
                await asyncio.sleep(0.01)

    def after_commit(self, act):
        """Once, when the database has committed a task's writes and the task has yet to hear of it."""
        pending = [act]

        @event.listens_for(self.blocking_sessions, "after_commit")
        def _(session):
            if pending and self.balance():
                pending.pop()()


@pytest.fixture
async def bank(q, database):
    yield (bank := Bank(database))
    await q.stop()
    await bank.engine.dispose()
    bank.blocking_engine.dispose()


async def add():
    return await Context.current().session.scalar(ADD)


def add_blocking():
    return Context.current().session.scalar(ADD)


async def failure(run):
    with pytest.raises(WorkflowFailed) as failed:
        await run.result(30)
    return failed.value.error


async def test_writes_commit_with_the_result_or_not_at_all(q, bank):
    @task(transaction=bank.sessions, backoff=0)
    async def deposit() -> int:
        balance = await add()
        with contextlib.suppress(KeyError):
            async with Context.current().session.begin_nested():
                await add()
                raise KeyError
        async with Context.current().session.begin_nested():
            pass
        if Context.current().attempt == 1:
            raise OSError("after the write")
        return balance

    @task(transaction=bank.blocking_sessions)
    def deposit_blocking() -> int:
        return add_blocking()

    @workflow
    async def twice() -> list[int]:
        return await asyncio.gather(deposit(), deposit_blocking.call())

    runs = [await each.dispatch() for each in (deposit, deposit_blocking) * 3]
    results = [*[await run.result(30) for run in runs], *await (await twice.dispatch()).result(30)]
    assert sorted(results) == [*range(1, 9)]
    steps = await q.dispatch(Queuety.workflow("tasks.steps").then(deposit).then(deposit_blocking))
    assert await q.result(steps, timeout=30) == {"deposit": 9, "deposit_blocking": 10}
    assert bank.balance() == 10
    await bank.cleared()


@pytest.mark.stores("sqlite")
async def test_task_cannot_end_its_own_transaction_or_commit_without_a_result(q, bank):
    @task(transaction=bank.blocking_sessions)
    def meddle(how: str) -> int:
        session = Context.current().session
        add_blocking()
        if how == "connection":
            session.connection().commit()
        elif how == "result":
            return "no number"
        getattr(session, how)()
        return add_blocking()

    expected = {"commit": "cannot commit", "connection": "cannot commit", "rollback": "begin_nested", "close": "closed"}
    for how, words in (expected | {"result": "result"}).items():
        assert words in (await failure(await meddle.dispatch(how))).message
    assert (bank.balance(), bank.receipts()) == (0, [])


async def test_commit_whose_answer_is_lost_is_no_failure(q, bank):
    @task(transaction=bank.blocking_sessions, max_attempts=1)
    def deposit_unheard() -> int:
        return add_blocking()

    def cut():
        raise ConnectionError("the answer was lost")

    bank.after_commit(cut)
    assert await (await deposit_unheard.dispatch()).result(30) == bank.balance() == 1


@pytest.mark.stores("postgres")
async def test_cancel_rolls_back_even_if_the_task_swallows_it(q, bank):
    began = asyncio.Event()

    @task(transaction=bank.sessions)
    async def deposit_slowly() -> None:
        await add()
        began.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()

    run = await deposit_slowly.dispatch()
    await began.wait()
    await run.cancel()
    with pytest.raises(WorkflowCancelled):
        await run.result(30)
    assert bank.balance() == 0


async def test_cancel_that_comes_after_the_commit_is_too_late(q, bank):
    loop = asyncio.get_running_loop()

    @task(transaction=bank.blocking_sessions)
    def deposit_quickly() -> int:
        return add_blocking()

    bank.after_commit(lambda: asyncio.run_coroutine_threadsafe(q.cancel_workflow(1), loop).result())
    assert await (await deposit_quickly.dispatch()).result(30) == bank.balance() == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("force", [False, True])
async def test_step_that_commits_as_its_run_is_cancelled_is_compensated_unless_forced(q, bank, force):
    loop, undone = asyncio.get_running_loop(), []

    @task(transaction=bank.blocking_sessions, name=f"tasks.undoable.{force}")
    def deposit_for_now() -> int:
        return add_blocking()

    @handler(name=f"tasks.undo.{force}")
    async def withdraw():
        undone.append(True)

    bank.after_commit(lambda: asyncio.run_coroutine_threadsafe(q.cancel_workflow(1, force=force), loop).result())
    run = await q.dispatch(Queuety.workflow("tasks.saga").then(deposit_for_now).compensate_with(withdraw).delay(60))
    assert (await q.wait_for_status(run, "completed", timeout=30)).status == "cancelled"
    assert undone == [True] * (not force)


@pytest.mark.stores("sqlite")
async def test_deletion_does_not_wait_for_ever_to_hear_of_a_commit(q, bank):
    committed, release = threading.Event(), threading.Event()

    @task(transaction=bank.blocking_sessions)
    def deposit() -> int:
        return add_blocking()

    bank.after_commit(lambda: (committed.set(), release.wait(30)))
    run = await deposit.dispatch()
    await asyncio.to_thread(committed.wait, 30)
    try:
        async with asyncio.timeout(20):
            with pytest.raises(InvalidTransition, match="force=True"):
                await q.delete_workflow(run, cancel=True, grace=0.01)
            assert await q.delete_workflow(run, cancel=True, grace=0.01, force=True) == 1
    finally:
        release.set()
    await bank.cleared()


async def test_timeout_of_a_thread_commits_nothing_and_one_during_the_commit_is_no_failure(q, bank):
    timed_out = threading.Event()

    async def notice(ctx, call_next):
        try:
            return await call_next()
        except TimeoutError:
            timed_out.set()
            raise

    @task(transaction=bank.blocking_sessions, max_attempts=1, middleware=[notice])
    def deposit_late(stuck: bool) -> int:
        balance = add_blocking()
        timed_out.wait(30 * stuck)
        return balance

    run = await deposit_late.options(timeout=0.3).dispatch(True)
    assert ((await failure(run)).type, bank.balance()) == ("TimeoutError", 0)
    timed_out.clear()
    bank.after_commit(lambda: timed_out.wait(30))
    assert await (await deposit_late.options(timeout=1.5).dispatch(False)).result(30) == bank.balance() == 1
    assert timed_out.is_set()


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("more", [False, True], ids=["last in the block", "with more to do"])
async def test_function_gets_the_result_of_a_commit_and_then_its_timeout(q, bank, more):
    loop = asyncio.get_running_loop()

    @task(transaction=bank.blocking_sessions, name=f"tasks.hurried.{more}")
    def deposit_in_a_hurry() -> int:
        return add_blocking()

    @workflow(name=f"tasks.hurry.{more}")
    async def hurry(more: bool) -> list[int | str]:
        async def expire():
            await durable.receive("now")
            limit.reschedule(0)
            await asyncio.sleep(0.001)
            durable.publish("expired", True)

        seen = []
        try:
            async with asyncio.timeout(None) as limit:
                asyncio.ensure_future(expire())  # noqa: RUF006
                seen.append(await deposit_in_a_hurry.call())
                if more:
                    seen.append(await deposit_in_a_hurry.call())
        except TimeoutError:
            seen.append("late")
        await asyncio.sleep(0.001)
        return seen

    async def expire():
        await q.signal(1, "now")
        await q.get_run(1).value("expired")

    bank.after_commit(lambda: asyncio.run_coroutine_threadsafe(expire(), loop).result(20))
    assert await (await hurry.dispatch(more)).result(30) == [1, "late"][: 1 + more]
    assert bank.balance() == 1


async def test_run_that_fails_on_a_committed_result_does_not_write_again_when_retried(q, bank):
    @task(transaction=bank.sessions)
    async def deposit_wordily() -> str:
        return str(await add()) * 200

    run = q.get_run(await q.dispatch(Queuety.workflow("tasks.small").max_state_bytes(100).then(deposit_wordily)))
    assert (await failure(run)).type == "BudgetExceeded"
    await q.retry_workflow(run, max_state_bytes=None)
    assert await run.result(30) == {"deposit_wordily": "1" * 200}
    await bank.cleared()


async def test_run_dispatched_on_the_tasks_session_commits_with_it(q, bank, store):
    @task
    async def notify(balance: int) -> int:
        return balance

    @task(transaction=bank.sessions, backoff=0)
    async def deposit_and_notify(apart: bool) -> int:
        context = Context.current()
        child = await notify.options(connection=None if apart else context.session).dispatch(await add())
        if context.attempt == 1:
            raise OSError("after the dispatch")
        return child

    child = await (await deposit_and_notify.dispatch(False)).result(30)
    assert await q.get_run(child).result(30) == 1
    assert len(await q.list_workflows()) == 2
    if store == "sqlite":
        assert "could never commit" in (await failure(await deposit_and_notify.dispatch(True))).message


@pytest.mark.stores("sqlite")
async def test_task_that_holds_the_runtimes_lock_never_waits_for_what_that_holds_up(q, bank):
    @task
    async def one() -> int:
        return 1

    @task(transaction=bank.sessions)
    async def waits(run: int, streams: bool) -> int:
        return len([each async for each in q.stream(run)]) if streams else await q.get_run(run).result()

    @task(transaction=bank.sessions)
    async def listens() -> list[int]:
        return [await add(), await Context.current().wait_for_signal("key", "go")]

    done, later = await one.dispatch(), await one.options(delay=3600).dispatch()
    assert await done.result(30) == await (await waits.dispatch(done, False)).result(30)
    for streams in (False, True):
        assert "could never commit" in (await failure(await waits.dispatch(later, streams))).message
    await q.queues.pause("default")
    await (run := await listens.dispatch()).signal("go", 7)
    await q.queues.resume("default")
    assert (await run.result(30), bank.balance()) == ([1, 7], 1)


@pytest.mark.stores("sqlite")
async def test_task_that_holds_the_runtimes_lock_can_dispatch_to_another_database(q, bank, tmp_path):
    @task(transaction=bank.blocking_sessions)
    def forwards() -> int:
        with SyncQueuety(tmp_path / "other.db") as other:
            other.dispatch("elsewhere")
            return len(other.list_workflows())

    assert await (await forwards.dispatch()).result(30) == 1


@pytest.mark.stores("sqlite")
async def test_call_behind_a_tasks_own_lock_is_not_tried_for_ever(database, monkeypatch):
    monkeypatch.setattr("queuety_async.store.writer.PATIENCE", 0.1)
    monkeypatch.setattr("queuety_async.store.sqlite.connection.PATIENCE", 0.2)

    @task(max_attempts=1)
    def forgets(dispatches: bool) -> None:
        with bank.blocking_sessions.begin() as session:
            session.execute(ADD).all()
            Context.current().progress(1, 2)
            if dispatches:
                forgets.dispatch_sync(False)

    async with Queuety(database) as q:
        bank = Bank(database)
        await (await forgets.dispatch(False)).result(30)
        assert "Pass that transaction as connection=" in (await failure(await forgets.dispatch(True))).message
        assert (bank.balance(), len(await q.list_workflows())) == (1, 2)
    bank.blocking_engine.dispose()


async def test_receipt_and_posted_signal_are_encrypted(tmp_path):
    bank, seen = Bank(str(tmp_path / "bank.db")), []

    @task(transaction=bank.blocking_sessions)
    def secret() -> str:
        add_blocking()
        return "4111-1111"

    bank.after_commit(lambda: seen.extend(bank.receipts()))
    async with Queuety(tmp_path / "queuety.db", encryption_keys=["k" * 43]) as q:
        assert await (await secret.dispatch()).result(30) == "4111-1111"
        own = engine_of(str(tmp_path / "queuety.db"), "pysqlite", poolclass=NullPool)
        with own.begin() as connection:
            run = await q.dispatch(Queuety.workflow("tasks.card").wait_for_signal("card"), connection=connection)
            await q.signal(run, "card", {"card": "4111-1111"}, connection=connection)
        assert await q.result(run, timeout=30) == {"card": "4111-1111"}
        assert len(seen) == 1
        assert [path for path in tmp_path.glob("*.db-wal") if b"4111-1111" in path.read_bytes()] == []
    assert "4111" not in seen[0]
    bank.blocking_engine.dispose()


async def test_wrong_uses_are_refused_with_the_fix(tmp_path):
    def plain(): ...

    with pytest.raises(TypeError, match="takes SQLAlchemy's sessionmaker, not async_sessionmaker"):
        task(transaction=async_sessionmaker())(plain)
    with pytest.raises(TypeError, match="an option of @task"):
        handler(transaction=sessionmaker())(plain)
    with pytest.raises(TypeError, match=r"Use one of: .*transaction"):
        task(transactional=True)

    @task(transaction=sessionmaker(engine_of(str(tmp_path / "no" / "such.db"), "pysqlite")), max_attempts=1)
    def unreachable() -> int:
        return 0

    @task
    def sessionless() -> int:
        return add_blocking()

    async with MemoryQueuety() as q:
        assert "only inside a @task(transaction=" in (await failure(await sessionless.dispatch())).message
        assert (await failure(await unreachable.dispatch())).type == "OperationalError"
        q.override(unreachable, lambda: 7)
        assert await (await unreachable.dispatch()).result() == 7


@pytest.mark.stores("postgres")
async def test_engine_in_autocommit_is_refused(q, bank):
    @task(transaction=async_sessionmaker(bank.engine.execution_options(isolation_level="AUTOCOMMIT")))
    async def deposit_loosely() -> int:
        return await add()

    assert "AUTOCOMMIT" in (await failure(await deposit_loosely.dispatch())).message
    assert bank.balance() == 0


WORKERS = """
    import asyncio, os, random, signal, sys, threading
    from sqlalchemy import event, text
    from sqlalchemy.ext.asyncio import async_sessionmaker
    from sqlalchemy.orm import Session, sessionmaker
    from queuety_async import Context, Queuety, task
    from support.connections import engine_of, is_postgres
    import queuety_async.store.postgres

    database, kills = sys.argv[1], int(sys.argv[2])
    drivers = ("asyncpg", "psycopg") if is_postgres(database) else ("aiosqlite", "pysqlite")
    engines = [engine_of(sys.argv[3], driver) for driver in drivers]
    ADD = text("UPDATE account SET balance = balance + 1 RETURNING balance")

    @task(name="deposit", transaction=async_sessionmaker(engines[0]))
    async def deposit() -> int:
        return await Context.current().session.scalar(ADD)

    @task(name="deposit_blocking", transaction=sessionmaker(engines[1]))
    def deposit_blocking() -> int:
        return Context.current().session.scalar(ADD)

    async def work(last):
        # At one of the first commits, or a moment later: in the next task, a report, or a clearing.
        countdown, delay = [random.randint(1, 4)], random.choice([0, random.uniform(0, 0.02)])

        def doom(session):
            countdown[0] -= 1
            if countdown[0] == 0 and not last:
                kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
                threading.Timer(delay, kill).start() if delay else kill()

        event.listen(Session, random.choice(["before_commit", "after_commit"]), doom)
        async with Queuety(database, concurrency=3, lease=1) as q:
            while True:
                await q.dispatch_many([deposit.prepare(), deposit_blocking.prepare()])
                if last:
                    print("done")
                await asyncio.sleep(1000 if last else 0.3)

    for number in range(kills + 1):
        if not os.fork():
            random.seed()
            asyncio.run(work(last=number == kills))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


@pytest.mark.timeout(120 + 3 * KILLS)
async def test_each_task_adds_exactly_one_under_random_kills(database, store, spawn, request, tmp_path):
    """`QUEUETY_KILLS` sets their number. The balance is in a database of its own."""
    bank = request.getfixturevalue("cluster").new_database() if store == "postgres" else str(tmp_path / "bank.db")
    rows(bank, "CREATE TABLE account AS SELECT 0 AS balance")
    await (await spawn(WORKERS, database, KILLS, bank)).expect("done", 60 + 3 * KILLS)
    async with Queuety(database, worker=False) as q:
        count = sum((await q.count_workflows()).values())
        runs = []
        while len(runs) < count:
            runs += [info.workflow_id for info in await q.list_workflows(before=runs[-1] if runs else None)]
        results = [await q.get_run(run).result(60) for run in runs]
    assert sorted(results) == [*range(1, count + 1)]
    assert rows(bank, "SELECT balance FROM account") == [(count,)]
