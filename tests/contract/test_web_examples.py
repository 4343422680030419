"""The FastAPI and aiohttp examples, as real servers spoken to over HTTP."""

import asyncio
import contextlib
from pathlib import Path

import httpx
import pytest

from contract.parts import HELD, PATIENCE, reaches
from queuety_async import Queuety

EXAMPLES = Path(__file__).parents[2] / "examples"
TEA = {"item": "tea", "quantity": 2}


@pytest.fixture(params=["fastapi_app.py", "aiohttp_app.py"])
def serve(request, spawn, database):
    @contextlib.asynccontextmanager
    async def serve():
        server = await spawn(EXAMPLES / request.param, env={"PORT": "0", "QUEUETY_DATABASE": database})
        url = (await server.expect("Listening on")).split()[-1]
        async with httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False) as http:
            yield server, http

    return serve


async def test_order_is_placed_once_survives_a_kill_and_ships_when_paid(serve, database):
    async with Queuety(database, worker=False) as observer:
        async with serve() as (server, http):
            headers = {"Idempotency-Key": "cart-7"}
            answers = await asyncio.gather(*(http.post("/orders", json=TEA, headers=headers) for _ in range(5)))
            ((code, order),) = {(answer.status_code, answer.headers["Location"]) for answer in answers}
            order_id = answers[0].json()["workflow_id"]
            assert (code, order) == (202, f"/orders/{order_id}")
            await reaches(observer, order_id, "waiting_for_signal")
            await server.kill()
        async with serve() as (server, http):
            waiting = (await http.get(order)).json()
            assert (waiting["waiting_for"], waiting["state"]) == (["paid"], TEA | {"total_cents": 900})
            assert (await http.post(f"{order}/payment", json={"reference": "p1"})).status_code == 202
            await observer.result(order_id, timeout=PATIENCE)
            again = await http.post(f"{order}/payment", json={"reference": "p1"})
            assert (again.status_code, again.json()["status"]) == (202, "completed")
            assert again.json()["state"]["payment"] == {"reference": "p1"}
            assert (await http.post(f"{order}/payment", json={"reference": "p2"})).status_code == 409
            assert (await http.delete(order)).status_code == 409
            server.terminate()
            await server.wait()
            assert server.stderr == ""
            assert server.pid not in [worker.pid for worker in await observer.workers()]


async def test_bad_requests_get_their_http_errors_and_store_nothing(serve, database):
    async with Queuety(database, worker=False) as observer, serve() as (server, http):
        foreign = await observer.dispatch(HELD)
        for order_id in (foreign, 999, 10**25):
            assert (await http.get(f"/orders/{order_id}")).status_code == 404
            assert (await http.delete(f"/orders/{order_id}")).status_code == 404
            assert (await http.post(f"/orders/{order_id}/payment", json={"reference": "p"})).status_code == 404
        for body in ("", "{", "[]", '{"item": "tea", "quantity": NaN}', '{"item": "\\ud800", "quantity": 1}'):
            answer = await http.post("/orders", content=body, headers={"Content-Type": "application/json"})
            assert answer.status_code == 422, body
            assert answer.json()["detail"]
        for key in ("", "k" * 201):
            assert (await http.post("/orders", json=TEA, headers={"Idempotency-Key": key})).status_code == 422
        assert await observer.list_workflows(name="order") == []

        order = (await http.post("/orders", json=TEA)).headers["Location"]
        for reference in ("", " ", "a\0b", "a\n"):
            assert (await http.post(f"{order}/payment", json={"reference": reference})).status_code == 422
        assert (await http.delete(order)).json()["status"] == "cancelled"
        assert (await http.post(f"{order}/payment", json={"reference": "p"})).status_code == 409
        assert server.stderr == ""
