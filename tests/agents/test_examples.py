"""The agent examples, run as their readers run them."""

import asyncio
import json
import socket
from pathlib import Path

import aiohttp
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

UVICORN = """
    import runpy
    runpy.run_module("uvicorn", run_name="__main__", alter_sys=True)
"""


async def follow(client, run, cursor, until=None):
    """Read events from the cursor, to the end or the first of a kind. Returns them and the last id."""
    events = []
    async with client.get(f"/research/{run}/events", headers={"Last-Event-ID": cursor} if cursor else {}) as response:
        assert response.status == 200
        async for line in response.content:
            if line.startswith(b"event: end"):
                break
            if line.startswith(b"id: "):
                cursor = line[4:].decode().strip()
            elif line.startswith(b"data: "):
                events.append(json.loads(line[6:]))
                if events[-1]["kind"] == until:
                    break
    return events, cursor


async def test_deep_research_service_runs_out_is_topped_up_and_reviewed(database, spawn):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["deep_research:app", "--app-dir", EXAMPLES, "--workers", 2, "--port", port, "--no-access-log"]
    server = await spawn(UVICORN, *arguments, "--timeout-worker-healthcheck", 60, env={"QUEUETY_DATABASE": database})
    async with asyncio.timeout(90):
        while server.stderr.count("Application startup complete") < 2:
            assert server.returncode is None
            await asyncio.sleep(0.05)
    connector = aiohttp.TCPConnector(force_close=True)  # So that each request may reach either worker.
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as client:

        async def call(path, body=None):
            async with client.request("GET" if body is None else "POST", path, json=body) as response:
                text = await response.text()
                return response.status, json.loads(
                    text
                ) if response.content_type == "application/json" and text else text

        run = (await call("/research", {"question": "tidal power", "cap": 80}))[1]["id"]
        here = f"/research/{run}"
        events, cursor = await follow(client, run, None)
        status = (await call(here))[1]
        assert status["status"] == "failed"
        assert 0 < status["budget"]["tree_cost_units"] <= 80

        assert (await call(f"{here}/top-up", {"cap": 2000}))[0] == 204
        more, cursor = await follow(client, run, cursor, "gate")
        events += more
        first = {"token": events[-1]["data"]["token"], "approve": False, "feedback": "shorter"}
        assert (await call(f"{here}/review", first))[0] == 204
        more, cursor = await follow(client, run, cursor, "gate")
        events += more
        assert (await call(f"{here}/review", first | {"approve": True}))[0] == 409
        assert (await call(f"{here}/report"))[0] == 404
        assert (await call(f"{here}/review", {"token": events[-1]["data"]["token"], "approve": True}))[0] == 204
        assert (await follow(client, run, cursor))[0][-1]["data"]["status"] == "completed"

        status, report = (await call(here))[1], (await call(f"{here}/report"))[1]
        assert (status["state"]["lap"], status["budget"]["started_workflows"]) == (2, 6)
        tokens = [event for event in events if event["kind"] == "chunk"]
        last_draft = [
            each["data"] for each in tokens if each["workflow_id"] == run and each["visit"] == tokens[-1]["visit"]
        ]
        assert "(shorter)" in report
        assert "".join(last_draft).strip() == report
        assert len({each["workflow_id"] for each in tokens}) >= 5
        assert (await call("/research/999"))[0] == 404


@pytest.mark.stores("sqlite")
async def test_tool_chat_asks_before_each_refund_and_survives_a_kill(database, spawn):
    async def say(chat, line, expected):
        await chat.send(line)
        await chat.expect(expected, 90)

    chat = await spawn(EXAMPLES / "tool_chat.py", env={"QUEUETY_DATABASE": database})
    await say(chat, "where is order 7", "Order 7 was delivered.")
    await say(chat, "refund order 7", 'Allow refund {"order": 7}')
    await chat.kill()
    chat = await spawn(EXAMPLES / "tool_chat.py", env={"QUEUETY_DATABASE": database})
    await say(chat, "y", "Order 7 is refunded.")
    await say(chat, "refund order 8", 'Allow refund {"order": 8}')
    await say(chat, "n", "The operator refused.")
    await say(chat, "bye", "Goodbye.")
    assert "8 is refunded" not in "".join(await chat.finish())


async def test_tenant_service_waits_at_a_limit_and_invoices_what_the_provider_answered(spawn):
    printed = "\n".join(await (await spawn(EXAMPLES / "tenant_service.py")).finish())
    assert "Waiting for tenant:acme, which has $0.0020 left" in printed
    assert "6 requests, $0.0270" in printed and "3 requests, $0.0135" in printed
    assert "The provider answered 9 requests" in printed
