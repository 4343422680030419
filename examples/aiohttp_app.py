"""An order service on aiohttp: it dispatches a workflow, signals it and reports its status.

    python examples/aiohttp_app.py
    curl localhost:8000/orders -H 'Idempotency-Key: cart-7' --json '{"item": "tea", "quantity": 2}'
    curl localhost:8000/orders/1/payment --json '{"reference": "pay-1"}'
    curl localhost:8000/orders/1

An order survives a restart or `kill -9` of the server. `PORT` and `QUEUETY_DATABASE` change the defaults.
There is no authentication, so it listens on this machine only.
"""

import os
import re
import socket
from datetime import timedelta

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, ValidationError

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
STATUS_CODES: dict[type[Exception], int] = {
    WorkflowNotFound: 404,
    InvalidTransition: 409,
    InvalidPayload: 422,
    StoreUnavailable: 503,
}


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
routes = web.RouteTableDef()
ORDER = "/orders/{order_id:[0-9]{1,30}}"


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        problems = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
        return web.json_response({"detail": problems}, status=422)
    except tuple(STATUS_CODES) as error:
        code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
        # A storage error names the database, which is none of the client's business.
        return web.json_response({"detail": "Try again shortly." if code == 503 else str(error)}, status=code)


async def find(order_id: int) -> WorkflowInfo:
    """Ids are shared by every workflow in the database, and this service answers only for its own."""
    info = await q.workflow_status(order_id)
    if info is None or info.name != fulfil.name:
        raise WorkflowNotFound(order_id)
    return info


async def answer(order_id: int, status: int = 200) -> web.Response:
    return web.json_response(text=(await find(order_id)).model_dump_json(), status=status)


@routes.get(ORDER)
async def show(request: web.Request) -> web.Response:
    return await answer(int(request.match_info["order_id"]))


@routes.post("/orders")
async def place(request: web.Request) -> web.Response:
    order = Order.model_validate_json(await request.read())
    key = request.headers.get("Idempotency-Key")
    if key is not None and not re.fullmatch(r"[!-~]{1,200}", key):
        raise InvalidPayload("Idempotency-Key takes 1 to 200 ASCII characters, with no spaces.")
    # Keys are shared by all workflows too, hence the prefix.
    order_id = await q.dispatch(fulfil, order, idempotency_key=key and f"order:{key}")
    response = await answer(order_id, 202)
    response.headers["Location"] = f"/orders/{order_id}"
    return response


@routes.post(ORDER + "/payment")
async def pay(request: web.Request) -> web.Response:
    payment = Payment.model_validate_json(await request.read())
    order_id = (await find(int(request.match_info["order_id"]))).workflow_id
    # A payment that comes early is kept until the run waits for it; one that comes twice counts once.
    await q.signal(order_id, "paid", payment, idempotency_key=payment.reference)
    return await answer(order_id, 202)


@routes.delete(ORDER)
async def cancel(request: web.Request) -> web.Response:
    order_id = (await find(int(request.match_info["order_id"]))).workflow_id
    await q.cancel_workflow(order_id)
    return await answer(order_id)


app = web.Application(middlewares=[refusals])
app.cleanup_ctx.append(q.cleanup_ctx)
app.add_routes(routes)

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(os.environ.get("PORT", "8000"))))
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None)
