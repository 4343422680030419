"""Time each dashboard page and the commands that list and count, with a million runs stored.

`python -m benchmarks.dashboard [DATABASE]` fills an empty database and reuses one that it filled before. Without
DATABASE it takes a temporary SQLite file.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import click
import httpx

from queuety_async import NonRetryable, Queuety, handler, task, usd
from queuety_async import workflow as function
from queuety_async.core.commands import funding, metrics
from queuety_async.core.model.accounts import Terms
from queuety_async.core.spending import usage

from .growth import count, double, workflow
from .scale import PARKED, chat
from .streams import tokens
from .trial import check

COMMAND = (sys.executable, "-m", "queuety_async.cli")
BATCH = 1000
NAMES = 100
HANDLERS = 100
TENANTS = 100
MODELS = 3
WINDOWS = ("5m", "1h", "24h", "7d")


@handler
async def refuse(state):
    raise NonRetryable("The card was declined.")


@handler
async def attach(state, ctx):
    await asyncio.gather(*(ctx.put_artifact(f"page-{n}", "text " * 2000) for n in range(1000)))


@task
async def add(n: int) -> int:
    return n + 1


@function(name="2,000 calls")
async def calling() -> int:
    return sum([await add(n) for n in range(2000)])


REFUSED = workflow("refused").then(refuse)
GATED = workflow("gated").wait_for_approval()
CHILD = workflow("child").then(count)
LARGE = {
    "2,000 turns": (workflow("2,000 turns").then(chat).repeat_until("chat", "n", 2000), {}),
    "10,000 items": (workflow("10,000 items").for_each("items", double, "doubled"), {"items": [1] * 10_000}),
    "2,000 children": (
        workflow("2,000 children").start_agents("tasks", CHILD, inherit_state=False).wait_for_agents(),
        {"tasks": [{}] * 2000},
    ),
    "2,000 calls": (calling, {}),
    "100,000 chunks": (workflow("100,000 chunks").then(tokens), {"count": 100_000}),
    "1,000 artifacts": (workflow("1,000 artifacts").then(attach), {}),
}


async def fill(database, runs):
    """Of every twenty runs 14 complete, 1 fails, 2 wait for a signal, 1 for a person and 2 for a worker."""
    async with Queuety(database, concurrency=BATCH, queues=["default"]) as q:
        if await q.list_workflows(name=[*LARGE][-1]):
            return
        if await q.list_workflows():
            raise click.ClickException("This database has other runs, or was filled only in part. Give a new one.")
        for number in range(runs // BATCH):
            ending = workflow(f"job-{number % NAMES}").then(count)
            builder = [*[ending] * 14, REFUSED, PARKED, PARKED, GATED, CHILD, CHILD][number % 20]
            queue, tags = "unserved" if builder is CHILD else "default", {"tenant": number // 20 % TENANTS}
            ids = await q.dispatch_many(builder, [{}] * BATCH, queue=queue, tags=tags)
            if builder in (ending, REFUSED):
                await q.wait_for_status(ids[-1])
        for builder, payload in LARGE.values():
            await q.result(await q.dispatch(builder, payload))


def made_up_counts():
    """Those of a busy handler whose attempts take anything from 1 ms to 100 s."""
    durations = {str(n): random.randint(1, 1000) for n in range(-30, 21)}
    attempts = sum(durations.values())
    return {metrics.OK: attempts - 50, metrics.FAILED: 50, metrics.COST: 3 * attempts, **durations}


async def fill_week(q):
    """Give every handler counts in every bar of every window, through the command that workers use."""
    now = time.time()
    starts = {interval * ring.width for ring in metrics.RINGS for interval in ring.intervals(now, ring.window)}
    counted = {
        start // metrics.RINGS[0].width: {f"task-{n}": made_up_counts() for n in range(HANDLERS)} for start in starts
    }
    await q._engine.writer.call(None, metrics.fold, counted)
    week = (await q.handler_activity(7 * 86400)).handlers[f"task-{HANDLERS - 1}"]
    check(all(bucket.succeeded for bucket in week.buckets[:-1]), True)


def made_up_usage(tx):
    """For a month, each tenant spends on each model in one of every three hours."""
    now = int(tx.now // usage.QUARTER_HOUR)
    for quarter, tenant, model in itertools.product(range(now - 30 * 96, now, 12), range(TENANTS), range(MODELS)):
        tx.usage[f"tenant:{tenant}", quarter, "chat", f"model-{model}", 1] = [900, 0, 0, 500, 50, 1]
    funding.set_terms(tx, "tenant:*", Terms(usd(50), "month", "UTC", False, True))  # Usage alone is never committed.


async def fill_month(q):
    if not await q.usage(by="model", budget="tenant:0"):
        await asyncio.gather(*(q.budgets.set(f"tenant:{n}", usd(50), per="month") for n in range(TENANTS)))
        await q._engine.writer.call(None, made_up_usage)


async def pages(database):
    """Each page's label, address and a piece of text that it must show."""
    async with Queuety(database, worker=False) as q:
        large = {name: (await q.list_workflows(name=name, brief=True))[0].workflow_id for name in LARGE}
        failed = (await q.list_workflows("failed", limit=1))[0].workflow_id
        await q.schedules.add("nightly", count, cron="0 0 29 2 *")
        await fill_week(q)
        await fill_month(q)
    newest = max(large.values())
    print(f"{newest:,} runs")
    filters = {
        "": "1,000 artifacts",
        f"?before={newest // 2}": f"#{newest // 2 - 1}",
        "?status=completed": "1,000 artifacts",
        "?status=failed": "refused",
        "?status=running": "stalled",
        "?status=cancelled": "No run matches",
        "?name=job-3": "#",
        "?name=job-3&status=failed": "No run matches",
        "?name=unheard-of": "No run matches",
        "?name=2,000 children": "2,000 children",
        "?tag=tenant=0": "#",
        "?tag=tenant=0&status=failed": "refused",
        "?queue=unserved": "child",
        "?error_type=NonRetryable": "refused",
        "?key_prefix=order": "No run matches",
        "?since=2020-01-01T00:00": "1,000 artifacts",
        "?queue=default&since=2020-01-01T00:00": "1,000 artifacts",
        "failures": "The card was declined.",
        "failures?tag=tenant=0": "The card was declined.",
        "bulk/retry?error_type=NonRetryable": "Retry",
        "bulk/delete?tag=tenant=0": "Delete",
        "spending": "model-0",
        "spending?days=30": "model-0",
        "spending?budget=tenant:7": "model-0",
        "inbox": "Approval needed",
        "inbox?skip=900": "Approval needed",
        **{f"metrics?window={window}": f"task-{HANDLERS - 1}" for window in WINDOWS},
        "queues": "unserved",
        "workers": "No worker",
        "schedules": "nightly",
    }
    listed = [(f"/{address}", f"/{address}", text) for address, text in filters.items()]
    listed.append(("a failed run", f"/runs/{failed}", "The card was declined."))
    for name, run in large.items():
        tabs = ("", "/history", "/state", "/output", "/artifacts", *["/calls"] * ("calls" in name))
        listed += [(f"a run of {name}{tab}", f"/runs/{run}{tab}", name) for tab in tabs]
    return listed


