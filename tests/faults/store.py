"""A store on which any call can be slow, fail, or be a process's last."""

import asyncio
import math
import sqlite3
from collections import Counter

from faults.internals import GARBAGE
from queuety_async import OutcomeUnknown, StoreUnavailable
from queuety_async.store import schema
from queuety_async.store.encryption import rows
from queuety_async.store.interface import Store
from queuety_async.store.sqlite import setup, writing
from queuety_async.store.sqlite.connection import query
from queuety_async.store.sqlite.store import DUE

POISON = "poison"
"""A database that is `picky` refuses a journal entry with this word, as it might a value that it cannot store."""
_ARCHIVED = ("runs", "journal", "definitions")


class Database:
    """What all the processes share. With `locking` they take turns, as on SQLite; without, commits collide."""

    def __init__(self, random, *, locking):
        self.random = random
        self.cursor = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512).cursor()
        for statement in schema.creation(setup.TYPES):
            self.cursor.execute(statement)
        for table in _ARCHIVED:
            self.cursor.execute(f"CREATE TABLE purged_{table} AS SELECT * FROM queuety_{table} WHERE 0")
            copy = ", ".join(
                f"OLD.{column[0]}" for column in self.cursor.execute(f"SELECT * FROM purged_{table}").description
            )
            self.cursor.execute(
                f"CREATE TRIGGER keep_{table} AFTER DELETE ON queuety_{table} "
                f"BEGIN INSERT INTO purged_{table} VALUES ({copy}); END"
            )
        self.picky = False
        self.clock_error = 0.0
        self.purged = {}
        """For each deleted run, the version that every stored run had just before."""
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

    def damage(self, run_id, column="head"):
        """Overwrite part of a run's row. Returns a function that restores it, unless it has been replaced since."""
        (good,) = self.cursor.execute(f"SELECT {column} FROM queuety_runs WHERE id = ?", [run_id]).fetchone() or [None]
        change = f"UPDATE {{}}_runs SET {column} = ? WHERE id = ? AND {column} = ?"
        self.cursor.execute(change.format("queuety"), (GARBAGE, run_id, good))
        self.faults["damaged run"] += 1
        return lambda: [self.cursor.execute(change.format(at), (good, run_id, GARBAGE)) for at in ("queuety", "purged")]

    def damage_records(self, pattern):
        self.cursor.execute("UPDATE queuety_records SET value = ? WHERE name LIKE ?", (GARBAGE, pattern))
        self.faults["damaged record"] += self.cursor.rowcount

    def unpurge(self):
        """Put the deleted runs back, for the audit. Returns the rows of theirs that had been left behind."""
        orphans = "SELECT run FROM {} WHERE run NOT IN (SELECT id FROM queuety_runs)"
        tables = (
            "queuety_journal",
            "queuety_artifacts",
            "queuety_workflow_dispatch_keys",
            "queuety_lanes",
            "queuety_tags",
            "queuety_failures",
        )
        left = [(table, *row) for table in tables for row in self.cursor.execute(orphans.format(table))]
        for table in _ARCHIVED:
            self.cursor.execute(f"INSERT OR IGNORE INTO queuety_{table} SELECT * FROM purged_{table}")
        return left


class SimulatedStore(Store):
    """The real SQL, with a random delay before and after each call. Without `on_crash`, it meets no fault."""

    def __init__(self, database, on_crash=None, skew=0.0):
        self._database = database
        self._on_crash = on_crash
        self._skew = skew
        self._has_turn = self._landed = self._gone = False
        self._news_at = 0.0
        self._ids_given = 0
        self._unheard = set()
        self.worker = None
        self.away_until = 0.0
        """Until then every call fails."""

    def now(self):
        return asyncio.get_running_loop().wall_clock() + self._database.clock_error + self._skew

    def _strikes(self, fault):
        return self._on_crash and self._database.strikes(fault)

    async def _hop(self):
        await asyncio.sleep(self._database.random.choice((0.0001, 0.0001, 0.0005, 0.004)))
        if self._gone:
            raise StoreUnavailable("The store is closed.")

    async def _call(self, work):
        await self._hop()
        if self.away_until > asyncio.get_running_loop().time() or self._strikes("failed read"):
            raise StoreUnavailable("The simulated database is away.")
        result = work(self._database.cursor)
        await self._hop()
        return result

    async def _maybe_crash(self, fault):
        if self._strikes(fault):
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

    async def open(self, *, create, on_notification):
        self._on_notification = on_notification
        self._database.stores.append(self)

    async def close(self):
        self.vanish()

    async def read(self, sql, *parameters):
        return await self._call(lambda cursor: query(cursor, sql, *parameters))

    fetch = execute = read

    async def lock(self, runs, records):
        await self._call(lambda cursor: None)
        await self._take_turn()

    async def _take_turn(self):
        if self._database.turn and not self._has_turn:
            await self._database.turn.acquire()
            self._has_turn = True

    async def due(self, wanted):
        found = await self._call(lambda cursor: [row for lane in sorted(wanted) for row in cursor.execute(DUE, lane)])
        return found if self._database.turn else [row for row in found if not self._strikes("skipped row")]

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
            if self._strikes("failed commit"):
                raise StoreUnavailable("The simulated disk is full.")
            if database.picky and any(POISON in rows.entry(self.keys, *entry) for entry in changes.journal):
                database.faults["refused write"] += 1
                raise sqlite3.DataError("The simulated database cannot store this.")
            unknown = self._strikes("unknown outcome")
            self._landed = not unknown or database.random.random() < 0.5
            if self._landed:
                versions = changes.deletes and dict(database.cursor.execute("SELECT id, version FROM queuety_runs"))
                writing.commit(database.cursor, changes)
                database.purged |= dict.fromkeys(changes.deletes, versions)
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
                    asyncio.get_running_loop().call_later(0.01, other._on_notification)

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

    async def take_notification(self):
        await self._call(lambda cursor: None)
        now = asyncio.get_running_loop().time()
        if now < self._news_at:
            return False
        # PostgreSQL looks now and then even without a notification, because a skipped row's holder may commit nothing.
        self._news_at = math.inf if self._database.turn else now + 0.9
        return True

    async def enlist(self, worker):
        self.worker = worker
        self._database.alive.add(worker)

    async def dead(self, workers):
        return await self._call(lambda cursor: sorted(set(workers) - self._database.alive))

    async def borrow(self, caller):
        return caller

    async def backup(self, path):
        raise NotImplementedError

    async def scrub(self):
        raise NotImplementedError
