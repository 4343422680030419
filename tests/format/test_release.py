"""Upgrading from the real release 0.1, which runs in child processes."""

import asyncio
import base64
import contextlib
import json
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from format import flows, roles, story
from format.rows import contents, sql, stored_format
from queuety_async import IncompatibleDatabase, Queuety, StoreUnavailable, WorkflowFinished
from queuety_async.store.postgres import setup
from queuety_async.store.schema import FORMAT
from queuety_async.testing import MemoryQueuety

SECRET = "whsec_" + base64.b64encode(bytes(range(24))).decode()
UPGRADED = {"writing": False}


def as_known_to(old, new):
    """`new` without the fields that were added since `old`. State is compared apart, whole."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: new[key] if key == "state" else as_known_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [*map(as_known_to, old, new)]
    return new


@pytest.fixture
async def receiver():
    """A URL that turns its first message away, and the ids of all the messages that it got."""
    ids = []

    async def receive(request):
        Webhook(SECRET).verify(await request.read(), dict(request.headers))
        ids.append(request.headers["webhook-id"])
        return web.Response(status=503 if len(ids) == 1 else 204)

    app = web.Application()
    app.router.add_post("/", receive)
    server = web.AppRunner(app)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{server.addresses[0][1]}/", ids
    await server.cleanup()


async def test_runs_in_every_state_open_whole_and_finish(database, release, receiver):
    url, message_ids = receiver
    earlier = await release("fill", database, url, SECRET)
    reported = json.loads(await earlier.readline())
    await earlier.kill()
    assert await stored_format(database) == 1
    assert await sql(database, "SELECT id FROM queuety_runs WHERE base > 1 AND status = 'completed'")

    async with MemoryQueuety(database, worker=False, now=flows.WRITTEN_AT) as client:
        found = as_known_to(reported, await roles.report(client))
    assert await stored_format(database) == FORMAT
    for run, parts in reported["runs"].items():
        for part, value in parts.items():
            assert found["runs"][run][part] == value, (parts["status"]["name"], part)
    for queue in reported["queues"]:  # The calls of the worker that was killed wait for another.
        queue["ready"], queue["running"] = queue["ready"] + queue["running"], 0
    assert found == reported

    runs = {(each := run["status"])["idempotency_key"] or each["name"]: each for run in reported["runs"].values()}
    ids = {name: run["workflow_id"] for name, run in runs.items()}
    for name in ("second rated", "second dear", "chain", "queuety.webhook"):
        assert not runs[name]["ended_at"], name
    deps = {**UPGRADED, "undone": []}
    async with MemoryQueuety(database, deps=deps, now=flows.WRITTEN_AT, lease=0.5) as q:
        for name, run in roles.MORE.items():
            assert await q.dispatch(*run, idempotency_key=name) == ids[name]
            assert runs[name]["definition_hash"] == run[0].definition.hash
        assert await q.dispatch(roles.MORE["signal"][0], unique="only") == ids["unique"]
        for name in ("signal", "unique"):
            await q.signal(ids[name], "go", {"n": 4})
        await q.signal(ids["listening"], "word", "hello")
        await q.result(ids["paying"])
        await q.advance()
        for name in ("second rated", "second dear"):
            assert not (await q.workflow_status(ids[name])).ended_at, "the limit has forgotten what was started"
        await story.finish(q, deps, ids, runs["approval"]["wait_token"])

        expected = {
            "signal": {"n": 5},
            "awaiting": {"other": ids["signal"], "theirs": {"n": 5}},
            "listening": {"before": {"writing": True}, "heard": "hello"},
            "paying": {"n": 1, "paid_while_writing": True, "same_key": True},
            "second rated": {"rated": True},
            "second dear": {"n": 1},
        }
        assert {name: await q.result(ids[name]) for name in expected} == expected
        assert [chunk.data async for chunk in q.stream(ids["listening"])] == [{"said": "é"}]
        assert len(message_ids) == 2 and len(set(message_ids)) == 1
        # One more than was stored: the schedule has ticked.
        statuses = Counter(run.status for run in await q.list_workflows(limit=200))
        assert statuses == {"completed": len(reported["runs"]) - 2, "cancelled": 2, "failed": 1}

        assert (await q.result(await q.fork_workflow(ids["completed"], at_step=1)))["n"] == 2
        assert (await q.workflow_state_at(ids["snapshots"], 41))["n"] == 21
        fork = await q.fork_workflow(ids["snapshots"], at_step="format.bulky")
        assert await q.result(fork) == await q.result(ids["snapshots"])
        with pytest.raises(WorkflowFinished, match="was compensated"):
            await q.retry_workflow(ids["compensated"])


async def test_live_worker_is_left_to_work_and_a_dead_one_holds_nothing_up(database, release):
    worker = await release("worker", database)
    await worker.expect("holding")
    with pytest.raises(IncompatibleDatabase, match=r"worker of queuety-async 0\.1 is alive.*Stop every 0\.1 process"):
        await Queuety(database, worker=False).start()
    assert await stored_format(database) == 1
    await worker.send()
    assert await worker.readline() == str({"by_release": True})
    await worker.kill()
    async with Queuety(database, worker=False) as q:
        assert await q.result(1) == {"by_release": True}


@pytest.mark.stores("sqlite")
async def test_frozen_worker_that_holds_its_lock_is_alive(database, release):
    worker = await release("worker", database)
    await worker.expect("holding")
    worker.pause()
    with pytest.raises(IncompatibleDatabase, match="is alive"):
        await Queuety(database).start()


@pytest.mark.stores("postgres")
async def test_worker_that_was_frozen_past_its_lease_neither_writes_nor_keeps_its_run(database, release):
    worker = await release("worker", database)
    await worker.expect("holding")
    while True:
        worker.pause()
        with contextlib.suppress(StoreUnavailable):  # It was frozen inside a transaction, and the migration says so.
            async with Queuety(database, worker=False):
                break
        worker.resume()
        await asyncio.sleep(0.05)
    before = await contents(database)
    worker.resume()
    await worker.send()
    assert await worker.readline() == "refused"
    assert await contents(database) == before
    async with Queuety(database, deps=UPGRADED) as q:
        assert await q.result(1, timeout=30) == {"by_release": False}


async def test_connected_client_cannot_write_once_the_migration_has_begun(database, release, spawn):
    client = await release("client", database)
    migrator = await spawn(Path(__file__).with_name("migrator.py"), database, 0)
    assert len(json.loads(await client.readline())) == 5 + database.startswith("postgresql")

    async def writes_nothing():
        before = await contents(database)
        await client.send()
        assert json.loads(await client.readline()) == []
        assert await contents(database) == before

    await migrator.send()
    await migrator.expect("hanging")
    await writes_nothing()
    latecomer = await release("client", database)
    assert await latecomer.wait() == 1
    assert "from a newer release" in latecomer.stderr
    async with Queuety(database, worker=False):
        pass
    await writes_nothing()


@pytest.mark.stores("postgres")
async def test_dispatch_in_an_open_transaction_is_waited_for_and_migrated(database, release, monkeypatch):
    caller = await release("transaction", database)
    run = int(await caller.readline())
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="another transaction is using"):
        patch.setattr(setup, "_WAITING_FOR_TABLES", 0.05)
        await Queuety(database).start()
    assert await stored_format(database) == 1

    q = Queuety(database)
    opening = asyncio.create_task(q.start())
    while not await sql(database, "SELECT FROM pg_locks WHERE NOT granted") and not opening.done():
        await asyncio.sleep(0.01)
    await caller.send()
    await opening
    try:
        assert await q.result(run, timeout=30) == {"n": 1}
    finally:
        await q.stop()
