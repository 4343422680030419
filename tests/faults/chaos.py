"""Real worker processes over generated workflows, under kill -9, SIGSTOP, a full disk and database restarts.

From the `tests` folder, on Linux: `python -m faults.chaos --store postgres --kills 1000`.
"""

import asyncio
import contextlib
import functools
import json
import logging
import mmap
import os
import resource
import select
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import click

from faults import internals, planted
from faults.audit import audit
from faults.handlers import METERED, Witness
from faults.internals import ANYTHING_OPEN, UNFINISHED
from faults.logs import Reporter, report_warnings
from faults.traffic import Traffic
from queuety_async import Queuety, StoreUnavailable
from support.postgres import Cluster

WORKERS = 3
LEASE = 1.0
KILLS_PER_DATABASE = 50
PATIENCE = 30
"""Seconds without a commit, after the last fault, before a run counts as stuck."""
_MOST_OPEN_RUNS = 40


async def _work(database, witness, number, calm, budgeted):
    """Run handlers and, until the faults end, also be a user."""
    random = witness.random
    q = Queuety(database, deps=witness, lease=LEASE, concurrency=random.choice((4, 100)))
    while True:
        with contextlib.suppress(StoreUnavailable):
            await q.start()
            break
        await asyncio.sleep(0.1)
    witness.note("enlisted", internals.worker_id(q))
    while budgeted:
        with contextlib.suppress(StoreUnavailable):
            await q.queues.set_group_budget(*METERED)
            break
    traffic = Traffic(random, orders=4 * number)
    async with asyncio.TaskGroup() as calls:
        while not calm[0]:
            with contextlib.suppress(StoreUnavailable):
                unfinished = await internals.read(q, UNFINISHED)
                traffic.runs = traffic.runs or [row[0] for row in unfinished]
                busy = len(unfinished) > _MOST_OPEN_RUNS or random.random() < 0.1
                await traffic.act(q, witness, traffic.attend if busy else None)
                if traffic.runs and random.random() < 0.1:
                    calls.create_task(traffic.follow(q, witness, traffic.runs[-1]))
            await asyncio.sleep(random.uniform(0, 0.05))
        await asyncio.Future()


def _with_lapses(notes):
    """On PostgreSQL, a worker that was frozen, cut off or starved for a lease loses its claims while it lives."""
    names = {note[2]: note[0] for note in notes if note[1] == "enlisted"}
    return [[names.get(note[2]), "lost"] if note[1] == "buried" else note for note in notes]


