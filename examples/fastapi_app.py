"""An order service on FastAPI: it dispatches a workflow, signals it and reports its status.

    python examples/fastapi_app.py
    curl localhost:8000/orders -H 'Idempotency-Key: cart-7' --json '{"item": "tea", "quantity": 2}'
    curl localhost:8000/orders/1/payment --json '{"reference": "pay-1"}'
    curl localhost:8000/orders/1

An order survives a restart or `kill -9` of the server. `PORT` and `QUEUETY_DATABASE` change the defaults.
There is no authentication, so it listens on this machine only.
"""

import os
import socket
from datetime import timedelta
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from queuety_async import (
    Context,
    InvalidPayload,
    InvalidTransition,
    Queuety,
    StoreUnavailable,
    WorkflowInfo,
    WorkflowNotFound,
    handler,
)

PRICE_CENTS = 450
STATUS_CODES = {WorkflowNotFound: 404, InvalidTransition: 409, InvalidPayload: 422, StoreUnavailable: 503}


class Order(BaseModel):
    item: str = Field(min_length=1, max_length=200)
    quantity: int = Field(ge=1, le=1000)


class Payment(BaseModel):
    reference: str = Field(pattern=r"^[!-~]{1,200}$")


@handler
async def price(order: Order) -> dict[str, int]:
    return {"total_cents": order.quantity * PRICE_CENTS}


@handler
async def ship(ctx: Context) -> dict[str, str]:
    # A crash may repeat this step, so a real carrier would be given this key to recognise the repeat.
    return {"shipment": ctx.idempotency_key}


fulfil = Queuety.workflow("order").then(price).wait_for_signal("paid", "payment", timeout=timedelta(days=3)).then(ship)

q = Queuety(os.environ.get("QUEUETY_DATABASE", "orders.db"))
app = FastAPI(lifespan=q.lifespan)


async def refuse(request: Request, error: Exception) -> Response:
    code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
    # A storage error names the database, which is none of the client's business.
    return JSONResponse({"detail": "Try again shortly." if code == 503 else str(error)}, code)


for kind in STATUS_CODES:
    app.add_exception_handler(kind, refuse)


@app.exception_handler(RequestValidationError)
async def invalid(request: Request, error: RequestValidationError) -> Response:
    # FastAPI's own answer repeats the input, and fails on one that is not JSON itself, such as NaN.
    return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)


@app.get("/orders/{order_id}")
async def find(order_id: int) -> WorkflowInfo:
    """Ids are shared by every workflow in the database, and this service answers only for its own."""
    info = await q.workflow_status(order_id)
    if info is None or info.name != fulfil.name:
        raise WorkflowNotFound(order_id)
    return info


@app.post("/orders", status_code=202)
async def place(
    order: Order,
    response: Response,
    idempotency_key: Annotated[str | None, Header(pattern=r"^[!-~]{1,200}$")] = None,
) -> WorkflowInfo:
    # Keys are shared by all workflows too, hence the prefix.
    order_id = await q.dispatch(fulfil, order, idempotency_key=idempotency_key and f"order:{idempotency_key}")
    response.headers["Location"] = f"/orders/{order_id}"
    return await find(order_id)


@app.post("/orders/{order_id}/payment", status_code=202)
async def pay(order_id: int, payment: Payment) -> WorkflowInfo:
    await find(order_id)
    # A payment that comes early is kept until the run waits for it; one that comes twice counts once.
    await q.signal(order_id, "paid", payment, idempotency_key=payment.reference)
    return await find(order_id)


@app.delete("/orders/{order_id}")
async def cancel(order_id: int) -> WorkflowInfo:
    await find(order_id)
    await q.cancel_workflow(order_id)
    return await find(order_id)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", "8000"))))
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
