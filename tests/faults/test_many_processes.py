"""Several live processes on one database."""

import asyncio
import json
import os
import signal
import threading
from collections import Counter

import httpx

from faults import scripted
from queuety_async import Queuety, handler


async def together(spawn, count, source, *arguments):
    """Start children that print `set` and then wait for a line, and let them all go at once."""
    children = [await spawn(source, *arguments) for _ in range(count)]
    for child in children:
        await child.expect("set")
    for child in children:
        await child.send()
    return children


async def test_four_processes_open_one_new_database_and_race_for_keys(spawn, database):
    source = """
        import asyncio, json, sys
        from faults import scripted
        from queuety_async import Queuety

        async def main(q):
            async with q:
                own = await asyncio.gather(*[q.dispatch(scripted.quick) for _ in range(200)])
                shared = [await q.dispatch(scripted.quick, idempotency_key=f"key {n}") for n in range(50)]
                assert all(state == {"count": 1} for state in await asyncio.gather(*map(q.result, own + shared)))
                scripted.say("ids", json.dumps([own, shared]))

        q = Queuety(sys.argv[1])
        input("set\\n")
        asyncio.run(main(q))
        """
    children = await together(spawn, 4, source, database)

    lines = [line for printed in await asyncio.gather(*[child.finish(60) for child in children]) for line in printed]

    reports = [json.loads(line[4:]) for line in lines if line.startswith("ids ")]
    assert all(shared == reports[0][1] for _, shared in reports)
    ids = {run_id for own, shared in reports for run_id in own + shared}
    assert len(ids) == 4 * 200 + 50
    assert Counter(int(line[6:]) for line in lines if line.startswith("quick ")) == Counter(ids)
    assert [child.stderr for child in children] == [""] * 4


async def test_uvicorn_worker_killed_mid_step_neither_doubles_nor_strands_a_run(spawn, client, database, gate):
    server = await spawn(
        """
        import socket, sys, uvicorn
        from fastapi import FastAPI
        from faults import scripted
        from queuety_async import Queuety

        q = Queuety(sys.argv[1], lease=2)
        app = FastAPI(lifespan=q.lifespan)
        flow = Queuety.workflow("order").then(scripted.quick).then(scripted.held).then(scripted.quick)

        @app.post("/{key}")
        async def order(key: str):
            return await q.dispatch(flow, {"gate": sys.argv[2]}, idempotency_key=key)

        if __name__ == "__main__":
            listening = socket.create_server(("127.0.0.1", 0))
            print("port", listening.getsockname()[1])
            uvicorn.run("__main__:app", fd=listening.fileno(), workers=4, timeout_worker_healthcheck=60)
        """,
        database,
        gate,
    )
    port = (await server.expect("port")).split()[1]
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
        responses = await asyncio.gather(*[http.post(f"/{n % 12}") for n in range(24)])
    ids = {response.json() for response in responses}
    victim = int((await server.expect("began")).split()[2])

    os.kill(victim, signal.SIGKILL)
    gate.touch()

    states = [await client.result(run_id, timeout=60) for run_id in ids]
    assert len(await client.list_workflows()) == len(ids) == 12
    assert all(state["count"] == 2 and state["pid"] != victim for state in states)


async def test_dependency_ending_while_its_waiter_registers_leaves_none_waiting(client, spawn, database):
    targets = await client.dispatch_many(Queuety.workflow("target").wait_for_signal("end"), [{}] * 1000)
    ender = await spawn(
        """
        import asyncio, json, sys
        from queuety_async import Queuety

        async def main():
            async with Queuety(sys.argv[1], worker=False) as q:
                while ids := json.loads(input("set\\n")):
                    await asyncio.gather(*[q.signal(run_id, "end") for run_id in ids])

        asyncio.run(main())
        """,
        database,
    )
    waiter = Queuety.workflow("waiter").wait_for_workflow("target")

    for start in range(0, len(targets), 5):
        racing = targets[start : start + 5]
        await ender.expect("set")
        await ender.send(json.dumps(racing))
        await asyncio.gather(*[client.dispatch(waiter, {"target": target}) for target in racing])
    await ender.send("[]")
    await ender.finish()

    assert len(await client.list_workflows("completed", "waiter", 2000, brief=True)) == 1000


async def test_jobs_and_a_fan_out_spread_over_all_idle_workers(client, worker, tmp_path):
    workers = await asyncio.gather(*[worker(concurrency=2) for _ in range(3)])
    fan_out = Queuety.workflow("fan").for_each("items", scripted.held)

    for target, count in ((scripted.held, 6), (fan_out, 1)):
        gate = tmp_path / f"gate{count}"
        ids = await client.dispatch_many(target, [{"gate": str(gate), "items": [*range(60)]}] * count)
        for child in workers * 2:
            await child.expect("began")  # No handler has ended, so all six slots are in use at once.
        gate.touch()
        await asyncio.gather(*[client.result(run_id, timeout=30) for run_id in ids])


async def test_huge_run_does_not_starve_small_ones(client, database):
    @handler
    async def grind(state, item):
        await asyncio.sleep(0.01)

    small = Queuety.workflow("small").then(scripted.quick).then(scripted.quick).then(scripted.quick)
    async with Queuety(database, concurrency=4) as q:
        huge = await q.dispatch(Queuety.workflow("huge").for_each("items", grind), {"items": [0] * 100_000})

        for dispatcher in (q, client):
            for run_id in await dispatcher.dispatch_many(small, [{}] * 5):
                assert await q.result(run_id, timeout=30) == {"count": 3}

        assert (await q.workflow_status(huge)).status == "running"
        await q.cancel_workflow(huge)


async def test_restart_with_10000_waiting_runs_takes_no_task_thread_or_query_for_each(client, database):
    flow = Queuety.workflow("parked").wait_for_signal("go", timeout=3600).then(scripted.quick)
    ids = await client.dispatch_many(flow, [{}] * 10_000)
    tasks, threads = len(asyncio.all_tasks()), threading.active_count()

    async with Queuety(database) as q:
        await q.signal(ids[5000], "go")
        assert await q.result(ids[5000], timeout=30) == {"count": 1}

        assert len(asyncio.all_tasks()) < tasks + 10
        assert threading.active_count() < threads + 10
        assert [*q._engine.cache.runs] == [ids[5000]]


async def test_forked_child_is_refused_and_does_not_keep_its_dead_parent_alive(client, spawn, database, gate):
    run_id = await client.dispatch(scripted.held, {"gate": str(gate)})
    parent = await spawn(
        """
        import asyncio, os, sys, time
        from faults import scripted
        from queuety_async import NotRunning, Queuety

        async def main():
            async with Queuety(sys.argv[1], lease=0.5) as q:
                await asyncio.to_thread(input)
                if not os.fork():
                    try:
                        q.dispatch(scripted.quick).send(None)
                    except NotRunning as error:
                        scripted.say("refused", error)
                    time.sleep(600)
                await asyncio.Future()

        asyncio.run(main())
        """,
        database,
    )
    await parent.expect("began")
    await parent.send()
    assert "before a fork" in await parent.expect("refused")

    parent.send_signal(signal.SIGKILL)
    async with Queuety(database) as q:
        gate.touch()
        assert (await q.result(run_id, timeout=30))["pid"] == os.getpid()
