"""`SyncQueuety` and `dispatch_sync`, called from threads while a worker runs on the test's loop."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from queuety_async import (
    Context,
    KeyConflict,
    NotRunning,
    Queuety,
    Run,
    SyncQueuety,
    SyncRun,
    WorkflowFailed,
    WorkflowNotFound,
    durable,
    task,
    workflow,
)
from queuety_async.store.calling_thread import calling_thread
from queuety_async.testing import FakeQueuety, MemoryQueuety, running


@task
def day(number: int) -> date:
    return date(2030, 1, number)


@task
async def count(to: int) -> None:
    for number in range(to):
        await Context.current().emit(number)


@workflow
async def when_told() -> date:
    return await day.call(await durable.receive("day"))


@pytest.fixture
def client(database):
    with SyncQueuety(database) as client:
        yield client


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_call_of_the_async_client_is_declared_with_its_types():
    """A new method needs one line in sync.py."""
    q = Queuety()
    client = SyncQueuety(q)
    assert public(q) - public(client) == {"start", "stop", "configure", "lifespan", "cleanup_ctx"}
    for name, _ in inspect.getmembers(Queuety, inspect.isdatadescriptor):
        if name in public(q):
            assert public(getattr(q, name)) == public(getattr(client, name))
    assert public(Run(1)) == public(client.get_run(1))


async def test_blocking_calls_dispatch_steer_and_read(q, client):
    def use():
        run = when_told.dispatch_sync()
        with pytest.raises(TimeoutError):
            run.result(0.01)
        run.signal("day", 3)
        assert run.result() == date(2030, 1, 3)
        assert run.status().status == "completed"
        assert client.result(client.dispatch(day, {"number": 4})) == {"result": "2030-01-04"}
        assert client.result(client.workflow("built").delay(seconds=0).dispatch({"a": 1})) == {"a": 1}
        client.budgets.set("tenant:a", 5)
        assert client.budgets.get("tenant:a").remaining == 5
        with pytest.raises(WorkflowNotFound):
            client.get_run(999).status()
        with pytest.raises(WorkflowFailed):
            day.options(max_attempts=1).dispatch_sync(40).result()

        keyed = day.options(idempotency_key="k", queuety=client)
        first = keyed.dispatch_sync(1)
        with pytest.raises(KeyConflict) as conflict:
            keyed.dispatch_sync(2)
        assert isinstance(conflict.value.run, SyncRun) and conflict.value.run == first

        with count.dispatch_sync(3).stream() as chunks:
            read = [next(chunks).data]
            client.close()
            assert read + [chunk.data for chunk in chunks] == [0, 1, 2]

    await asyncio.to_thread(use)


async def test_threads_share_one_client_and_a_wait_outlasts_its_closing(q, client, database):
    def use():
        with ThreadPoolExecutor(8) as pool:
            waiting = when_told.dispatch_sync()
            waited = pool.submit(waiting.result, 60)
            ids = pool.map(lambda n: SyncQueuety(database).dispatch(day, {"number": 1 + n % 28}), range(60))
            client.close()
            assert len({*ids}) == 60
            client.close()
            waiting.signal("day", 9)
            assert waited.result() == date(2030, 1, 9)
        assert [thread.name for thread in threading.enumerate()].count("queuety-client") == 1
        client.close()
        assert "queuety-client" not in [thread.name for thread in threading.enumerate()]

    await asyncio.to_thread(use)


async def test_a_client_is_not_a_runtime_that_async_code_could_get(q, client):
    await asyncio.to_thread(client.count_workflows)
    assert await (await day.dispatch(1)).result() == date(2030, 1, 1)


async def test_in_a_handler_a_blocking_dispatch_is_a_child_and_happens_once(q, client):
    @task(max_attempts=2, backoff=[0])
    def parent() -> list[int]:
        children = [client.dispatch(day, {"number": 1}), day.dispatch_sync(2)]
        if Context.current().attempt == 1:
            raise OSError
        return children

    run = await parent.dispatch()
    children = await run.result()
    assert [(await q.workflow_status(child)).parent_workflow_id for child in children] == [run, run]
    assert len(await q.list_workflows()) == 3


async def test_a_handler_can_use_a_client_of_another_database(tmp_path):
    with SyncQueuety(tmp_path / "other.db") as other:

        @task
        def forward() -> int:
            other.dispatch(day, {"number": 1})
            return len(other.list_workflows())

        async with Queuety(":memory:") as q:
            assert await (await forward.dispatch()).result() == 1
            assert len(await q.list_workflows()) == 1


async def test_on_an_event_loop_a_blocking_call_names_the_async_one(tmp_path):
    @workflow
    async def blocks() -> None:
        day.dispatch_sync(1)

    with SyncQueuety(tmp_path / "q.db") as client:
        with pytest.raises(NotRunning, match=r"async Queuety.*await q.budgets.get"):
            client.budgets.get("a")
        with pytest.raises(NotRunning, match=r"await day.dispatch\("):
            day.dispatch_sync(1)
        with pytest.raises(TypeError, match="dispatch_sync"):
            day.options(queuety=client).dispatch(1)
    assert not (tmp_path / "q.db").exists()
    async with MemoryQueuety():
        with pytest.raises(WorkflowFailed, match="cannot block"):
            await (await blocks.dispatch()).result()


def test_dispatch_sync_never_guesses_between_databases(tmp_path):
    with pytest.raises(NotRunning, match="SyncQueuety"):
        day.dispatch_sync(1)
    with SyncQueuety(tmp_path / "a.db") as a, SyncQueuety(f"sqlite:///{tmp_path}/a.db"):
        run = day.dispatch_sync(1)
        with SyncQueuety(tmp_path / "b.db"), pytest.raises(NotRunning, match="2 databases"):
            day.dispatch_sync(1)
        assert a.workflow_status(run) is not None


def test_a_failed_connection_is_tried_again_at_the_next_call(tmp_path):
    with SyncQueuety(tmp_path / "later" / "q.db") as client:
        with pytest.raises(Exception, match="directory that exists"):
            client.list_workflows()
        (tmp_path / "later").mkdir()
        assert client.list_workflows() == []


def test_lazy_payloads_are_read_on_the_calling_thread():
    with running(FakeQueuety()) as q:
        q.dispatch_many("job", ({"thread": threading.get_ident()} for _ in range(2)))
        q.assert_dispatched("job", {"thread": threading.get_ident()}, times=2)


def test_a_call_can_hand_work_back_to_the_thread_that_waits_for_it():
    class Asking(Queuety):
        async def ask(self, function):
            return await calling_thread().run(function)

    with running(Asking(":memory:")) as q:
        assert q.ask(threading.get_ident) == threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            q.ask(lambda: 1 / 0)


def test_a_test_runtime_takes_the_place_of_the_programs_client(tmp_path):
    with SyncQueuety(tmp_path / "real.db"), running(MemoryQueuety()) as q:
        run = day.options(delay=3600).dispatch_sync(5)
        q.advance(hours=1)
        assert run.result() == date(2030, 1, 5)
    assert not (tmp_path / "real.db").exists()


async def test_a_worker_is_not_started_on_the_default_database_beside_a_client_of_another(spawn, tmp_path):
    (tmp_path / "shop.py").write_text("from queuety_async import SyncQueuety\nq = SyncQueuety('shop.db')")
    worker = await spawn("from queuety_async.cli import main\nif __name__ == '__main__': main()", "work", "shop")
    assert await worker.wait() == 2 and "--db" in worker.stderr
