"""Making a schema ready: checking that it is ours to use, and migrations."""

from __future__ import annotations

import zlib
from typing import NamedTuple

from queuety_async.errors import IncompatibleDatabase
from queuety_async.store import schema
from queuety_async.store.interface import PATIENCE
from queuety_async.store.postgres import dialect, privacy
from queuety_async.store.postgres.address import Address
from queuety_async.store.postgres.connection import Connection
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
        seen_at timestamptz NOT NULL,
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
_MIGRATION_LOCK = 0x71756575
_MIGRATING = 60 * PATIENCE


class _Pending(NamedTuple):
    schema: str
    statements: list[str]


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
    statements += schema.statements(stored, dialect.TYPES)
    statements += () if stored else _OWN_OBJECTS
    statements += [function.creation(name) for function in FUNCTIONS if function.name not in functions]
    if statements and name == "public":
        # Format 1 was left open, so leaving it closes everything. After that, what exists keeps its grants.
        statements.append(privacy.statement(() if stored == 1 < schema.FORMAT else [*tables, *sequences, *functions]))
    if any(function.name in forbidden for function in FUNCTIONS):
        raise IncompatibleDatabase(
            f"This role may not call the functions in {address.label}. As their owner, "
            f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {dialect.identifier(name)} to it."
        )
    return _Pending(name, statements)


async def prepare(connection: Connection, address: Address, *, create: bool) -> str:
    """Returns the schema's name. After an error, the caller closes the connection."""
    name, statements = await _pending(connection, address, create=create)
    if statements:
        turn = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}, {zlib.crc32(name.encode()) >> 1})"
        await connection.begin(turn, idle=PATIENCE, timeout=2 * PATIENCE)
        _, statements = await _pending(connection, address, create=create)
        in_schema = f"SET LOCAL search_path = {dialect.identifier(name)}"
        await connection.script(";\n".join([in_schema, *statements, "COMMIT"]), _MIGRATING)
    return name
