"""Every kind of connection that `connection=` takes, used as its own library intends, behind one interface."""

import asyncio
import contextlib
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.parse import urlsplit

import aiosqlite
import asyncpg
import psycopg
import psycopg.rows
import psycopg2
import sqlalchemy
from django.apps import apps
from django.conf import UserSettingsHolder, global_settings, settings
from django.db import ConnectionHandler, connections, transaction
from django.utils.connection import ConnectionProxy
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker

from queuety_async import SyncQueuety

SQLITE = ("sqlite3", "aiosqlite", "django", "session+pysqlite", "connection+pysqlite", "async session+aiosqlite")
POSTGRES = (
    *("asyncpg", "psycopg", "async psycopg", "psycopg2", "django"),
    *("session+psycopg", "scoped session+psycopg2", "connection+psycopg"),
    *("async session+asyncpg", "async connection+asyncpg", "async scoped session+psycopg"),
)
KINDS = {"sqlite": (*SQLITE, "async connection+aiosqlite"), "postgres": POSTGRES}


def is_postgres(database):
    return database.startswith("postgres")


def orders_table(database):
    return f"{database.partition('?schema=')[2]}.orders" if is_postgres(database) else "orders"


def engine_of(database, driver, **options):
    url = database.partition("?")[0].replace("postgresql", f"postgresql+{driver}")
    url = url if is_postgres(database) else f"sqlite+{driver}:///{database}"
    return (create_async_engine if driver in ("asyncpg", "aiosqlite") else sqlalchemy.create_engine)(url, **options)


class Own:
    """An application's connection. A blocking one lives on a thread of its own, as in a web server."""

    def __init__(self, kind, database, q):
        self.kind, self._database = kind, database
        self._blocking = "async" not in kind and kind != "aiosqlite"
        self._q = SyncQueuety(q) if self._blocking else q
        self._thread = ThreadPoolExecutor(1)
        self._cleanup = contextlib.AsyncExitStack()
        self._open = []

    async def _do(self, function, *args, **options):
        if self._blocking:
            return await asyncio.wrap_future(self._thread.submit(function, *args, **options))
        result = function(*args, **options)
        return await result if inspect.isawaitable(result) else result

    async def __aenter__(self):
        self._cleanup.callback(self._thread.shutdown)
        connect = self._sqlalchemy if "+" in self.kind else self._django if self.kind == "django" else self._driver
        self.connection = await self._do(connect)
        self._cleanup.push_async_callback(self._do, lambda: self.connection.close())
        return self

    async def __aexit__(self, *error):
        await self._cleanup.aclose()

    def _driver(self):
        url = self._database.partition("?")[0]
        if self.kind == "sqlite3":
            connection = sqlite3.connect(url)
            connection.row_factory, connection.text_factory = lambda cursor, row: {"row": row}, bytes
            return connection
        return {
            "aiosqlite": lambda: aiosqlite.connect(url),
            "asyncpg": lambda: asyncpg.connect(url, statement_cache_size=0),
            "psycopg": lambda: psycopg.connect(url, row_factory=psycopg.rows.dict_row),
            "async psycopg": lambda: psycopg.AsyncConnection.connect(url, row_factory=psycopg.rows.dict_row),
            "psycopg2": lambda: psycopg2.connect(url),
        }[self.kind]()

    def _sqlalchemy(self):
        form, driver = self.kind.split("+")
        if form.startswith("async") and driver == "psycopg":
            engine = create_async_engine(engine_of(self._database, driver).url)
        else:
            engine = engine_of(self._database, driver)
        self._cleanup.push_async_callback(self._do, engine.dispose)
        if form.endswith("connection"):
            return engine.connect()
        return {
            "session": lambda: sessionmaker(engine)(),
            "scoped session": lambda: scoped_session(sessionmaker(engine)),
            "async session": lambda: async_sessionmaker(engine)(),
            "async scoped session": lambda: async_scoped_session(async_sessionmaker(engine), asyncio.current_task),
        }[form]()

    def _django(self):
        self._cleanup.enter_context(mock.patch.dict(vars(settings), _wrapped=UserSettingsHolder(global_settings)))
        self._cleanup.enter_context(mock.patch.object(apps, "ready", True))
        options = {"ENGINE": "django.db.backends.sqlite3", "NAME": self._database}
        if is_postgres(self._database):
            url = urlsplit(self._database)
            options = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], "HOST": url.hostname}
            options |= {"PORT": url.port, "USER": url.username, "PASSWORD": url.password or ""}
        connections["own"] = ConnectionHandler({"default": {}, "own": options})["own"]
        return ConnectionProxy(connections, "own")

    async def execute(self, sql):
        if "+" in self.kind:
            await self._do(self.connection.execute, sqlalchemy.text(sql))
        elif self.kind in ("django", "psycopg2"):
            await self._do(lambda: self.connection.cursor().execute(sql))
        else:
            await self._do(self.connection.execute, sql)

    async def order(self, run=0):
        await self.execute(f"INSERT INTO {orders_table(self._database)} VALUES ({run})")

    async def begin(self):
        """A transaction, or inside one a savepoint. Nothing is sent where the library begins by itself."""
        nested, connection = bool(self._open), self.connection
        if self.kind == "django":
            block = transaction.atomic("own")
            await self._do(block.__enter__)
        elif self.kind == "asyncpg":
            block = connection.transaction()
            await block.start()
        elif nested and "+" in self.kind:
            block = await self._do(connection.begin_nested)
        elif nested:
            block = await self.execute("SAVEPOINT own")
        else:
            block = connection
        self._open.append(block)

    async def end(self, *, commit):
        block = self._open.pop()
        if self.kind == "django":
            await self._do(block.__exit__, None if commit else ValueError, None, None)
        elif block is None:
            await self.execute("RELEASE own" if commit else "ROLLBACK TO own")
        else:
            await self._do(block.commit if commit else block.rollback)

    @contextlib.asynccontextmanager
    async def transaction(self, *, commit=True):
        await self.begin()
        yield
        await self.end(commit=commit)

    async def call(self, method, *args, **options):
        """A call of the runtime with this connection."""
        return await self._do(getattr(self._q, method), *args, connection=self.connection, **options)


def rows(database, sql):
    """Run one statement on a connection of its own."""
    connect = psycopg.connect if is_postgres(database) else sqlite3.connect
    with contextlib.closing(connect(database.partition("?")[0])) as connection, connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None
