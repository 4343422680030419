"""One connection that reconnects, gives up in time, and sorts the driver's errors into the store's."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, TypeVar

import asyncpg

from queuety_async.errors import StoreUnavailable
from queuety_async.store.interface import PATIENCE, Conflict, Row
from queuety_async.store.postgres.address import Address

if TYPE_CHECKING:
    from asyncpg.prepared_stmt import PreparedStatement

T = TypeVar("T")

PLANNER: Final = (
    "plan_cache_mode = force_generic_plan",
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_hashjoin = off",
    "enable_mergejoin = off",
    "enable_sort = off",
    "jit = off",
)
"""A plan is made once and kept, so it must be one that is still right when an empty table has grown."""

DRIVER_ERRORS: Final = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

_SESSION = "".join(
    f"SET {setting};"
    for setting in (*PLANNER, "default_transaction_isolation = 'read committed'", "client_min_messages = error")
)
_CONFLICTS = ("23505", "40001", "40P01", "55P03")
_BAD_DATA = ("21", "22", "23", "54")
_MISCONFIGURED = ("28", "3D", "42")
_CONNECTING = PATIENCE / 2
_STATEMENTS_KEPT = 256


class Lost(StoreUnavailable):
    """The connection broke after a statement was sent, so the server may have carried it out."""


class Silent(Lost):
    """The server did not answer in time."""


class Refused(StoreUnavailable):
    """The server is there, but the role, its password, its rights or a name is wrong."""


def sort_error(error: Exception, label: str) -> Exception:
    state: str = getattr(error, "sqlstate", None) or ""
    # The message alone: the driver's own text adds details that quote the stored values.
    message = str(getattr(error, "message", None) or error).rstrip(".")
    if state in _CONFLICTS:
        return Conflict()
    if state.startswith(_BAD_DATA) or isinstance(error, ValueError):
        return ValueError(f"{label} cannot take a value: {message}.")
    if isinstance(error, TimeoutError):
        return Silent(f"{label} did not answer in time.")
    if state.startswith(_MISCONFIGURED):
        return Refused(f"{label}: {message}.")
    rolled_back = getattr(error, "severity_en", None) == "ERROR" and not state.startswith("08")
    return (StoreUnavailable if rolled_back else Lost)(f"{label}: {message}.")


class Connection:
    """For one task at a time. A call that is cancelled or times out drops the connection, and the next makes one."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._driver: asyncpg.Connection[Any] | None = None
        self._statements: dict[str, PreparedStatement[Any]] = {}
        self._closed = False
        self.direct = False
        """Whether the session is ours alone. Behind a pooler nothing outlasts a transaction."""

    @property
    def connected(self) -> bool:
        return self._driver is not None and not self._driver.is_closed()

    @property
    def in_transaction(self) -> bool:
        return self._driver is not None and not self._driver.is_closed() and self._driver.is_in_transaction()

    async def _connect(self) -> asyncpg.Connection[Any]:
        self.drop()
        label = self._address.label
        try:
            async with asyncio.timeout(_CONNECTING):
                if not self._closed:
                    self._driver = await asyncpg.connect(self._address.dsn, statement_cache_size=0)
                if self._closed or not (driver := self._driver):
                    raise ConnectionError("the runtime has stopped")
                # A pooler makes up the process id that it announces.
                self.direct = await driver.fetchval("SELECT pg_backend_pid()") == driver.get_server_pid()
                if self.direct:
                    await driver.execute(_SESSION)
                return driver
        except BaseException as error:
            self.drop()
            if isinstance(error, ValueError | OverflowError):
                raise Refused(f"{label}: the URL has a bad option ({error}).") from None
            if not isinstance(error, DRIVER_ERRORS):
                raise
            fault = sort_error(error, f"Cannot connect to {label}")
            raise (Refused if isinstance(fault, Refused) else StoreUnavailable)(str(fault)) from None

    async def use(self, work: Callable[[asyncpg.Connection[Any]], Awaitable[T]], timeout: float = PATIENCE) -> T:
        driver = self._driver
        if driver is None or driver.is_closed():
            driver = await self._connect()
        try:
            async with asyncio.timeout(timeout):
                return await work(driver)
        except DRIVER_ERRORS as error:
            fault = sort_error(error, self._address.label)
            # Also after a plain error: the server may have become a standby, or a statement's plan invalid.
            if not isinstance(fault, Conflict):
                self.drop()
            raise fault from None
        except BaseException:
            self.drop()
            raise

    async def fetch(self, sql: str, parameters: Sequence[Any] = (), timeout: float = PATIENCE) -> Sequence[Row]:
        """One statement in one round trip, once it has been described."""

        async def work(driver: asyncpg.Connection[Any]) -> Any:
            statement = self._statements.get(sql)
            if statement is None:
                if len(self._statements) >= _STATEMENTS_KEPT:
                    del self._statements[next(iter(self._statements))]
                # The driver parses a statement with an empty name again at each use, on whichever server.
                name = f"queuety_{uuid.uuid4().hex}" if self.direct else ""
                statement = self._statements[sql] = await driver.prepare(sql, name=name)
            return await statement.fetch(*parameters)

        rows: Sequence[Row] = await self.use(work, timeout)
        return rows

    async def query(self, sql: str, parameters: Sequence[Any] = (), timeout: float = PATIENCE) -> Sequence[Row]:
        """`fetch` a statement that is safe to repeat, because an old connection may turn out to be broken."""
        was_connected = self.connected
        try:
            return await self.fetch(sql, parameters, timeout)
        except Lost as lost:
            if isinstance(lost, Silent) or not was_connected:
                raise
        return await self.fetch(sql, parameters, timeout)

    async def read(self, sql: str, parameters: Sequence[Any]) -> Sequence[Row]:
        """`query`, outside any transaction."""
        if not self.connected:
            await self._connect()
        if self.direct or "LIMIT $" not in sql:
            return await self.query(sql, parameters)
        # Listings have several indexes to choose from, so behind a pooler they are worth two more round trips.
        await self.script("BEGIN;" + "".join(f"SET LOCAL {setting};" for setting in PLANNER))
        try:
            rows = await self.fetch(sql, parameters)
        except Conflict:
            self.drop()
            raise
        await self.script("COMMIT")
        return rows

    async def script(self, sql: str, timeout: float = PATIENCE) -> None:
        """Several statements in one round trip."""
        await self.use(lambda driver: driver.execute(sql), timeout)

    def drop(self) -> None:
        """The server rolls back whatever was open."""
        driver, self._driver = self._driver, None
        self._statements = {}
        if driver is not None:
            driver.terminate()

    def close(self) -> None:
        self._closed = True
        self.drop()


class Pool:
    """A few connections for reads, each made when it is first needed."""

    def __init__(self, address: Address, size: int) -> None:
        self._label = address.label
        self._all = [Connection(address) for _ in range(size)]
        self._idle = [*self._all]
        self._free = asyncio.Semaphore(size)

    async def read(self, sql: str, parameters: Sequence[Any]) -> Sequence[Row]:
        try:
            async with asyncio.timeout(PATIENCE), self._free:
                connection = self._idle.pop()
                try:
                    return await connection.read(sql, parameters)
                finally:
                    self._idle.append(connection)
        except (TimeoutError, Conflict):
            raise StoreUnavailable(f"{self._label} did not answer in time.") from None

    def close(self) -> None:
        for connection in self._all:
            connection.close()
