"""The store interface on a PostgreSQL schema."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

from queuety_async.core.journal import Changes
from queuety_async.core.model.lanes import LIMITED
from queuety_async.errors import IncompatibleDatabase, OutcomeUnknown, StoreUnavailable
from queuety_async.store.cache import DEFINITION_TRUST
from queuety_async.store.callers.drivers import Caller, PostgresCaller
from queuety_async.store.interface import PATIENCE, Conflict, Row, Session, Store, Wanted, elsewhere
from queuety_async.store.postgres import address, dialect, heartbeat, setup, writing
from queuety_async.store.postgres.clock import ServerClock
from queuety_async.store.postgres.connection import DRIVER_ERRORS, Connection, Lost, Pool, Refused, Silent, sort_error
from queuety_async.store.postgres.notifications import Notifications

DUE: Final = f"""
    SELECT found.* FROM unnest(
        $1::text[], $2::text::int8[], $3::text::int8[], $4::text::int8[], $5::text::int8[]
    ) wanted(lane, highest, most, rank, run), LATERAL (
        SELECT l.lane, l.rank, l.run, r.id IS NULL FROM (
            SELECT * FROM queuety_lanes
            WHERE lane = wanted.lane AND (rank, run) >= (wanted.rank, wanted.run) AND rank <= wanted.highest
            ORDER BY rank, run OFFSET 0
        ) l LEFT JOIN LATERAL (SELECT id FROM queuety_runs WHERE id = l.run FOR UPDATE SKIP LOCKED) r ON true
        WHERE r.id IS NOT NULL OR left(l.lane, 1) = '{LIMITED}'
        LIMIT wanted.most
    ) found"""
"""The last column marks a run that another has locked. Those are listed only in the lanes of shared limits."""
_NEW_IDS = "SELECT nextval('queuety_ids') FROM generate_series(1, $1::int)"
_FORGET_WRITER = "DELETE FROM queuety_writers WHERE id = $1 AND fenced = 0"
_FORGET_THE_LONG_GONE = """
    WITH writers AS (DELETE FROM queuety_writers WHERE id IN (
        SELECT id FROM queuety_writers WHERE used_at < now() - interval '7 days' FOR UPDATE SKIP LOCKED))
    DELETE FROM queuety_heartbeats WHERE worker IN (
        SELECT worker FROM queuety_heartbeats WHERE beat_at + lease < now() - interval '7 days' FOR UPDATE SKIP LOCKED)
"""
_TABLES = """
    SELECT format('%I.%I', schemaname, tablename), pg_has_role(tableowner, 'USAGE') FROM pg_tables
    WHERE schemaname = $1 AND tablename LIKE 'queuety\\_%'"""
_WHERE = "SELECT current_database()::text, date_part('epoch', pg_postmaster_start_time())::numeric(20, 3)::text"
_ABORTED = "25P02"
# Every commit reads the format first, and keeps its lock on that table until its transaction ends.
_COMMITTING = """
    SELECT virtualtransaction FROM pg_locks WHERE relation = 'queuety_meta'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

_READERS = 3
_BETWEEN_LOOKS = 0.05
_HOLDING_LOCKS = 1.0
"""Seconds of silence after which the server ends a transaction, so that a frozen process holds nobody up."""
_LEAVING = 2.0
_SCRUBBING = 86400.0
_DEFINITIONS_KEPT = 2048


