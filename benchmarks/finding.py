"""What tags cost, how fast filters answer, and what a bulk change leaves: `python -m benchmarks.finding --help`."""

import asyncio
import contextlib
import itertools
import logging
import os
import sqlite3
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from queuety_async import NonRetryable, Queuety, handler

from .growth import count, five, in_flight, workflow
from .scale import as_command
from .trial import check

url_option = click.option("--url", help="An empty PostgreSQL database, instead of SQLite.")
FIRST = datetime(2020, 1, 1, tzinfo=UTC)
NAMES = {"email": "mail", "invoice": "default", "report": "slow"}
"""With their queues."""


@click.group()
def main():
    """Each command works on a new database in the current directory."""
    logging.disable(logging.ERROR)  # Runs fail on purpose.


@main.command()
@url_option
@as_command
async def cost(database, url):
    """The processor time of a job, and of a run of five steps, with and without tags."""
    cases = {
        "no tags": lambda _: None,
        "one tag": lambda n: {"tenant": f"t{n % 100}"},
        "three tags": lambda n: {"tenant": f"t{n % 100}", "order": n, "plan": "free"},
    }
    async with Queuety(url or database) as q:
        for kind, target in (("job", count), ("five steps", five(count))):
            best = dict.fromkeys(cases, float("inf"))
            for label, tags in [*cases.items()] * 5:

                async def one(n, target=target, tags=tags):
                    await q.result(await q.dispatch(target, tags=tags(n)))

                began = time.process_time()
                await in_flight(2000, 100, one)
                best[label] = min(best[label], (time.process_time() - began) / 2000)
            for label, each in best.items():
                print(f"{kind}, {label}: {each * 1e6:.0f} µs, {each / best['no tags']:.2f} times the cost")


class Rare(NonRetryable):
    pass


@handler(name="finding.act")
async def act(state, ctx):
    if state.get("fail") and not ctx.deps:
        raise (Rare if state["fail"] == "rarely" else NonRetryable)("not yet")


def copies(runs, templates):
    """SQL that copies one real run of each name and status, which is far quicker than running them.

    A run was dispatched each second. Of every 100, 60 are emails, 30 invoices and 10 reports; 2 failed and 5 wait.
    Half have a key. Each has one of 2,000 tenants, the largest of which has a tenth of them.
    """
    first = templates + 1
    numbers = f"WITH RECURSIVE ids(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM ids WHERE n < {runs})"
    name = "CASE WHEN n % 101 < 60 THEN 0 WHEN n % 101 < 91 THEN 4 ELSE 8 END"
    status = "CASE WHEN n % 103 > 6 THEN 1 WHEN n % 103 > 1 THEN 4 WHEN n % 50 = 0 THEN 3 ELSE 2 END"
    new = f"FROM queuety_runs WHERE id >= {first}"
    return f"""
        {numbers} INSERT INTO queuety_runs
            SELECT n, version, base, updated_at, head, status, definition, queue, ended_at, name,
                CASE WHEN n BETWEEN {runs // 2} AND {runs // 2 + runs // 100} THEN 1 END, origin,
                {FIRST.timestamp()} + n
            FROM ids CROSS JOIN queuety_runs t WHERE t.id = {name} + {status};
        INSERT INTO queuety_failures
            SELECT id, CASE WHEN id % 50 = 0 THEN 'Rare' ELSE 'NonRetryable' END, name, 'act', created_at
            {new} AND status = 'failed';
        INSERT INTO queuety_tags
            SELECT id, 'tenant', CASE WHEN id % 10 = 3 THEN 'large' ELSE 't' || (id % 1999) END {new};
        INSERT INTO queuety_workflow_dispatch_keys
            SELECT name || ':' || (id % 997) || ':' || id, id {new} AND id % 2 = 1"""


async def fill(database, url, runs):
    async with Queuety(url or database) as q:
        for name, queue in NAMES.items():
            acts = workflow(name).then(act).on_queue(queue)
            for target, fail in ((acts, None), (acts, "often"), (acts, "rarely"), (acts.wait_for_signal("go"), None)):
                last = await q.dispatch(target, {"fail": fail})
                await q.wait_for_status(last, "waiting_for_signal")
    check(last, 4 * len(NAMES))
    if url:
        import asyncpg

        connection = await asyncpg.connect(url)
        await connection.execute(copies(runs, last))
        await connection.execute("VACUUM ANALYZE")
        await connection.close()
    else:
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.executescript(f"PRAGMA cache_size = -500000; BEGIN; {copies(runs, last)}; COMMIT")


