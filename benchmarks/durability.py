"""Proof that a system's commits are synced, read from the connections that it really writes through."""

import contextlib
import sqlite3

import asyncpg

from .systems import is_postgres

SQLITE_FULL = 2


class SqliteWatch:
    """Sees every connection opened from now on, since `PRAGMA synchronous` belongs to a connection.

    Each is read as it closes, or else by `verify`: a statement from outside would upset one still in use.
    """

    def __init__(self):
        self._connections = []
        self._settings = set()
        connect, read = sqlite3.connect, self._read

        def watching(*arguments, factory=sqlite3.Connection, **options):
            class Watched(factory):
                def close(self):
                    read(self)
                    super().close()

            connection = connect(*arguments, factory=Watched, **options | {"check_same_thread": False})
            self._connections.append(connection)
            return connection

        sqlite3.connect = sqlite3.dbapi2.connect = watching

    def _read(self, connection):
        with contextlib.suppress(sqlite3.ProgrammingError):  # It was read when it was closed.
            if not sqlite3.Cursor(connection).execute("PRAGMA page_count").fetchall()[0][0] > 1:
                return  # An empty file that serves as a lock holds nothing to sync.
            [(level,)] = sqlite3.Cursor(connection).execute("PRAGMA synchronous")
            [(journal,)] = sqlite3.Cursor(connection).execute("PRAGMA journal_mode")
            self._settings.add((level, journal))

    def verify(self):
        """Once the system has stopped, describe its settings. Raise unless they were fully synced."""
        for connection in self._connections:
            self._read(connection)
        levels, journals = map(set, zip(*self._settings, strict=True))
        found = f"synchronous={_listed(levels)}, journal_mode={_listed(journals)}"
        if min(levels) < SQLITE_FULL or journals & {"off", "memory"}:
            raise RuntimeError(f"Not fully synced: {found}")
        return found


async def verify_postgres(database, write):
    """Describe the settings that `write()` commits under, or None on SQLite. Raise unless fully synced."""
    if not is_postgres(database):
        return None
    # A session or a single transaction can turn synchronous_commit off, so a trigger on each of the
    # system's tables reports it from inside. This runs after the timing, which it would slow.
    connection = await asyncpg.connect(database)
    tables = await connection.fetch(
        "SELECT relid::regclass::text AS name, relpersistence = 'p' AS logged"
        " FROM pg_stat_user_tables JOIN pg_class ON oid = relid"
    )
    await connection.execute(
        "CREATE TABLE public.seen (setting text);"
        "CREATE FUNCTION public.see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO public.seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$"
    )
    for table in tables:
        await connection.execute(
            f"CREATE TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON {table['name']} EXECUTE FUNCTION public.see()"
        )
    await write()
    settings = {row["setting"] for row in await connection.fetch("SELECT DISTINCT setting FROM public.seen")}
    fsync = await connection.fetchval("SHOW fsync")
    await connection.close()
    unlogged = [table["name"] for table in tables if not table["logged"]]
    found = f"synchronous_commit={_listed(settings)}, fsync={fsync}"
    if settings != {"on"} or fsync != "on" or unlogged:
        raise RuntimeError(f"Not fully synced: {found}, unlogged tables: {unlogged}")
    return found


def _listed(values):
    return "/".join(sorted(map(str, values)))
