"""What the engine needs from a database.

Correctness rests on `commit` alone: it is atomic, fully synced, and refused if anything it read has moved.
Locks and notifications only keep a process from losing that race again and again, or from finding out late.

Shared SQL numbers its parameters (`$1`) and has four macros, which each store expands:

- `IN_INTS($1)` and `IN_TEXTS($1)`, written after a column, test membership of a list;
- `BYTES($1)` gives a parameter its type where nothing else does;
- `PAIRS($1)` is a table with the integer columns `id` and `n`, from a `dict[int, int]`.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from queuety_async.core.journal import Changes
from queuety_async.errors import StoreUnavailable
from queuety_async.store.callers.drivers import Caller
from queuety_async.values.keyring import Keyring

Row: TypeAlias = Sequence[Any]
Fetch: TypeAlias = Callable[..., Awaitable[Sequence[Row]]]

PATIENCE: Final = 10.0
"""Seconds that a caller waits out a storage fault, and that any one database call may take to give up."""


class Wanted(NamedTuple):
    """A stretch of a lane."""

    lane: str
    highest: int
    """Of the ranks."""
    most: int
    rank: int = 0
    run: int = 0
    """With `rank`, where it begins. While a snapshot is held, PostgreSQL would walk all the dead rows before that."""


class Conflict(Exception):
    """Another process committed first. Nothing was written."""


class Blocked(Conflict):
    """Another transaction has held a row for too long. That may be a caller's, which can stay open for any time."""


class Locked(StoreUnavailable):
    """A connection of the application's holds SQLite's write lock. It may be that of the very code that waits."""


class Session(Protocol):
    """As much of a `Store` as deciding and committing a command takes."""

    keys: Keyring

    @property
    def holds_the_writer(self) -> bool:
        """Whether the store's writer can commit nothing until this transaction has ended."""

    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]: ...

    async def new_ids(self, count: int) -> Sequence[int]: ...

    async def commit(self, changes: Changes) -> None: ...


def elsewhere(found: str, label: str) -> ValueError:
    return ValueError(f"connection= leads to another database, {found}. Connect it to {label}.")


class Store(ABC):
    """Any method raises `StoreUnavailable` for a fault that may pass, and works again once it has.

    Only the writer task calls `fetch`, `lock`, `due`, `new_ids`, `commit`, `unlock` and `landed`, one at
    a time. The other methods may be called at any time, from tasks that may be cancelled.
    """

    keys: Keyring
    """Set before `open`. Rows pass through `encryption.rows` on their way to `commit` and out of a `Loader`."""

    holds_the_writer = False
    is_server = False
    """It commits in another process, so this one can work meanwhile."""

    @abstractmethod
    async def open(self, *, create: bool, on_notification: Callable[[], None]) -> None:
        """Connect, and create or migrate the tables; or raise `IncompatibleDatabase` and change nothing.

        `on_notification` is called on the event loop when another process may have committed.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let go of everything, in bounded time, also after a failed `open`. A worker is then dead."""

    @abstractmethod
    async def read(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Query committed data, without waiting for the writer."""

    @abstractmethod
    async def execute(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Commit one statement apart from the writer. It must not change what a row means, and may run twice."""

    @abstractmethod
    async def fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        """Query committed data for the writer, inside its locks if it holds any."""

    @abstractmethod
    async def lock(self, runs: Collection[int], records: Collection[str]) -> None:
        """Keep other writers from these until `commit` or `unlock`."""

    @abstractmethod
    async def due(self, wanted: Sequence[Wanted]) -> Sequence[Row]:
        """The first rows of each of these stretches, as `(lane, rank, run)`.

        Called after `lock`. The runs are locked too, and those that others have locked may be skipped. The lane
        of a shared limit ends at such a run instead, or those behind it would take its turn.
        """

    @abstractmethod
    async def new_ids(self, count: int) -> Sequence[int]:
        """Ids in rising order, above all committed before. Unused ones are dropped with the transaction."""

    @abstractmethod
    async def commit(self, changes: Changes) -> None:
        """Write all of it and unlock, or raise `Conflict`, `StoreUnavailable` or `OutcomeUnknown`."""

    @abstractmethod
    async def unlock(self) -> None:
        """Abandon the transaction, if there is one. Never raises."""

    @abstractmethod
    async def landed(self) -> bool:
        """After `OutcomeUnknown`: whether that commit went through. If not, it now never will."""

    @abstractmethod
    async def take_notification(self) -> bool:
        """Whether another process may have committed since this was last asked."""

    @abstractmethod
    async def enlist(self, worker: str) -> None:
        """Show others that this worker is alive until `close`, even while its event loop is blocked."""

    @abstractmethod
    async def dead(self, workers: Collection[str]) -> Collection[str]:
        """Those of the workers whose claims may be taken over."""

    @abstractmethod
    async def backup(self, path: str) -> None:
        """Copy the live database to a new file."""

    @abstractmethod
    async def scrub(self) -> None:
        """Remove what deleted rows have left in the files, as far as the database lets us."""

    @abstractmethod
    def stalled(self) -> None:
        """Called from another thread while the event loop is blocked: stop holding up other processes."""

    async def outwait(self) -> None:
        """Return once the commits that may have checked an earlier policy have ended."""
        return  # Where writers take turns, none can.

    def now(self) -> float:
        """The time that every process on this database goes by, once it is open. Does no I/O."""
        return time.time()

    async def pending(self, keys: Collection[str], records: Collection[str]) -> Collection[str]:
        """After `Blocked`: those of these idempotency keys and records that an open transaction is creating."""
        return ()

    @abstractmethod
    async def borrow(self, caller: Caller) -> Session | None:
        """A session in the caller's transaction, or `None` if their connection commits each statement by itself.

        Raises `ValueError`, with nothing written, if it leads to another database.
        """
