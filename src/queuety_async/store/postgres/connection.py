"""One connection that reconnects, gives up in time, and sorts the driver's errors into the store's."""

from __future__ import annotations

import asyncio
import math
import ssl
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, TypeVar

import asyncpg

from queuety_async.errors import StoreUnavailable
from queuety_async.store.interface import PATIENCE, Blocked, Conflict, Row
from queuety_async.store.postgres import crowding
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
_LIMITS = """
    SELECT pg_backend_pid(), current_setting('default_transaction_isolation') = 'read committed',
        string_agg(name || '=' || setting, ',') FROM pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout', 'idle_session_timeout')"""
"""Set for an application's queries, these would cut off a large commit at every try. We keep our own time."""
_LOCK_TIMEOUT = "55P03"
_CONFLICTS = ("23505", "40001", "40P01", _LOCK_TIMEOUT)
_BAD_DATA = ("21", "22", "23", "54")
_MISCONFIGURED = ("28", "3D", "42")
_READ_ONLY = "25006"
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
        return Blocked() if state == _LOCK_TIMEOUT else Conflict()
    if state.startswith(_BAD_DATA) or isinstance(error, ValueError):
        return ValueError(f"{label} cannot take a value: {message}.")
    if isinstance(error, TimeoutError):
        return Silent(f"{label} did not answer in time.")
    if state.startswith(_MISCONFIGURED):
        return Refused(f"{label}: {message}.")
    if state == _READ_ONLY:
        # Hosts switch this on when a disk is full or a successor takes over, so it is not ours to switch off.
        return StoreUnavailable(
            f"{label} is read-only: {message}. Connect to the primary, with default_transaction_read_only off."
        )
    rolled_back = getattr(error, "severity_en", None) == "ERROR" and not state.startswith("08")
    return (StoreUnavailable if rolled_back else Lost)(f"{label}: {message}.")


def _failure_to_connect(error: Exception, address: Address) -> StoreUnavailable:
    label = f"Cannot connect to {address.label}"
    because = f", as {address.strict_for} requires" if address.strict_for else ""
    if isinstance(error, ssl.SSLCertVerificationError):
        return Refused(
            f"{label}: its certificate could not be verified{because} ({error.verify_message.rstrip('.')}). "
            "Use the host name in the certificate, and set sslrootcert to the file of the authority that signed it."
        )
    if isinstance(error, ConnectionError) and "rejected SSL upgrade" in str(error):
        return Refused(f"{label}: it does not offer TLS{because or ', as sslmode requires'}.")
    if isinstance(error, ValueError | OverflowError) or "unsupported startup parameter" in str(error):
        return Refused(f"{address.label}: the URL has a bad option ({error}).")
    fault = sort_error(error, label)
    return (Refused if isinstance(fault, Refused) else StoreUnavailable)(str(fault))


class Connection:
    """For one task at a time. A call that is cancelled or times out drops the connection, and the next makes one."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._driver: asyncpg.Connection[Any] | None = None
        self._statements: dict[str, PreparedStatement[Any]] = {}
        self._closed = False
        self._lifting = ""
        self._cut_off = math.inf
        """Behind a pooler, a statement that may take longer than this needs a transaction to lift the limits in."""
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
        address = self._address
        timeout = max(address.connect_timeout, 3 * crowding.round_trip())
        try:
            async with asyncio.timeout(timeout):
                if not self._closed:
                    self._driver = await asyncpg.connect(**address.arguments(), timeout=timeout, statement_cache_size=0)
                if self._closed or not (driver := self._driver):
                    raise ConnectionError("the runtime has stopped")
                await self._adapt(driver)
                return driver
        except BaseException as error:
            self.drop()
            if isinstance(error, (ValueError, OverflowError, *DRIVER_ERRORS)):
                raise _failure_to_connect(error, address) from None
            raise

    async def _adapt(self, driver: asyncpg.Connection[Any]) -> None:
        pid, read_committed, settings = (await driver.fetch(_LIMITS))[0]
        limits = {name: int(value) / 1000 for name, value in (each.split("=") for each in settings.split(","))}
        # A pooler makes up the process id that it announces.
        self.direct = pid == driver.get_server_pid()
        if self.direct:
            await driver.execute(_SESSION + "".join(f"SET {name} = 0;" for name in limits))
            self._lifting, self._cut_off = "", math.inf
        else:
            limits.pop("idle_session_timeout", None)
            self._lifting = "".join(f"SET LOCAL {name} = 0;" for name in limits)
            self._cut_off = min(filter(None, limits.values()), default=math.inf) if read_committed else 0

    def _beginning(self, idle: float) -> str:
        return (
            f"BEGIN ISOLATION LEVEL READ COMMITTED;{self._lifting}"
            f"SET LOCAL idle_in_transaction_session_timeout = {idle * 1000:.0f};"
        )

    async def use(self, work: Callable[[asyncpg.Connection[Any]], Awaitable[T]], timeout: float = PATIENCE) -> T:
        driver = self._driver
        if driver is None or driver.is_closed():
            driver = await self._connect()
        try:
            async with asyncio.timeout(max(timeout, crowding.round_trip())):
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

        async def run(driver: asyncpg.Connection[Any]) -> Any:
            statement = self._statements.get(sql)
            if statement is None:
                if len(self._statements) >= _STATEMENTS_KEPT:
                    del self._statements[next(iter(self._statements))]
                # The driver parses a statement with an empty name again at each use, on whichever server.
                name = f"queuety_{uuid.uuid4().hex}" if self.direct else ""
                statement = self._statements[sql] = await driver.prepare(sql, name=name)
            return await statement.fetch(*parameters)

        async def work(driver: asyncpg.Connection[Any]) -> Any:
            if timeout <= self._cut_off or driver.is_in_transaction():
                return await run(driver)
            await driver.execute(self._beginning(max(timeout / 2, crowding.round_trip())))
            try:
                rows = await run(driver)
            except asyncpg.PostgresError as error:
                if error.sqlstate in _CONFLICTS:  # After any other, the connection is dropped.
                    await driver.execute("ROLLBACK")
                raise
            await driver.execute("COMMIT")
            return rows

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
        await self.begin("".join(f"SET LOCAL {setting};" for setting in PLANNER), idle=PATIENCE)
        try:
            rows = await self.fetch(sql, parameters)
        except Conflict:
            self.drop()
            raise
        await self.script("COMMIT")
        return rows

    async def begin(self, sql: str, *, idle: float, timeout: float = PATIENCE) -> None:
        """Open a transaction with these statements. The server ends it after `idle` seconds of silence."""
        await self.use(lambda driver: driver.execute(self._beginning(idle) + sql), timeout)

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
            async with asyncio.timeout(max(PATIENCE, crowding.round_trip())), self._free:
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
