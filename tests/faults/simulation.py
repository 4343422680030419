"""Several real runtimes over generated workflows, with faults at commit boundaries. A seed replays exactly.

From the `tests` folder: `python -m faults.simulation --seeds 10000`, or `--first 17 --seeds 1 --verbose`.
"""

import asyncio
import contextlib
import logging
import sys
import time
from collections import Counter
from random import Random

import click

from faults import planted
from faults.audit import audit, require
from faults.handlers import METERED, Witness
from faults.logs import Reporter
from faults.traffic import ANYTHING_OPEN, Traffic
from faults.virtual import Database, SimulatedStore, VirtualLoop, determined
from queuety_async import Queuety

FAULTS = {
    "crash before commit": 0.03,
    "crash after commit": 0.03,
    "failed commit": 0.1,
    "unknown outcome": 0.1,
    "failed read": 0.02,
    "skipped row": 0.3,
    "lost notification": 1.0,
}
"""The highest rate of each. A seed turns some off, so that rare paths are not drowned by common ones."""
LEASE = 2.0
PATIENCE = 40.0
"""Simulated seconds without a commit, after the last fault, before a run counts as stuck."""


class Process(Queuety):
    def __init__(self, world, name):
        self.world = world
        self.crashed = False
        self.witness = Witness(name, world.random, self._write)
        concurrency = world.random.choice((1, 2, 4, 100))
        super().__init__(deps=self.witness, concurrency=concurrency, lease=LEASE, shutdown_grace=0.1)
        self._settings.clock = asyncio.get_running_loop().wall_clock

    def _make_store(self):
        self.store = SimulatedStore(self.world.database, self.crash)
        return self.store

    def _write(self, note):
        if not self.crashed:
            self.world.notes.append(note)

    def crash(self):
        if not self.crashed:
            self.witness.note("lost")
            self.crashed = True
            self.store.vanish()
            self._started._supervisor.cancel()
            self.world.spawn(self.world.replace(self))

    async def stop(self):
        try:
            await super().stop()
        except asyncio.CancelledError:
            if not self.crashed or asyncio.current_task().cancelling():
                raise


