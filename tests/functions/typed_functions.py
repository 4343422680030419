"""A user's program, only ever type-checked. Both checkers report an ignore that is not needed,
so each one below proves that its line is rejected."""

# pyright: reportUnnecessaryTypeIgnoreComment=error, reportUnusedExpression=false

import asyncio
from typing import Any, assert_type

from pydantic import BaseModel

from queuety_async import Queuety, Run, SyncQueuety, SyncRun, durable, task, workflow


class Order(BaseModel):
    item: str


@task
async def charge(order: Order, cents: int = 0, *, note: str = "") -> str:
    return order.item


@task(max_attempts=2, retry_on=[OSError], aliases=["old.weigh"])
def weigh(item: str) -> float:
    return 1.0


@task(timeout=5)
async def total(*amounts: int, **extras: int) -> int:
    return sum(amounts)


@task
def label(item: str) -> bytes:
    return item.encode()


@workflow
async def child(count: int) -> list[str]:
    return []


@workflow(version="2", max_cost_units=5, must_complete_within=60)
async def checkout(order: Order) -> Order:
    assert_type(await charge(order), str)
    assert_type(await charge.options(timeout=3)(order, 1, note="x"), str)
    assert_type(await charge.call(order), str)
    assert_type(await weigh.call("tea"), float)
    assert_type(await label.options(queue="print").call("tea"), bytes)
    assert_type(await total(1, 2, tip=3), int)
    assert_type(await child(1), list[str])
    assert_type(await child.dispatch(1), Run[list[str]])
    assert_type(await asyncio.gather(charge(order), weigh.call("tea")), tuple[str, float])
    assert_type(asyncio.create_task(charge(order)), asyncio.Task[str])
    assert_type(await durable.receive("order", Order), Order)
    assert_type(await durable.receive("orders", type=list[Order]), list[Order])
    assert_type(await durable.receive("anything"), Any)
    assert_type(await durable.input("Which?", Order), Order)
    assert_type(await durable.input(type=int), int)
    assert_type(await durable.input(), Any)
    assert_type((await durable.decision()).approved, bool)
    assert_type(durable.patched("tax"), bool)
    maybe: Order | None = await durable.receive("maybe", Order | None)
    if maybe:
        return maybe

    await charge("tea")  # type: ignore[arg-type]
    await charge()  # type: ignore[call-arg]
    await charge(order, 1, "note")  # type: ignore[call-arg]
    await charge.options(timeout=3)(order, cents="1")  # type: ignore[arg-type]
    await weigh.call(1)  # type: ignore[arg-type]
    await weigh("tea")  # type: ignore[misc]
    await total(1, tip="3")  # type: ignore[arg-type]
    await child("1")  # type: ignore[arg-type]
    (await durable.receive("order", Order)).price  # type: ignore[attr-defined]  # noqa: B018
    (await durable.input(type=Order)).price  # type: ignore[attr-defined]  # noqa: B018
    durable.restart(order)


@task
async def follow(run: Run[Order]) -> Run[str]:
    return await charge.dispatch(await run.result())


async def accepted(q: Queuety, order: Order) -> None:
    assert_type(await charge(order), str)
    assert_type(weigh("tea"), float)
    assert_type(await charge.dispatch(order, note="x"), Run[str])
    assert_type(await weigh.options(queuety=q, delay=5, idempotency_key="k").dispatch("tea"), Run[float])
    run = await checkout.options(priority="high").dispatch(order)
    assert_type(await run.result(timeout=5), Order)
    assert_type(await (await (await follow.dispatch(run)).result()).result(), str)
    assert_type(run.id, int)
    assert_type(q.get_run(1), Run[Any])
    await q.cancel_workflow(run, force=True)
    await q.retry_workflow(run, accept_changes=[charge, weigh, child, "by.name"], dry_run=True)

    await q.dispatch(charge, {"order": order})
    await q.dispatch(weigh, {"item": "tea"})
    await q.dispatch(checkout, {"order": order})
    await q.dispatch(charge.prepare(order))
    await q.dispatch_many([charge.prepare(order), weigh.options(queue="scales").prepare("tea"), child.prepare(1)])
    await q.dispatch_many(weigh, [{"item": "tea"}])
    await q.create_batch([charge.prepare(order), (weigh, {"item": "tea"})])
    await q.chain([charge.prepare(order), weigh.prepare("tea")])
    Queuety.workflow("built").then(charge).for_each("items", weigh).run_workflow(checkout)


def blocking(q: SyncQueuety, order: Order) -> None:
    run = checkout.options(queuety=q).dispatch_sync(order)
    assert_type(run, SyncRun[Order])
    assert_type(run.result(timeout=5), Order)
    assert_type(weigh.dispatch_sync("tea").result(), float)
    assert_type(run.status().workflow_id, int)
    assert_type(q.dispatch(weigh, {"item": "tea"}, delay=5), int)
    assert_type(q.dispatch_many([weigh.prepare("tea")]), list[int])
    assert_type(q.budgets.remove("tenant:a"), bool)
    assert_type([chunk.cursor for chunk in q.stream(run)], list[str])
    q.cancel_workflow(run)
    charge.dispatch_sync("tea")  # type: ignore[arg-type]
    q.dispatch(weigh, dealy=5)  # type: ignore[call-arg]
    q.budgets.set("tenant:a", "5")  # type: ignore[arg-type]
    run.signal(1)  # type: ignore[arg-type]
    q.dispach(weigh)  # type: ignore[attr-defined]


async def rejected(q: Queuety, order: Order) -> None:
    weigh(1)  # type: ignore[arg-type]
    await charge.dispatch("tea")  # type: ignore[arg-type]
    await charge.dispatch(order, colour="red")  # type: ignore[call-arg]
    await checkout.dispatch()  # type: ignore[call-arg]
    await weigh.options(delay=5).dispatch(1)  # type: ignore[arg-type]
    charge.options(dealy=5)  # type: ignore[call-arg]
    charge.options(max_attempts="2")  # type: ignore[arg-type]
    charge.prepare(order, "1")  # type: ignore[arg-type]
    child.prepare()  # type: ignore[call-arg]
    await follow.dispatch(await charge.dispatch(order))  # type: ignore[arg-type]
    (await (await checkout.dispatch(order)).result()).price  # type: ignore[attr-defined]  # noqa: B018
    await q.dispatch_many([charge, weigh])  # type: ignore[list-item]
    task(attempts=2)  # type: ignore[call-overload]
    workflow(version=2)  # type: ignore[call-overload]
    workflow(len)  # type: ignore[arg-type]
