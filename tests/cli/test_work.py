"""`queuety work` and `queuety ui`, as real processes."""

import asyncio
import os
import re
import signal

import httpx
import pytest

from queuety_async import Queuety

QUEUETY = """
    from queuety_async.cli import main

    if __name__ == "__main__":
        main()
"""
APP = """
import asyncio, os, time
from pathlib import Path
from queuety_async import Queuety, handler

if Path("broken").exists():
    raise RuntimeError("bad deploy")
q = Queuety("unused.db", worker=False, deps="app deps", shutdown_grace=60)

@handler
async def whoami(state, ctx):
    return {"pid": os.getpid(), "deps": ctx.deps, "own_runtime": bool(await q.workflow_status(ctx.workflow_id))}

@handler
async def hold(state):
    print("holding", os.getpid())
    while not Path("release").exists():
        await asyncio.sleep(0.02)

@handler
async def block(state):
    print("blocking", os.getpid())
    time.sleep(600)
"""


@pytest.fixture
def work(spawn, database, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return lambda *arguments: spawn(QUEUETY, "work", *arguments, "--db", database)


@pytest.fixture
async def client(database):
    async with Queuety(database, worker=False) as client:
        yield client


async def eventually(look):
    async with asyncio.timeout(60):
        while not (seen := await look()):
            await asyncio.sleep(0.02)
    return seen


async def logged(child, pattern, count=1):
    async def look():
        found = re.findall(pattern, child.stderr)
        return len(found) >= count and found

    return await eventually(look)


async def started(child, count):
    return [*map(int, await logged(child, r"Worker (\d+) started", count))]


async def test_dead_worker_is_replaced_and_sigterm_lets_handlers_finish(work, client, tmp_path):
    supervisor = await work("app:q", "--workers", 2, "--queue", "mail", "--concurrency", 3)
    first = await started(supervisor, 2)
    other = await client.dispatch("whoami", queue="other")
    state = await client.result(await client.dispatch("whoami", queue="mail"))
    assert (state["pid"] in first, state["deps"], state["own_runtime"]) == (True, "app deps", True)
    assert {worker.concurrency for worker in await client.workers()} == {3}

    os.kill(first[0], signal.SIGKILL)
    assert (await started(supervisor, 3))[2] not in first
    assert f"Worker {first[0]} was killed by signal 9" in supervisor.stderr

    held = await client.dispatch("hold", queue="mail")
    await supervisor.expect("holding")
    supervisor.terminate()
    await logged(supervisor, "Stopping")
    (tmp_path / "release").touch()
    await supervisor.finish()
    assert (await client.workflow_status(held)).status == "completed"
    assert (await client.workflow_status(other)).status == "running"
    assert "Traceback" not in supervisor.stderr
    assert not (tmp_path / "unused.db").exists()


@pytest.mark.stores("sqlite")
async def test_workers_die_with_their_supervisor_even_with_a_blocked_loop(work, client):
    supervisor = await work("app:q")
    await client.dispatch("block")
    await supervisor.expect("blocking")
    supervisor.send_signal(signal.SIGKILL)
    await supervisor.wait()  # Reads to the end of the output, which the worker holds open while it lives.

    async def gone():
        return not await client.workers()

    await eventually(gone)


@pytest.mark.stores("sqlite")
async def test_second_ctrl_c_stops_at_once(work, client):
    supervisor = await work("app:q")
    run = await client.dispatch("hold")
    await supervisor.expect("holding")
    os.killpg(supervisor.pid, signal.SIGINT)
    await logged(supervisor, "Stopping")
    os.killpg(supervisor.pid, signal.SIGINT)
    assert await supervisor.wait() == 1
    assert "will run again" in supervisor.stderr
    assert "Traceback" not in supervisor.stderr
    assert (await client.workflow_status(run)).status == "running"


@pytest.mark.stores("sqlite")
async def test_worker_that_cannot_restart_is_tried_again(work, tmp_path):
    supervisor = await work("app:q")
    (pid,) = await started(supervisor, 1)
    (tmp_path / "broken").touch()
    os.kill(pid, signal.SIGTERM)
    await logged(supervisor, "restarting it .* bad deploy")
    (tmp_path / "broken").unlink()
    await started(supervisor, 2)


@pytest.mark.stores("sqlite")
async def test_mistake_ends_the_command_with_one_message(work, database):
    cases = {"missing:q": "No module named 'missing'", "app:hold": "not a Queuety", "app": "app:q"}
    children = [await work(application, "--workers", 4) for application in cases]
    for child, message in zip(children, cases.values(), strict=True):
        assert await child.wait() == 2
        (line,) = child.stderr.splitlines()
        assert message in line
    assert not os.path.exists(database)


@pytest.mark.stores("sqlite")
async def test_ui_serves_the_dashboard_to_the_holder_of_its_token(spawn, client, database):
    await client.dispatch(Queuety.workflow("visible-run").wait_for_approval())
    server = await spawn(QUEUETY, "ui", "--port", 0, env={"QUEUETY_DATABASE": database})
    url = re.search(r"http://127\.0\.0\.1:\d+\S+", await server.readline())[0]
    async with httpx.AsyncClient(trust_env=False, follow_redirects=True, timeout=60) as browser:
        assert (await browser.get(url.partition("?")[0])).status_code in (401, 403)
        assert "visible-run" in (await browser.get(url)).text
    server.send_signal(signal.SIGINT)
    assert await server.wait() in (0, 130)
    assert "Traceback" not in server.stderr


@pytest.mark.stores("sqlite")
async def test_probes_tell_a_starting_a_sound_a_blocked_and_a_stopping_worker_apart(work, client):
    child = await work("app:q", "--health-port", 0)
    (address,) = await logged(child, r"Health: (http://127.0.0.1:\d+)/live")
    async with httpx.AsyncClient(base_url=address, trust_env=False) as http:

        async def says(path, status, words=""):
            async def look():
                answer = await http.get(path)
                return answer.status_code == status and words in answer.text and answer.json()

            return await eventually(look)

        assert (await http.get("/live")).status_code == 200
        (report,) = (await says("/ready", 200))["workers"]
        assert (report["pid"], report["database"], report["claiming"]) == (*await started(child, 1), True, True)
        assert (await http.get("/other")).status_code == 404

        taken = await work("app:q", "--health-port", address.rpartition(":")[2])
        assert await taken.wait() == 1 and "Try another --health-host or --health-port" in taken.stderr
        await client.dispatch("block")
        await says("/live", 503, "has been blocked")
        child.terminate()
        await says("/ready", 503, "stopping")


@pytest.mark.stores("sqlite")
async def test_reload_runs_the_changed_code_and_outlasts_a_broken_edit(work, client, tmp_path):
    child = await work("app:q", "--reload")
    await started(child, 1)
    (tmp_path / "app.py").write_text(APP + "\ndef (")
    await logged(child, r"SyntaxError.*\nWaiting for a file to change")
    (tmp_path / "app.py").write_text(APP.replace("app deps", "edited deps"))
    assert (await client.result(await client.dispatch("whoami"), timeout=60))["deps"] == "edited deps"
    child.terminate()
    assert await child.wait() == 0