class PostgresStore(Store):
    _schema: str
    _notifications: Notifications
    is_server = True

    def __init__(self, url: str, lease: float) -> None:
        self._address = address.parse(url)
        self._lease = lease
        self._id = uuid.uuid4().hex
        self._batch = 0
        self._unresolved = False
        self._writer = Connection(self._address)
        self._readers = Pool(self._address, _READERS)
        self._heartbeat: heartbeat.Heartbeat | None = None
        self._clock = ServerClock()
        self._where: tuple[str, ...] = ()
        """The answer to `_WHERE`, as last seen."""
        self._opened = False
        self._definitions: dict[str, float] = {}
        """Until when each definition stored for a caller's transaction is taken to be still there."""

    async def open(self, *, create: bool, on_notification: Callable[[], None]) -> None:
        try:
            self._schema = await setup.prepare(self._writer, self._address, create=create)
            await self._clock.ask(self._writer, "SELECT 1")
        except Refused as refusal:
            raise IncompatibleDatabase(f"{refusal} Check the URL and the role's rights.") from None
        except Conflict:
            raise StoreUnavailable(f"Another transaction is changing {self._address.label}. Try again.") from None
        self._notifications = Notifications(self._address, self._schema, self._id, on_notification, self._clock)
        self._opened = True

    async def close(self) -> None:
        opened, self._opened = self._opened, False
        try:
            if opened:
                with contextlib.suppress(TimeoutError, StoreUnavailable, Conflict):
                    async with asyncio.timeout(_LEAVING):
                        await self._leave()
        finally:
            self._writer.close()
            self._readers.close()
            if opened:
                await self._notifications.close()

    async def _leave(self) -> None:
        if self._heartbeat:
            await self._heartbeat.stop()
        await self.unlock()
        if self._heartbeat:
            await self.fetch(heartbeat.LEAVE, self._heartbeat.worker)
        # A row that has fenced a batch stays: that batch may still be on its way.
        if self._batch and not self._unresolved:
            await self.fetch(_FORGET_WRITER, self._id)
        await self._notifications.flush()

    def now(self) -> float:
        return self._clock.now()

    async def read(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._readers.read(*dialect.translate(sql, self._schema, parameters))

    execute = read

    async def outwait(self) -> None:
        holders = {row[0] for row in await self.read(_COMMITTING)}
        while holders:
            await asyncio.sleep(_BETWEEN_LOOKS)
            holders &= {row[0] for row in await self.read(_COMMITTING)}

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        # If the server has ended the transaction, this goes on without its locks. `commit` checks everything.
        return await self._writer.query(*dialect.translate(sql, self._schema, parameters))

    async def lock(self, runs: Collection[int], records: Collection[str]) -> None:
        await self._writer.begin(writing.locking(self._schema, runs, records), idle=_HOLDING_LOCKS)

    async def due(self, wanted: Sequence[Wanted]) -> Sequence[Row]:
        lanes, *numbers = zip(*wanted, strict=True)
        rows, blocked = [], set()
        for lane, rank, run, locked in await self.fetch(DUE, lanes, *map(dialect.numbers, numbers)):
            if locked:
                blocked.add(lane)
            elif lane not in blocked:
                rows.append((lane, rank, run))
        if blocked:
            self._notifications.expect()
        return rows

    async def new_ids(self, count: int) -> Sequence[int]:
        return [row[0] for row in await self.fetch(_NEW_IDS, count)]

    async def commit(self, changes: Changes) -> None:
        if changes.read_only:
            accepted = (await self._writer.query(*writing.verifying(self._schema, changes)))[0][0]
            await self.unlock()
        else:
            self._batch += 1
            accepted = await self._write(writing.committing(self._schema, changes, self.now(), self._id, self._batch))
        if not accepted:
            raise Conflict

    async def _write(self, statement: writing.Statement) -> bool:
        writer = self._writer
        accepted = None
        if writer.in_transaction:
            try:
                accepted = (await writer.fetch(*statement))[0][0]
            except Lost as lost:
                # With no COMMIT sent, nothing can have landed. Usually the locks were just held too long.
                if isinstance(lost, Silent):
                    raise
        self._unresolved = True
        try:
            if accepted is None:
                accepted = (await writer.fetch(*statement))[0][0]
            else:
                await writer.script("COMMIT", statement.timeout)
        except Lost as lost:
            raise OutcomeUnknown(str(lost)) from None
        except Exception:
            self._unresolved = False
            raise
        self._unresolved = False
        if accepted:
            self._notifications.announce()
        return bool(accepted)

    async def unlock(self) -> None:
        if self._writer.in_transaction:
            with contextlib.suppress(StoreUnavailable):
                await self._writer.script("ROLLBACK", _HOLDING_LOCKS)

    async def landed(self) -> bool:
        fencing = dialect.translate(writing.FENCE, self._schema, (self._id, self._batch))
        try:
            rows = await self._writer.query(*fencing, timeout=PATIENCE / 2)
        except Conflict:
            raise StoreUnavailable(f"{self._address.label} is still working on the commit.") from None
        self._unresolved = False
        self._notifications.announce()
        return bool(rows[0][0])

    async def take_notification(self) -> bool:
        return self._notifications.take()

    async def enlist(self, worker: str) -> None:
        await self.fetch(_FORGET_THE_LONG_GONE)
        self._heartbeat = heartbeat.Heartbeat(self._address, self._schema, worker, self._lease)
        await self._heartbeat.start(self._writer)

    async def dead(self, workers: Collection[str]) -> Collection[str]:
        in_doubt = self._heartbeat and self._heartbeat.in_doubt
        alive = {row[0] for row in await self.read(heartbeat.LISTED if in_doubt else heartbeat.ALIVE, [*workers])}
        return [worker for worker in workers if worker not in alive]

    async def backup(self, path: str) -> None:
        raise ValueError(
            "backup() copies a SQLite file. Back up PostgreSQL with pg_dump "
            f"(--schema={self._schema}) or with the server's own backups."
        )

    async def scrub(self) -> None:
        connection = Connection(self._address)
        with contextlib.closing(connection):
            tables = await connection.query(_TABLES, [self._schema])
            if not all(owned for _, owned in tables):  # The server would only warn, and skip them.
                raise IncompatibleDatabase(f"Only the owner of the tables in {self._address.label} can scrub them.")
            # ANALYZE too, because the planner's statistics quote a sample of the rows.
            await connection.script(f"VACUUM (ANALYZE) {', '.join(name for name, _ in tables)}", _SCRUBBING)

    def stalled(self) -> None:
        """The server sees to it: see `_HOLDING_LOCKS`."""

    async def pending(self, keys: Collection[str], records: Collection[str]) -> Collection[str]:
        return {row[0] for row in await self.read(writing.PENDING, [*keys], [*records])}

    async def borrow(self, caller: Caller) -> Session | None:
        if not isinstance(caller, PostgresCaller):
            raise elsewhere("a SQLite file", self._address.label)
        borrowed = _Borrowed(self, caller)
        name, started = theirs = tuple((await borrowed.fetch(_WHERE))[0])
        if theirs != self._where:  # Not asked yet, or the server has restarted since.
            self._where = tuple((await self.read(_WHERE))[0])
        if theirs != self._where:
            raise elsewhere(
                f"{name!r} on {'this' if started == self._where[1] else 'another'} server", self._address.label
            )
        return borrowed if caller.in_transaction else None

    async def _store_definitions(self, changes: Changes) -> None:
        """Apart, or a caller's transaction would hold up every other dispatch of the same workflow."""
        now, trusted = time.monotonic(), self._definitions
        if lacking := {key: each for key, each in changes.definitions.items() if trusted.get(key, now) <= now}:
            await self._readers.read(*writing.committing(self._schema, Changes(definitions=lacking), self.now())[:2])
            if len(trusted) > _DEFINITIONS_KEPT:
                trusted.clear()
            trusted.update(dict.fromkeys(lacking, now + DEFINITION_TRUST))
        changes.definitions = {}


class _Borrowed:
    """Reads and writes in a caller's transaction, and leaves its settings as they were."""

    holds_the_writer = False

    def __init__(self, store: PostgresStore, caller: PostgresCaller) -> None:
        self._store = store
        self._caller = caller
        self.keys = store.keys

    async def _run(self, sql: str, parameters: Sequence[Any] = (), timeout: float = PATIENCE) -> Sequence[Row]:
        try:
            return await self._caller.fetch(sql, parameters, timeout)
        except DRIVER_ERRORS as error:
            if getattr(error, "sqlstate", None) == _ABORTED:
                raise ValueError(
                    "An earlier statement has failed the transaction of connection=. Roll it back."
                ) from None
            raise sort_error(error, "The connection given as connection=") from None

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._run(*dialect.translate(sql, self._store._schema, parameters))

    async def new_ids(self, count: int) -> Sequence[int]:
        return [row[0] for row in await self.fetch(_NEW_IDS, count)]

    async def commit(self, changes: Changes) -> None:
        store, accepted = self._store, False
        await store._store_definitions(changes)
        sql, parameters, timeout = writing.committing(store._schema, changes, store.now())
        await self._run("SAVEPOINT queuety")
        try:
            accepted, transaction = (await self._run(f"{sql}, txid_current()", parameters, timeout))[0]
        finally:
            if not accepted:
                await self._run("ROLLBACK TO queuety")
            await self._run("RELEASE queuety")
        if not accepted:
            raise Conflict
        store._notifications.announce_after(transaction)
