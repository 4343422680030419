"""However a call is dispatched, its arguments, key and options mean the same."""

import uuid

import asyncpg
import pytest
from pydantic import BaseModel

from queuety_async import Capacity, InvalidPayload, KeyConflict, Queuety, WorkflowFailed, task, workflow
from queuety_async.testing import FakeQueuety


class Order(BaseModel):
    number: int
    note: str = ""


@task
async def echo(text: str) -> str:
    return text


@task
async def ship(order: Order, label: bytes, ref: uuid.UUID | None = None) -> int:
    return len(label)


keyed = echo.options(idempotency_key="k")


async def test_payload_is_stored_as_the_call_would_be(q):
    run = await ship.options(idempotency_key="k").dispatch(Order(number=1), b"\xff\x00")
    for order in (Order(number=1), {"number": 1}):
        assert await q.dispatch(ship, {"order": order, "label": b"\xff\x00"}, idempotency_key="k") == run
    assert await q.result(await q.dispatch(ship, {"order": {"number": 1}, "label": b"abcd"})) == {"result": 4}


async def test_repeated_key_in_one_call_is_one_run_or_is_refused(q):
    for calls in (
        [keyed.prepare("a"), keyed.prepare("b")],
        [echo.options(unique="u").prepare("a"), ship.options(unique="u").prepare(Order(number=1), b"")],
    ):
        with pytest.raises(ValueError, match="differ and have the same"):
            await q.dispatch_many(calls)
    assert await q.list_workflows() == []
    first, second = await q.dispatch_many([keyed.prepare("a"), keyed.prepare("a")])
    assert first == second


async def test_key_conflict_has_the_first_run_wherever_it_is_raised(q):
    @workflow
    async def flow() -> str:
        try:
            return str(await keyed.dispatch("b"))
        except KeyConflict as conflict:
            return await conflict.run.result()

    await keyed.dispatch("a")
    with pytest.raises(KeyConflict) as caught:
        await q.dispatch_many([keyed.prepare("b")])
    assert await caught.value.run.result() == await (await flow.dispatch()).result() == "a"


async def test_child_has_no_key_by_which_it_could_be_anothers_run(q):
    @workflow
    async def child() -> None:
        pass

    @workflow
    async def parent() -> None:
        await child.options(idempotency_key="k")()

    with pytest.raises(WorkflowFailed, match=r"Use \.dispatch"):
        await (await parent.dispatch()).result()


async def test_prepared_call_obeys_the_capacity_of_its_runtime(database):
    async with Queuety(database, capacity=Capacity(value_bytes=2000)) as q:
        with pytest.raises(InvalidPayload, match=r"'text'.*value_bytes"):
            await q.dispatch_many([echo.prepare("x" * 5000)])


@pytest.mark.stores("postgres")
async def test_connection_in_options_is_used_or_refused(q, database):
    connection = await asyncpg.connect(database.partition("?")[0])
    try:
        within = echo.options(connection=connection)
        with pytest.raises(TypeError, match="would go unused"):
            await q.dispatch_many([within.prepare("a")])
        for end in ("ROLLBACK", "COMMIT"):
            await connection.execute("BEGIN")
            runs = [
                await within.dispatch("a"),
                await q.dispatch(within, {"text": "b"}),
                *await q.dispatch_many([echo.prepare("c")], connection=connection),
            ]
            await connection.execute(end)
        assert [await q.get_run(run).result(timeout=30) for run in runs] == ["a", "b", "c"]
        assert len(await q.list_workflows()) == 3
    finally:
        await connection.close()


async def test_default_fills_a_concurrency_group_and_no_argument_steers(q):
    @task(concurrency_group="user:{user}")
    async def sync(_next_step: int = 0, user: int = 7) -> list[int]:
        return [_next_step, user]

    @workflow
    async def flow() -> list[int]:
        return await sync(1)

    assert await (await sync.dispatch(1)).result() == await (await flow.dispatch()).result() == [1, 7]


async def test_fake_matches_typed_arguments_and_prepared_calls():
    async with FakeQueuety() as q:
        await ship.dispatch(Order(number=1), b"\xff")
        q.assert_dispatched(ship, {"label": b"\xff"})
        q.assert_dispatched(ship.prepare(Order(number=1), b"\xff"))
        q.assert_dispatched(ship.prepare(Order(number=2), b"\xff"), times=0)


async def test_call_for_one_runtime_is_not_stored_by_another(q, tmp_path):
    async with Queuety(tmp_path / "other.db") as other:
        with pytest.raises(TypeError, match="another runtime"):
            await q.dispatch_many([echo.options(queuety=other).prepare("a")])
