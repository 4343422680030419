"""One seed's processes, database and users, and the faults that they meet."""

import asyncio
from random import Random

from faults import internals
from faults.audit import audit
from faults.handlers import METERED, Witness
from faults.receiver import URL, Receiver
from faults.store import Database, SimulatedStore
from faults.traffic import Traffic
from faults.verdicts import Broken, expect, require
from support.keys import OLD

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
_LONGEST_STORY = 600


class Process(internals.Runtime):
    def __init__(self, world, name):
        random = world.random
        self.world = world
        self.crashed = False
        self.witness = Witness(name, random, self._write)
        self.witness.block, self.witness.crash = asyncio.get_running_loop().block, self.crash
        self.witness.obstacles = world.obstacles
        store = SimulatedStore(world.database, self.crash, random.uniform(0, world.skew))
        options = {"concurrency": random.choice((1, 2, 4, 100)), "lease": LEASE, "shutdown_grace": 0.1}
        super().__init__(store, deps=self.witness, **options | world.options)

    def _write(self, note):
        if not self.crashed:
            self.world.notes.append(note)

    def crash(self):
        if not self.crashed:
            self.witness.note("lost")
            self.crashed = True
            self.store.vanish()
            self.die()
            self.world.spawn(self.world.replace(self))

    async def stop(self):
        try:
            await super().stop()
        except asyncio.CancelledError:
            if not self.crashed or asyncio.current_task().cancelling():
                raise


