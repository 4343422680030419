"""An order saga: reserve stock, wait for the payment webhook, then ship, refund or undo.

Needs `pip install fastapi httpx`. It runs on the test clock, so the days pass at once; in a service, use
`Queuety("shop.db")` and `FastAPI(lifespan=q.lifespan)`.
"""

import asyncio
import hmac
import json
from dataclasses import dataclass, field
from datetime import timedelta

import httpx
from fastapi import FastAPI, HTTPException, Request

from queuety_async import END, NonRetryable, Queuety, WorkflowFinished, handler
from queuety_async.testing import MemoryQueuety

WEBHOOK_SECRET = b"shared with the payment provider"


@dataclass
class Shop:
    """Stands in for the warehouse, the payment provider and the carrier. Like them, it drops repeated keys."""

    calls: dict[str, tuple[str, str]] = field(default_factory=dict)

    def call(self, key: str, order: str, what: str) -> None:
        self.calls.setdefault(key, (order, what))

    def history(self, order: str) -> list[str]:
        return [what for whose, what in self.calls.values() if whose == order]


@handler
async def reserve_stock(state, ctx):
    ctx.deps.call(ctx.idempotency_key, state["order"], "reserve")


@handler
async def release_stock(state, ctx):
    ctx.deps.call(ctx.idempotency_key, state["order"], "release")


@handler
async def refund(state, ctx):
    ctx.deps.call(ctx.idempotency_key, state["order"], f"refund {state['payment']['cents']}")


@handler
async def check_amount(state):
    if state["payment"]["cents"] != state["cents"]:
        return {"outcome": "refunded", "_next_step": "refund"}


@handler
async def ship(state, ctx):
    if not state["address"]:
        raise NonRetryable("The carrier cannot deliver to this address.")
    ctx.deps.call(ctx.idempotency_key, state["order"], "ship")
    return {"outcome": "shipped"}


order_saga = (
    Queuety.workflow("order")
    .then(reserve_stock)
    .compensate_with(release_stock, if_started=True)
    .wait_for_signal("paid", "payment", correlation_key="order", timeout=timedelta(days=2))
    .compensate_with(refund)
    .then(check_amount)
    .then(ship, next=END)
    # The refund branch is an ordinary outcome. A timeout or a failure is undone by the compensations.
    .then(refund)
    .then(release_stock)
    .compensate_on_failure()
)

app = FastAPI()


def sign(body: bytes) -> str:
    return hmac.new(WEBHOOK_SECRET, body, "sha256").hexdigest()


@app.post("/webhooks/payment")
async def payment_webhook(request: Request):
    body = await request.body()
    if not hmac.compare_digest(request.headers.get("x-signature", "").encode(), sign(body).encode()):
        raise HTTPException(401)
    event = json.loads(body)
    try:
        # Providers deliver at least once; the key makes a second delivery do nothing.
        await Queuety.signal(event["run"], "paid", event["payment"], idempotency_key=event["id"])
    except WorkflowFinished:
        raise HTTPException(410, "The order is closed. Return the payment.") from None


async def main() -> None:
    shop = Shop()
    provider = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with MemoryQueuety(deps=shop) as q, provider:
        addresses = {"good": "1 Main St", "short": "2 Main St", "lost": "", "unpaid": "3 Main St"}
        runs = {
            order: await order_saga.dispatch({"order": order, "cents": 900, "address": address}, idempotency_key=order)
            for order, address in addresses.items()
        }

        async def pay(order: str, cents: int) -> int:
            event = {"id": f"evt-{order}", "run": runs[order], "payment": {"order": order, "cents": cents}}
            body = json.dumps(event).encode()
            response = await provider.post("/webhooks/payment", content=body, headers={"x-signature": sign(body)})
            return response.status_code

        await q.advance(hours=1)
        for order, cents in (("good", 900), ("good", 900), ("short", 500), ("lost", 900)):
            assert await pay(order, cents) == 200
        await q.advance(days=2)
        assert await pay("unpaid", 900) == 410

        outcomes = {}
        for order, run in runs.items():
            info = await q.wait_for_status(run)
            outcomes[order] = (info.error.type if info.error else info.state["outcome"], shop.history(order))
            print(order, *outcomes[order])

    assert outcomes == {
        "good": ("shipped", ["reserve", "ship"]),
        "short": ("refunded", ["reserve", "refund 500", "release"]),
        "lost": ("NonRetryable", ["reserve", "refund 900", "release"]),
        "unpaid": ("WaitTimeout", ["reserve", "release"]),
    }


if __name__ == "__main__":
    asyncio.run(main())