async def best_ms(call, **arguments):
    durations = []
    for _ in range(2):
        began = time.perf_counter()
        await call(**arguments)
        durations.append(time.perf_counter() - began)
    return min(durations) * 1000


async def time_filters(q, runs):
    """Each filter has a common and a rare value. Many pairs have no run in common."""
    values = {
        "status": ("completed", "failed"),
        "name": ("email", "report"),
        "queue": ("default", "slow"),
        "tags": ({"tenant": "large"}, {"tenant": "t7"}),
        "key_prefix": ("email:", "invoice:42:"),
        "parent": (1,),
        "error_type": ("NonRetryable", "Rare"),
        "since": (FIRST + timedelta(seconds=runs // 10), FIRST + timedelta(seconds=runs - 3600)),
        "until": (FIRST + timedelta(seconds=runs - 3600), FIRST + timedelta(seconds=runs // 10)),
    }
    singles = [{name: value} for name, some in values.items() for value in some]
    pairs = [a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys()]
    check([len(await q.list_workflows(brief=True, limit=1, **where)) for where in singles], [1] * len(singles))
    calls = {
        "list": lambda **where: q.list_workflows(brief=True, **where),
        "count": q.count_workflows,
        "failure groups": q.failure_groups,
    }
    for label, call in calls.items():
        times = sorted([(await best_ms(call, **where), str(where)) for where in singles + pairs], reverse=True)
        slow = [each for each in times if each[0] >= 50]
        print(f"{label}: median {times[len(times) // 2][0]:.1f} ms, {len(slow)} of {len(times)} over 50 ms; slowest:")
        for took, where in times[: max(3, min(len(slow), 12))]:
            print(f"  {took:.1f} ms {where}")


@main.command()
@url_option
@click.option("--runs", default=1_000_000)
@as_command
async def filters(database, url, runs):
    """Every filter and every pair of filters."""
    await fill(database, url, runs)
    async with Queuety(url or database, worker=False) as q:
        await time_filters(q, runs)


async def live_rate(q, done):
    finished, began = 0, time.perf_counter()

    async def client():
        nonlocal finished
        while not done():
            await q.result(await q.dispatch(count))
            finished += 1

    await asyncio.gather(*(client() for _ in range(20)))
    return finished / (time.perf_counter() - began)


async def peak_megabytes(child):
    peak = 0
    while child.returncode is None:
        with contextlib.suppress(OSError):
            peak = max(peak, int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]))
        await asyncio.sleep(0.2)
    return peak * os.sysconf("SC_PAGE_SIZE") / 1e6


@main.command()
@click.argument("change", type=click.Choice(["retry", "cancel", "delete"]))
@url_option
@click.option("--runs", default=100_000)
@as_command
async def bulk(database, change, url, runs):
    """The command, killed after ten seconds and run again, beside 20 callers who each await one job after another."""
    database, target = url or str(database), workflow("repaired").then(act)
    target, status = (target, "failed") if change == "retry" else (workflow("parked").wait_for_signal("go"), "running")
    async with Queuety(database) as q:
        for _ in range(runs // 1000):
            ids = await q.dispatch_many(target, [{"fail": True}] * 1000, tags={"tenant": "acme"})
            await q.wait_for_status(ids[-1], status, "waiting_for_signal")
    command = [sys.executable, "-m", "queuety_async.cli", "workflow", f"{change}-all", "--tag", "tenant=acme"]
    command += ["--cancel"] * (change == "delete")
    async with Queuety(database, deps=True) as q:
        until = time.monotonic() + 4
        alone = await live_rate(q, lambda: time.monotonic() > until)
        print(f"alone: {alone:,.0f} jobs/s")
        for lifetime in (10, None):
            child = await asyncio.create_subprocess_exec(*command, "--db", database)
            began, peak = time.monotonic(), asyncio.create_task(peak_megabytes(child))
            if lifetime:
                rate = await live_rate(q, lambda: time.monotonic() > began + 10 or peak.done())  # noqa: B023
                print(f"beside the command: {rate:,.0f} jobs/s, {rate / alone:.0%}")
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
            print(f"peak {await peak:.0f} MB, {time.monotonic() - began:.1f} s")
        if change == "delete":
            check(await q.list_workflows(tags={"tenant": "acme"}), [])
            began = time.monotonic()
            await q.scrub()
            print(f"scrub: {time.monotonic() - began:.1f} s")
            return
        wanted = "completed" if change == "retry" else "cancelled"
        await q.wait_for_status(ids[-1], wanted)
        left = await q.count_workflows(tags={"tenant": "acme"}, cap=runs)
        check(left[wanted] + left["running"], runs // 1000 * 1000)


if __name__ == "__main__":
    main()