class World:
    """With a `story`, other users only start work of their own, and leave the story's runs alone."""

    def __init__(self, seed, story):
        self.random = random = Random(seed)
        self._rates = {fault: random.uniform(0, top) for fault, top in FAULTS.items() if random.random() < 0.6}
        self._story = story
        self.squeezes = [name for name in internals.SQUEEZES if random.random() < 0.4]
        self.skew = random.choice((0, 0, 0.02))
        """How far the processes' clocks are apart."""
        self.database = Database(random, locking=random.random() < 0.5)
        self.traffic = Traffic(random, steers=not story, purges=True)
        self.receiver = Receiver(random, self.note)
        self.options = dict(story.options) if story else {}
        """Those of every worker."""
        self.options.setdefault("encryption_keys", [OLD] if seed % 3 == 2 else None)
        self.obstacles = {"always"}
        """What makes the handlers of stories fail, until a story takes it away."""
        self.notes = []
        self.processes = []
        self._clients = []
        self._tasks = []
        self._started = 0

    def note(self, *fields):
        self.notes.append(["world", *fields])

    def spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))

    async def client(self, capacity=None):
        """A runtime that meets no fault, and has nothing in memory yet."""
        capacity = capacity or self.options.get("capacity")
        options = {"capacity": capacity, "encryption_keys": self.options["encryption_keys"]}
        self._clients.append(client := internals.Runtime(SimulatedStore(self.database), worker=False, **options))
        await client.start()
        return client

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

    async def restart(self, process):
        self.database.faults["restart"] += 1
        process.witness.note("lost")  # A handler that outlasts the grace is handed back while it runs.
        await self.replace(process)

    async def cut_off(self, process, seconds=None):
        """The database is out of one process's reach. Past a lease, others take it for dead."""
        store, seconds = process.store, seconds or self.random.choice((0.3, 0.3, LEASE + 1.5, 12))
        self.database.faults["outage"] += 1
        self.note("storage fault")
        store.away_until = max(store.away_until, asyncio.get_running_loop().time() + seconds)
        if seconds > LEASE:
            await asyncio.sleep(LEASE)
            process.witness.note("lost")
            self.database.alive.discard(store.worker)
            await asyncio.sleep(seconds - LEASE)
            if store in self.database.stores:
                self.database.alive.add(store.worker)

    def set_clock(self, error):
        self.note("clock set")
        self.database.clock_error = error
        self.database.faults["fast clock"] += error > 0

    async def _run_fast(self):
        self.set_clock(self.random.choice((0.5, 20)))
        await asyncio.sleep(self.random.choice((0.05, 1)))
        self.set_clock(0)

    def damage(self, run_id, column="head"):
        self.note("damaged", run_id)
        self.note("provoked", "DamagedData")
        return self.database.damage(run_id, column)

    def damage_records(self, pattern):
        self.note("damaged", pattern)
        self.database.damage_records(pattern)

    async def _damage_something(self):
        if self.random.random() < 0.3:
            self.damage_records(self.random.choice(("limit:running:%", "roster", "activity:%")))
            return
        restore = self.damage(self.random.choice(self.traffic.runs), self.random.choice(("head", "origin")))
        await asyncio.sleep(self.random.choice((0.1, 1, 3)))
        restore()

    async def _disturb(self):
        random, traffic = self.random, self.traffic
        if not self._story:
            self.spawn(traffic.act(self.processes[0], self.processes[0].witness, traffic.opening))
        for _ in range(random.randint(0, 3) if self._story else random.randint(4, 14)):
            await asyncio.sleep(random.choice((0, 0.001, 0.01, 0.05, 0.3)))
            if not self.processes:
                continue
            process, luck = random.choice(self.processes), random.random()
            if luck < 0.04:
                self.spawn(self.cut_off(process))
            elif luck < 0.08:
                self.spawn(self.restart(process))
            elif luck < 0.095 and not self._story:
                self.spawn(self._run_fast())
            elif luck < 0.12 and traffic.runs and not self._story:
                self.spawn(self._damage_something())
            elif luck < 0.3 and traffic.runs:
                self.spawn(traffic.follow(process, process.witness, random.choice(traffic.runs)))
            else:
                self.spawn(traffic.act(process, process.witness, traffic.dispatch if self._story else None))

    def calm(self):
        self.database.rates = {"lost notification": self.database.rates.get("lost notification", 0)}

    async def _settle(self):
        """Attend to the runs until all have ended, or nothing has moved for a long time."""
        loop = asyncio.get_running_loop()
        loop.call_later(1, self.calm)
        moved_at, last, pause = loop.time(), None, 0.05
        while loop.time() - moved_at < PATIENCE:
            await asyncio.sleep(pause)
            now = await self.database.fetch("SELECT count(*) FROM queuety_journal")
            moved_at, last, pause = (moved_at, now, min(2 * pause, 2)) if now == last else (loop.time(), now, 0.1)
            if all(task.done() for task in self._tasks) and not await self.database.fetch(internals.ANYTHING_OPEN):
                return
            if self.processes:
                process = self.random.choice(self.processes)
                await self.traffic.act(process, process.witness, self.traffic.attend)

    async def subscribe(self, q, name, **options):
        secret = "whsec_" + f"{self.random.getrandbits(128):032x}"
        self.receiver.secrets[name] = await q.webhooks.add(name, URL + name, secret=secret, backoff=[0.05], **options)

    async def _prepare(self):
        for _ in range(self.random.randint(1, 3)):
            await self.start_process()
        first = self.processes[0]
        if self.random.random() < 0.4:
            await first.queues.set_group_budget(*METERED)
        if self.random.random() < 0.15 and not self._story:
            await self.subscribe(first, "endings", events=["completed", "failed", "cancelled"])
            self.note("subscribed")
        if self.skew:
            self.note("skewed", self.skew)
        if self._rates.keys() & {"failed commit", "unknown outcome", "failed read"}:
            self.note("storage fault")
        self.database.rates = self._rates

    async def _tell(self):
        if not self._story.alone:
            self.spawn(self._disturb())
        try:
            async with asyncio.timeout(_LONGEST_STORY):
                await self._story.tell(await self.client(), self)
        except TimeoutError:
            raise Broken(f"The story {self._story.name} never ended") from None
        self.database.faults[f"story {self._story.name}"] += 1

    async def run(self):
        await self._prepare()
        await (self._tell() if self._story else self._disturb())
        await self._settle()
        self.calm()
        for task in self._tasks:
            if task.done():
                task.result()
        waiting = [task.get_coro().__name__ for task in self._tasks if not task.done()]
        for process in self.processes if "small cache" in self.squeezes else ():
            await process.queues.resume("default")  # A commit, after which it evicts.
            require(process.cached_runs() <= internals.MOST_CACHED, f"{process.cached_runs()} runs stay in memory")
            self.database.faults["small cache"] += 1
        while self.processes:
            await self.processes.pop().stop()
        expect(self.database.unpurge(), [], "Rows of purged runs")
        covered = await audit(await self.client(), self.notes, self.database.unheard, self.database.purged)
        require(not waiting, f"Every run has ended, and callers still wait in {waiting}")
        return covered + self.database.faults

    async def close(self):
        self.database.rates = {}
        for task in self._tasks:
            task.cancel()
        for runtime in (*self.processes, *self._clients):
            await runtime.stop()