class Fleet:
    """Workers forked from this process, which has imported everything and has no database open."""

    def __init__(self, database, random, cluster):
        self.database, self.random, self.cluster = database, random, cluster
        self.notes = [["machine", "storage fault"], ["machine", "starved"]]
        self.faults = Counter()
        self._names = {}
        self._forked = 0
        self._budgeted = random.random() < 0.5
        self._calm = mmap.mmap(-1, 1)
        # A pipe keeps the notes of all processes in one order, and a full disk does not reach it.
        self._reading, self._writing = os.pipe()
        self._unread = b""

    def _fork(self):
        self._forked += 1
        name, seed = f"p{self._forked}", self.random.random()
        if pid := os.fork():
            self._names[pid] = name
            return
        witness = Witness(name, Random(seed), lambda note: os.write(self._writing, json.dumps(note).encode() + b"\n"))
        witness.pace = 0.3
        logging.basicConfig(level=logging.INFO, handlers=[Reporter(witness.note)], force=True)
        report_warnings(witness.note)
        try:
            asyncio.run(_work(self.database, witness, self._forked, self._calm, self._budgeted))
        except BaseException:
            witness.note("warned", None, traceback.format_exc()[-1500:])
        finally:
            os._exit(1)

    def _listen(self, seconds=0.0):
        until = time.monotonic() + seconds
        while select.select([self._reading], [], [], max(0, until - time.monotonic()))[0]:
            *lines, self._unread = (self._unread + os.read(self._reading, 2**16)).split(b"\n")
            self.notes += map(json.loads, lines)

    def _let_them_work(self):
        """Faults are paced by the work done, so that a slow machine tests as much as a fast one."""
        enough, give_up = len(self.notes) + self.random.randint(5, 50), time.monotonic() + 3
        while len(self.notes) < enough and time.monotonic() < give_up:
            self._listen(0.01)

    def _kill(self, pid):
        self._listen()
        self.notes.append([self._names[pid], "lost"])
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        del self._names[pid]

    def kill(self):
        self._kill(self.random.choice([*self._names]))
        self._fork()

    def freeze(self):
        pid = self.random.choice([*self._names])
        os.kill(pid, signal.SIGSTOP)
        self._listen(self.random.choice((0.3, 2 * LEASE)))
        os.kill(pid, signal.SIGCONT)

    def fill_disk(self):
        if self.cluster:
            with self.cluster.full_disk():
                self._listen(0.4)
            return
        for size in (0, resource.RLIM_INFINITY):
            for pid in self._names:
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            self._listen(0.4)

    def restart_database(self):
        """SQLite has no server: with all its users dead, the next one recovers it from the write-ahead log."""
        if self.cluster:
            self.cluster.restart(crash=self.random.random() < 0.7)
            return
        for pid in [*self._names]:
            self._kill(pid)
        for _ in range(WORKERS):
            self._fork()

    async def _settle(self):
        self._calm[0] = 1
        asyncio.get_running_loop().add_reader(self._reading, self._listen)
        witness, traffic = Witness("user", self.random, self.notes.append), Traffic(self.random)
        logging.basicConfig(handlers=[Reporter(witness.note)], force=True)
        async with Queuety(self.database, worker=False) as q:
            read = functools.partial(internals.read, q)
            moved_at, last = time.monotonic(), None
            while (quiet := time.monotonic() - moved_at) < PATIENCE:
                if quiet > 0.5 and not await read(ANYTHING_OPEN):
                    break
                await traffic.act(q, witness, traffic.attend)
                await asyncio.sleep(0.05)
                if last != (last := (await read("SELECT count(*) FROM queuety_journal"))[0][0]):
                    moved_at = time.monotonic()
            for pid in [*self._names]:
                self._kill(pid)
            self._listen()
            return await audit(q, _with_lapses(self.notes) if self.cluster else self.notes)

    def run(self, kills):
        others = [self.freeze, self.restart_database, self.fill_disk] * (1 + kills // 40)
        plan = [self.kill] * kills + others
        self.random.shuffle(plan)
        try:
            for _ in range(WORKERS):
                self._fork()
            for fault in plan:
                self._let_them_work()
                fault()
                self.faults[fault.__name__] += 1
            return asyncio.run(self._settle()) + self.faults
        finally:
            for pid in [*self._names]:
                self._kill(pid)
            os.close(self._reading)
            os.close(self._writing)


@click.command(help=__doc__)
@click.option("--store", type=click.Choice(["sqlite", "postgres", "pgbouncer"]), default="sqlite")
@click.option("--kills", default=100, help="How many workers to kill.")
@click.option("--seed", default=0, help="Chooses the workflows and the faults. Timing still varies.")
@planted.option
def main(store, kills, seed, plant):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped too.
    random, covered, failures = Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, planted.planted(plant), contextlib.ExitStack() as stack:
        cluster = None if store == "sqlite" else stack.enter_context(Cluster())
        for done in range(0, kills, KILLS_PER_DATABASE):
            database = cluster.new_schema(pgbouncer=store == "pgbouncer") if cluster else Path(folder, f"{done}.db")
            Queuety(database)  # Imports the store, once for all the workers.
            try:
                covered += Fleet(database, random, cluster).run(min(KILLS_PER_DATABASE, kills - done))
            except AssertionError as error:
                failures += 1
                click.echo(f"After kill {done}: {error}")
    click.echo(", ".join(f"{name}: {count}" for name, count in sorted(covered.items())))
    click.echo(f"{kills} kills on {store}, {failures} audits failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