class World:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self._rates = {fault: random.uniform(0, top) for fault, top in FAULTS.items() if random.random() < 0.6}
        self.database = Database(random, locking=random.random() < 0.5)
        self.traffic = Traffic(random)
        self.notes = []
        self.processes = []
        self._tasks = []
        self._started = 0

    def note(self, *fields):
        self.notes.append(["world", *fields])

    def spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    async def start_process(self):
        self._started += 1
        process = Process(self, f"p{self._started}")
        await process.start()
        self.processes.append(process)

    async def replace(self, process):
        if process in self.processes:
            self.processes.remove(process)
            await process.stop()
            await asyncio.sleep(self.random.choice((0, 0.3)))
            await self.start_process()

    async def cut_off(self, process):
        """The database is out of one process's reach. Past a lease, others take it for dead."""
        store, seconds = process.store, self.random.choice((0.3, 0.3, LEASE + 1.5, 12))
        self.database.faults["outage"] += 1
        store.away_until = max(store.away_until, asyncio.get_running_loop().time() + seconds)
        if seconds > LEASE:
            await asyncio.sleep(LEASE)
            process.witness.note("lost")
            self.database.alive.discard(store.worker)
            await asyncio.sleep(seconds - LEASE)
            if store in self.database.stores:
                self.database.alive.add(store.worker)

    async def _disturb(self):
        random, traffic = self.random, self.traffic
        self.spawn(traffic.act(self.processes[0], self.processes[0].witness, traffic.dispatch))
        for _ in range(random.randint(4, 14)):
            await asyncio.sleep(random.choice((0, 0.001, 0.01, 0.05, 0.3)))
            if not self.processes:
                continue
            process, luck = random.choice(self.processes), random.random()
            if luck < 0.04:
                self.spawn(self.cut_off(process))
            elif luck < 0.08:
                self.database.faults["restart"] += 1
                process.witness.note("lost")  # A handler that outlasts the grace is handed back while it runs.
                self.spawn(self.replace(process))
            elif luck < 0.3 and traffic.runs:
                self.spawn(traffic.follow(process, process.witness, random.choice(traffic.runs)))
            else:
                self.spawn(traffic.act(process, process.witness))

    async def _settle(self):
        """Attend to the runs until all have ended, or nothing has moved for a long time."""
        loop = asyncio.get_running_loop()
        calm_at = loop.time() + 1
        moved_at, last, pause = loop.time(), None, 0.05
        while loop.time() - moved_at < PATIENCE:
            await asyncio.sleep(pause)
            if loop.time() > calm_at:
                self.database.rates = {"lost notification": self.database.rates.get("lost notification", 0)}
            now = await self.database.fetch("SELECT count(*) FROM queuety_journal")
            moved_at, last, pause = (moved_at, now, min(2 * pause, 2)) if now == last else (loop.time(), now, 0.1)
            if all(task.done() for task in self._tasks) and not await self.database.fetch(ANYTHING_OPEN):
                return
            if self.processes:
                process = self.random.choice(self.processes)
                await self.traffic.act(process, process.witness, self.traffic.attend)

    async def run(self):
        for _ in range(self.random.randint(1, 3)):
            await self.start_process()
        if self.random.random() < 0.4:
            await self.processes[0].queues.set_group_budget(*METERED)
        self.database.rates = self._rates
        await self._disturb()
        await self._settle()
        for task in self._tasks:
            if task.done():
                task.result()
        covered = await audit(self.database.fetch, self.notes, self.database.unheard)
        waiting = [task.get_coro().__name__ for task in self._tasks if not task.done()]
        require(not waiting, f"Every run has ended, and callers still wait in {waiting}")
        return covered + self.database.faults

    async def close(self):
        self.database.rates = {}
        for task in self._tasks:
            task.cancel()
        for process in self.processes:
            await process.stop()


@contextlib.contextmanager
def _logged(note):
    collector = Reporter(note)
    logger = logging.getLogger("queuety_async")
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.ERROR)
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)
        logger.propagate = True


def simulate(seed, inspect=None):
    """Raise if the seed breaks a guarantee, else return what it covered. `inspect(world)` sees the end."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        world, loop = World(seed), runner.get_loop()
        loop.set_exception_handler(lambda _, context: world.note("problem", repr(context)))
        with determined(loop, world.random), _logged(world.note):
            try:
                return runner.run(world.run())
            except Exception as error:
                error.add_note(f"Replay: python -m faults.simulation --first {seed} --seeds 1 --verbose")
                raise
            finally:
                if inspect:
                    inspect(world)
                runner.run(world.close())


def _dump(world):
    for sql in ("id, status, head FROM queuety_runs", "* FROM queuety_lanes", "* FROM queuety_journal ORDER BY rowid"):
        for row in world.database.cursor.execute(f"SELECT {sql}"):
            click.echo(row)
    for line in world.notes:
        click.echo(line)


@click.command(help=__doc__)
@click.option("--seeds", default=1000, help="How many seeds to run.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--verbose", is_flag=True, help="Print the rows and what handlers saw.")
@planted.option
def main(seeds, first, verbose, plant):
    covered, failures, began = Counter(), 0, time.process_time()
    for seed in range(first, first + seeds):
        try:
            with planted.planted(plant):
                covered += simulate(seed, _dump if verbose else None)
        except Exception as error:
            if verbose:
                raise
            failures += 1
            click.echo(f"seed {seed}: {error!r:.400}")
    click.echo(", ".join(f"{name}: {count}" for name, count in sorted(covered.items())))
    click.echo(f"{seeds} seeds, {failures} failed, {(time.process_time() - began) / seeds * 1000:.0f} ms of CPU each")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
