"""Making a schema ready: checking that it is ours to use, its tables and functions, and its side of a migration."""

from __future__ import annotations

import asyncio
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from queuety_async.errors import IncompatibleDatabase, StoreUnavailable
from queuety_async.store import migrations, schema
from queuety_async.store.interface import PATIENCE, Conflict, Row
from queuety_async.store.migrations import MOVE_BOOKMARK, REMOVE_BOOKMARK, Migration, Rewrite
from queuety_async.store.postgres import dialect, privacy
from queuety_async.store.postgres.address import Address
from queuety_async.store.postgres.connection import Connection, Refused
from queuety_async.store.postgres.writing import FUNCTIONS

_OWN_OBJECTS = (
    "CREATE SEQUENCE queuety_ids",
    "CREATE SEQUENCE queuety_news",
    """CREATE TABLE queuety_writers (
        id text COLLATE "C" PRIMARY KEY,
        committed int8 NOT NULL,
        fenced int8 NOT NULL,
        used_at timestamptz NOT NULL
    )""",
    """CREATE TABLE queuety_heartbeats (
        worker text COLLATE "C" PRIMARY KEY,
        beat_at timestamptz NOT NULL,
        lease interval NOT NULL
    )""",
    # Room for a row's next version on the same page spares a step every index.
    "ALTER TABLE queuety_runs SET (fillfactor = 70)",
    # The default compression is several times slower. Not every server is built with this one.
    """DO $$ BEGIN
        EXECUTE 'ALTER TABLE queuety_journal ALTER events SET COMPRESSION lz4';
        EXECUTE 'ALTER TABLE queuety_runs ALTER head SET COMPRESSION lz4';
        EXECUTE 'ALTER TABLE queuety_artifacts ALTER content SET COMPRESSION lz4';
    EXCEPTION WHEN feature_not_supported OR syntax_error THEN END $$""",
    # Rows pass through these quickly, however few they hold. Truncating them would lock every worker out.
    *(
        f"ALTER TABLE {table} SET (autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = off)"
        for table in ("queuety_lanes", "queuety_records")
    ),
)
_SURVEY = """
    SELECT s.name, n.oid IS NOT NULL, current_setting('server_encoding'),
        ARRAY(SELECT relname::text FROM pg_class
              WHERE relnamespace = n.oid AND relkind = 'r' AND relname LIKE 'queuety\\_%'),
        ARRAY(SELECT proname::text FROM pg_proc WHERE pronamespace = n.oid AND proname LIKE 'queuety\\_%'),
        ARRAY(SELECT attname::text FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid
              WHERE relnamespace = n.oid AND relname = 'queuety_meta'),
        ARRAY(SELECT relname::text FROM pg_class
              WHERE relnamespace = n.oid AND relkind = 'S' AND relname LIKE 'queuety\\_%'),
        ARRAY(SELECT proname::text FROM pg_proc WHERE pronamespace = n.oid AND proname LIKE 'queuety\\_%'
              AND NOT has_function_privilege(oid, 'EXECUTE'))
    FROM (SELECT coalesce($1::text, current_schema())::name AS name) s LEFT JOIN pg_namespace n ON nspname = s.name"""
_OUR_FUNCTION = re.compile(r"queuety_[a-z]+_[0-9a-f]{8}")
_MIGRATION_LOCK = 0x71756575
_MIGRATING = 60 * PATIENCE
_WAITING_FOR_TABLES = PATIENCE / 2
"""Whoever wants a table queues behind a migration that waits for it, so it must not wait long."""
# However long its lease, a worker beats at least every `PATIENCE` seconds.
_RECENT_BEATS = f"""
    SELECT worker, {{0}} FROM queuety_heartbeats
    WHERE greatest({{0}}, pg_postmaster_start_time()) + least(lease, interval '{3 * PATIENCE} s') > clock_timestamp()"""
_LISTENING = 0.1


class _Pending(NamedTuple):
    schema: str
    stored: int
    functions: list[str]
    statements: list[str]
    """What makes the tables of an empty schema, and the functions that the present format lacks."""


async def _pending(connection: Connection, address: Address, *, create: bool) -> _Pending:
    """Only reads."""
    survey = await connection.fetch(_SURVEY, [address.schema])
    name, exists, encoding, tables, functions, columns, sequences, forbidden = survey[0]
    if name is None:
        raise IncompatibleDatabase(f"{address.label} has no default schema for this role. Add ?schema=NAME to the URL.")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise IncompatibleDatabase(f"{address.label} is encoded in {encoding}. Use one made with ENCODING 'UTF8'.")
    ours = {"name", "value"} <= set(columns)
    rows = await connection.fetch(*dialect.translate(schema.FORMAT_QUERY, name)) if ours else []
    stored = schema.check(f"Schema {name!r} of {address.label}", tables, rows[0][0] if rows else None, create=create)
    statements = [] if exists else [f"CREATE SCHEMA {dialect.identifier(name)}"]
    if not stored:
        statements += [*schema.creation(dialect.TYPES), *_OWN_OBJECTS]
    if stored in (0, schema.FORMAT):
        statements += [function.creation(name) for function in FUNCTIONS if function.name not in functions]
    if statements and name == "public":
        statements.append(privacy.statement(spared=[*tables, *sequences, *functions]))
    if any(function.name in forbidden for function in FUNCTIONS):
        raise IncompatibleDatabase(
            f"This role may not call the functions in {address.label}. As their owner, "
            f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {dialect.identifier(name)} to it."
        )
    return _Pending(name, stored, functions, statements)


