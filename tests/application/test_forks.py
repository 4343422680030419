"""A blocking client that was in use before a fork."""

import asyncio
import socket

import httpx

from queuety_async import task

SHOP = """
import os, sys
from flask import Flask
from gunicorn.app.wsgiapp import run
from queuety_async import SyncQueuety

if __name__ == "__main__":
    run()
q = SyncQueuety(os.environ["DATABASE"])
q.budgets.set("tenant:*", 100)
app = Flask(__name__)

@app.post("/<int:number>")
def order(number):
    return [os.getpid(), q.get_run(q.dispatch("shop.double", {"number": number})).result(30)]

print("loaded", os.getpid())
"""


@task(name="shop.double")
async def double(number: int) -> int:
    return 2 * number


async def test_flask_under_gunicorn_preload_dispatches_from_forks_and_threads(q, database, spawn, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = f"--preload --workers 2 --threads 4 --max-requests 12 --bind {address} shop:app".split()
    server = await spawn(tmp_path / "shop.py", *options, env={"DATABASE": database, "HOME": str(tmp_path)})
    master = int((await server.expect("loaded")).split()[1])

    async with httpx.AsyncClient(base_url=f"http://{address}", timeout=60, trust_env=False) as http:

        async def order(number):
            while True:  # It is not listening yet, or has dropped the connection to replace a worker.
                try:
                    return (await http.post(f"/{number}")).json()
                except httpx.TransportError:
                    assert server.returncode is None
                    await asyncio.sleep(0.05)

        answers = [each for n in range(0, 32, 8) for each in await asyncio.gather(*map(order, range(n, n + 8)))]
    assert [answer for _, answer in answers] == [2 * number for number in range(32)]
    pids = {pid for pid, _ in answers}
    assert len(pids) >= 2 and master not in pids
    server.terminate()
    await server.finish()
    assert "Traceback" not in server.stderr


async def test_forking_disturbs_neither_the_parents_threads_nor_the_child(database, spawn):
    child = await spawn(
        """
        import os, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from queuety_async import SyncQueuety

        q = SyncQueuety(sys.argv[1])
        watched = q.dispatch("job")
        stop = threading.Event()

        def keep_dispatching():
            ids = []
            while not stop.wait(0.002):
                ids.append(q.dispatch("job"))
            return ids

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(q.wait_for_status, watched, "cancelled", timeout=60)
            busy = pool.submit(keep_dispatching)
            for _ in range(4):
                if not (pid := os.fork()):
                    q.dispatch("job")
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            stop.set()
            ids = busy.result()
            q.cancel_workflow(watched)
            print(waiting.result().status, sum(q.count_workflows().values()) - len(set(ids)))
        """,
        database,
        env={"PYTHONWARNINGS": "error,ignore::DeprecationWarning"},
    )
    assert await child.finish() == ["cancelled 5"]
    assert child.stderr == ""