def timed(label, call, times):
    durations = []
    for _ in range(times):
        began = time.perf_counter()
        call()
        durations.append((time.perf_counter() - began) * 1000)
    print(f"{label:42} {statistics.median(durations):7.1f} {min(durations):7.1f} {durations[0]:7.1f}", flush=True)


@contextlib.contextmanager
def signed_in(environment):
    with subprocess.Popen([*COMMAND, "ui", "--port", "0"], env=environment, stdout=subprocess.PIPE, text=True) as ui:
        try:
            address = ui.stdout.readline().split()[-1]
            with httpx.Client(base_url=address.partition("?")[0], trust_env=False, timeout=60) as client:
                check(client.get(address).status_code, 303)
                yield client
        finally:
            ui.terminate()


@click.command(help=__doc__)
@click.argument("database", required=False)
@click.option("--runs", default=1_000_000, type=click.IntRange(20 * BATCH), help="How many to fill it with.")
@click.option("--times", default=9, type=click.IntRange(1), help="How often to time each page and command.")
def main(database, runs, times):
    logging.getLogger("queuety_async").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        database = database or f"{folder}/dashboard.db"
        asyncio.run(fill(database, runs))
        listed = asyncio.run(pages(database))
        environment = os.environ | {"QUEUETY_DATABASE": database}
        print(f"{'ms':42} {'median':>7} {'least':>7} {'first':>7}")
        with signed_in(environment) as client:
            for label, address, text in listed:

                def get(address=address, text=text):
                    check((address, text in client.get(address).raise_for_status().text), (address, True))

                timed(label, get, times)
        for words in ("--help", "status", "workflow list", "workflow list --status failed", "workflow status 1"):

            def run(words=words):
                subprocess.run([*COMMAND, *words.split()], env=environment, check=True, stdout=subprocess.DEVNULL)

            timed(f"queuety {words}", run, times)


if __name__ == "__main__":
    main()