async def _take_turn(connection: Connection, name: str) -> None:
    """Open the one transaction that may change the schema's tables and functions."""
    turn = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}, {zlib.crc32(name.encode()) >> 1})"
    in_schema = f"SET LOCAL search_path = {dialect.identifier(name)}"
    await connection.begin(f"{turn}; {in_schema}", idle=PATIENCE, timeout=2 * PATIENCE)


async def _commit(connection: Connection, statements: Sequence[str]) -> None:
    await connection.script(";\n".join([*statements, "COMMIT"]), _MIGRATING)


async def _create_missing(connection: Connection, address: Address, *, create: bool) -> _Pending:
    found = await _pending(connection, address, create=create)
    if found.statements:
        await _take_turn(connection, found.schema)
        found = await _pending(connection, address, create=create)
        await _commit(connection, found.statements)
    return found


async def prepare(connection: Connection, address: Address, *, create: bool) -> str:
    """Returns the schema's name. After an error, the caller closes the connection."""
    found = await _create_missing(connection, address, create=create)
    await migrations.upgrade(_Upgrade(connection, address, found.schema))
    if 0 < found.stored < schema.FORMAT:
        await _create_missing(connection, address, create=create)
    return found.schema


class _Upgrade:
    """The `migrations.Database` of a schema."""

    def __init__(self, connection: Connection, address: Address, name: str) -> None:
        self.label = f"Schema {name!r} of {address.label}"
        self._connection = connection
        self._address = address
        self._name = name

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._connection.fetch(*dialect.translate(sql, self._name, parameters), timeout=_MIGRATING)

    async def begin(self, migration: Migration) -> None:
        """A worker that was killed leaves a heartbeat behind, so only a new one shows that it is alive."""
        first: dict[str, Any] | None = None
        while beats := await self._begin_if_silent(migration):
            if first is None:
                first = beats
                migrations.log.info("Waiting to see whether the workers of %s have stopped.", migration.release)
            if alive := [worker for worker, beat in beats.items() if beat != first.get(worker)]:
                raise migrations.refusal(self.label, migration, alive)
            await asyncio.sleep(_LISTENING)

    async def _begin_if_silent(self, migration: Migration) -> dict[str, Any]:
        """Returns the recent heartbeats that kept it from beginning."""
        await _take_turn(self._connection, self._name)
        found = await _pending(self._connection, self._address, create=False)
        due = found.stored == migration.source
        beats = await self.fetch(_RECENT_BEATS.format(migration.heartbeat_column)) if due else ()
        try:
            await _commit(self._connection, self._beginning(migration, found.functions) if due and not beats else ())
        except Conflict:
            raise StoreUnavailable(
                f"{self.label} cannot be migrated while another transaction is using its tables, such as a backup "
                "or one that has dispatched with connection=. Try again when that has ended."
            ) from None
        except Refused as refusal:
            raise IncompatibleDatabase(
                f"{refusal} It has format {migration.source}. Run `queuety migrate` as the owner of its tables."
            ) from None
        return {row[0]: row[1] for row in beats}

    def _beginning(self, migration: Migration, functions: Sequence[str]) -> list[str]:
        statements = [
            f"SET LOCAL lock_timeout = {_WAITING_FOR_TABLES * 1000:.0f}",
            "LOCK TABLE queuety_meta",
            *migration.beginning(dialect.TYPES),
            *migration.postgres_statements,
        ]
        # Whoever may write runs will have to write the new tables too.
        statements.append(privacy.LIKE_RUNS)
        kept = {function.name for function in FUNCTIONS}
        statements += [f"DROP FUNCTION {name}" for name in filter(_OUR_FUNCTION.fullmatch, {*functions} - kept)]
        if migration.resets_grants and self._name == "public":
            statements.append(privacy.statement())
        return statements

    async def advance(self, old: str, new: str, rewrite: Rewrite, rows: Sequence[Row]) -> bool:
        keys, texts = [row[0] for row in rows], [row[1] for row in rows]
        array, given = ("text::int8[]", dialect.numbers(keys)) if rewrite.key_type is int else ("text[]", keys)
        sql = f"""
            WITH moved AS ({MOVE_BOOKMARK}), written AS (
                UPDATE {rewrite.table} t SET {rewrite.column} = v.text FROM unnest($3::{array}, $4::text[]) v(key, text)
                WHERE t.{rewrite.key} = v.key AND EXISTS (SELECT FROM moved))
            SELECT FROM moved"""
        return len(await self.fetch(sql, old, new, given, texts)) > 0

    async def finish(self, bookmark: str) -> None:
        await self.fetch(REMOVE_BOOKMARK, bookmark)
