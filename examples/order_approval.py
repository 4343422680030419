"""An order saga as a workflow function: reserve, charge, wait up to three days for approval, then ship or undo.

    python examples/order_approval.py A-17

Answer from another terminal, with the command that it prints. Kill it at any point and start it again with the same
order: it goes on where it was, and the three days keep running meanwhile.
"""

import asyncio
import contextlib
import os
import sys
from datetime import timedelta
from decimal import Decimal

from pydantic import BaseModel

from queuety_async import Context, NonRetryable, Queuety, durable, task, workflow

TO_DECIDE = timedelta(days=3)


class Order(BaseModel):
    number: str
    total: Decimal
    address: str


class Undeliverable(NonRetryable):
    pass


async def call_service(action: str) -> None:
    """Stands in for the warehouse, the bank and the carrier. A call that a crash repeats has the same key."""
    print(f"{action} (key {Context.current().idempotency_key})", flush=True)
    await asyncio.sleep(0.1)


@task
async def reserve(order: Order) -> None:
    await call_service(f"reserve {order.number}")


@task
async def release(order: Order) -> None:
    await call_service(f"release {order.number}")


@task
async def charge(order: Order) -> str:
    await call_service(f"charge {order.total}")
    return f"payment-{order.number}"


@task
async def refund(payment: str) -> None:
    await call_service(f"refund {payment}")


@task
async def ship(order: Order) -> None:
    if not order.address:
        raise Undeliverable("The carrier needs an address.")
    await call_service(f"ship {order.number}")


@workflow
async def fulfil(order: Order) -> str:
    # Any way out but the last line undoes the work, newest first. That includes a failure and a cancel.
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(release, order)  # Before the call, so that one that is cut short is undone too.
        await reserve(order)
        undo.push_async_callback(refund, await charge(order))
        try:
            async with asyncio.timeout(TO_DECIDE.total_seconds()):
                decision = await durable.decision(order)
        except TimeoutError:
            return "expired"
        if not decision.approved:
            return "rejected"
        try:
            await ship(order)
        except Undeliverable:
            return "undeliverable"
        undo.pop_all()
        return "shipped"


async def main(number: str = "A-17", address: str = "1 Main St") -> None:
    order = Order(number=number, total=Decimal("249.90"), address=address)
    async with Queuety(os.environ.get("QUEUETY_DATABASE", "queuety.db")):
        run = await fulfil.options(idempotency_key=f"order:{number}").dispatch(order)
        async for event in run.stream(events=True):
            if event.kind == "gate" and (await run.status()).wait_token:
                print(f"Waiting for `queuety workflow approve {run}`, or `reject`.", flush=True)
        print(f"Order {number}: {await run.result()}")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:3]))
