"""An event loop whose time jumps, and a store on which any call can be slow, fail, or be a process's last."""

import asyncio
import contextlib
import math
import sqlite3
import sys
import time
import uuid
from collections import Counter
from random import Random
from types import SimpleNamespace
from unittest import mock

from faults.audit import Broken
from queuety_async import OutcomeUnknown, StoreUnavailable
from queuety_async.runtime import engine
from queuety_async.store import schema
from queuety_async.store.interface import Store
from queuety_async.store.sqlite import setup, writing
from queuety_async.store.sqlite.connection import query
from queuety_async.store.sqlite.store import DUE

EPOCH = 1_800_000_000.0
_MOST_TURNS = 300_000


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._turns = 0
        self._selector = SimpleNamespace(select=self._jump)

    def _jump(self, seconds):
        self._turns += 1
        if seconds is None or self._turns == _MOST_TURNS:
            raise Broken("Everything waits for ever." if seconds is None else "Something spins.")
        self._now += seconds

    def time(self):
        return self._now

    def wall_clock(self):
        return EPOCH + self._now

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


@contextlib.contextmanager
def determined(loop, random):
    """Give the engine the loop's clocks and seeded randomness, and no threads."""
    modules = {
        time: SimpleNamespace(time=loop.wall_clock, monotonic=loop.time),
        uuid: SimpleNamespace(uuid4=lambda: uuid.UUID(int=random.getrandbits(128))),
    }
    stand_ins = {
        "random": SimpleNamespace(Random=lambda: Random(random.random())),
        "Watchdog": lambda _: SimpleNamespace(stop=lambda: None),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(engine, **stand_ins))
        for name, module in [*sys.modules.items()]:
            for real, stand_in in modules.items() if name.startswith("queuety_async.") else ():
                if vars(module).get(real.__name__) is real:
                    stack.enter_context(mock.patch.object(module, real.__name__, stand_in))
        yield


class Database:
    """What all the processes share. With `locking` they take turns, as on SQLite; without, commits collide."""

    def __init__(self, random, *, locking):
        self.random = random
        self.cursor = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512).cursor()
        for statement in schema.creation(setup.TYPES):
            self.cursor.execute(statement)
        self.turn = asyncio.Lock() if locking else None
        self.rates = {}
        """The chance of each fault, wherever it can strike."""
        self.faults = Counter()
        self.stores = []
        self.alive = set()
        self.unheard = set()
        """The journal entries of commits whose process ended before it learnt that they had landed."""

    def strikes(self, fault):
        struck = self.random.random() < self.rates.get(fault, 0)
        self.faults[fault] += struck
        return struck

    async def fetch(self, sql, *parameters):
        return query(self.cursor, sql, *parameters)


class SimulatedStore(Store):
    """The real SQL, with a random delay before and after each call."""

    def __init__(self, database, on_crash):
        self._database = database
        self._on_crash = on_crash
        self._has_turn = self._landed = self._gone = False
        self._news_at = 0.0
        self._ids_given = 0
        self._unheard = set()
        self.worker = None
        self.away_until = 0.0
        """Until then every call fails."""

    async def _hop(self):
        await asyncio.sleep(self._database.random.choice((0.0001, 0.0001, 0.0005, 0.004)))
        if self._gone:
            raise StoreUnavailable("The store is closed.")

    async def _call(self, work):
        await self._hop()
        if self.away_until > asyncio.get_running_loop().time() or self._database.strikes("failed read"):
            raise StoreUnavailable("The simulated database is away.")
        result = work(self._database.cursor)
        await self._hop()
        return result

    async def _maybe_crash(self, fault):
        if self._database.strikes(fault):
            self._on_crash()
            await asyncio.Future()

    def vanish(self):
        """The process is dead: nothing more of it reaches the database."""
        self._gone = True
        self._database.unheard |= self._unheard
        self._database.alive.discard(self.worker)
        if self in self._database.stores:
            self._database.stores.remove(self)
        self.stalled()

    async def open(self, *, create, on_news):
        self._on_news = on_news
        self._database.stores.append(self)

    async def close(self):
        self.vanish()

    async def read(self, sql, *parameters):
        return await self._call(lambda cursor: query(cursor, sql, *parameters))

    fetch = read

    async def lock(self, runs, records):
        await self._call(lambda cursor: None)
        await self._take_turn()

    async def _take_turn(self):
        if self._database.turn and not self._has_turn:
            await self._database.turn.acquire()
            self._has_turn = True

    async def due(self, wanted):
        rows = await self._call(lambda cursor: [row for lane in sorted(wanted) for row in cursor.execute(DUE, lane)])
        return rows if self._database.turn else [row for row in rows if not self._database.strikes("skipped row")]

    async def new_ids(self, count):
        ((last,),) = await self.fetch("SELECT value FROM queuety_meta WHERE name = 'last_id'")
        self._ids_given = max(self._ids_given, last) + count
        return range(self._ids_given - count + 1, self._ids_given + 1)

    async def commit(self, changes):
        database = self._database
        try:
            if changes.read_only:
                return await self._call(lambda cursor: writing.verify(cursor, changes))
            await self.lock((), ())
            await self._maybe_crash("crash before commit")
            if database.strikes("failed commit"):
                raise StoreUnavailable("The simulated disk is full.")
            unknown = database.strikes("unknown outcome")
            self._landed = not unknown or database.random.random() < 0.5
            if self._landed:
                writing.commit(database.cursor, changes)
                self._unheard = {entry[:2] for entry in changes.journal}
                self._tell_others()
                await self._maybe_crash("crash after commit")
        finally:
            await self.unlock()
        await self._hop()
        if unknown:
            raise OutcomeUnknown("The simulated connection was cut.")
        self._unheard = set()

    def _tell_others(self):
        for other in self._database.stores:
            if other is not self:
                other._news_at = 0.0
                if not self._database.strikes("lost notification"):
                    asyncio.get_running_loop().call_later(0.01, other._on_news)

    async def unlock(self):
        self._ids_given = 0
        self.stalled()

    def stalled(self):
        if self._has_turn:
            self._has_turn = False
            self._database.turn.release()

    async def landed(self):
        await self._call(lambda cursor: None)
        self._unheard = set()
        return self._landed

    async def has_news(self):
        await self._call(lambda cursor: None)
        now = asyncio.get_running_loop().time()
        if now < self._news_at:
            return False
        # PostgreSQL looks now and then even without news, because a skipped row's holder may commit nothing.
        self._news_at = math.inf if self._database.turn else now + 0.9
        return True

    async def enlist(self, worker):
        self.worker = worker
        self._database.alive.add(worker)

    async def dead(self, workers):
        return await self._call(lambda cursor: sorted(set(workers) - self._database.alive))

    async def backup(self, path):
        raise NotImplementedError
