"""The table in the application's database where a task's result commits with its writes.

Each function takes a blocking SQLAlchemy session, as `AsyncSession.run_sync` gives one too. An attempt first writes its
key, so it waits for any other attempt that has got so far, and then sees whether that one committed.
"""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Final

from queuety_async.errors import NonRetryable
from queuety_async.store.sqlite.borrowing import leaving_checkpoints

# Not `queuety_*`, which would make the database look like a damaged one of ours.
TABLE: Final = "_queuety_receipts"
_CREATE = f"""
    CREATE TABLE IF NOT EXISTS {TABLE} (
        key TEXT PRIMARY KEY, run BIGINT NOT NULL, written_at BIGINT NOT NULL, result TEXT
    )"""
_TAKE = f"""
    INSERT INTO {TABLE} (key, run, written_at) VALUES (:key, :run, :now)
    ON CONFLICT (key) DO UPDATE SET run = excluded.run RETURNING result"""
_NO_COMMIT = (
    "A task with transaction= is committed when it returns, together with its result, so it cannot commit by itself. "
    "Use session.flush() to send its writes early."
)
_ENDED = (
    "The task has rolled back or closed its transaction, so nothing was committed. Raise to roll all of it back, or "
    "use session.begin_nested() for a part."
)

_HAVE_TABLE: weakref.WeakSet[Any] = weakref.WeakSet()


def _execute(session: Any, sql: str, parameters: Any = None) -> Any:
    from sqlalchemy import text

    return session.connection().execute(text(sql), parameters)


def begin(session: Any, own_file: str | None) -> bool:
    """Begin to write. Returns whether that has taken the write lock of the runtime's own SQLite file."""
    connection = session.connection()
    dialect, engine = connection.dialect.name, connection.engine
    if dialect not in ("postgresql", "sqlite"):
        raise NonRetryable(f"transaction= needs a PostgreSQL or SQLite database, not {dialect}.")
    if getattr(connection.connection.dbapi_connection, "autocommit", False) is True:
        raise NonRetryable("transaction= needs transactions. Give it a sessionmaker whose engine is not in AUTOCOMMIT.")
    is_own = False
    if dialect == "sqlite":
        with contextlib.suppress(OSError):
            is_own = os.path.samefile(_execute(session, "PRAGMA database_list").all()[0][2], own_file or "")
        for setting in leaving_checkpoints() if is_own else ():
            _execute(session, setting).close()
        if not connection.connection.driver_connection.in_transaction:
            _execute(session, "BEGIN IMMEDIATE")
    if engine in _HAVE_TABLE:
        return is_own
    if not connection.dialect.has_table(connection, TABLE):
        if dialect == "postgresql":  # Two that create a table at once do not see each other's.
            _execute(session, f"SELECT pg_advisory_xact_lock(hashtext('{TABLE}'))").close()
        _execute(session, _CREATE)
        session.commit()
        _HAVE_TABLE.add(engine)
        return begin(session, own_file)
    _HAVE_TABLE.add(engine)
    return is_own


def take(session: Any, key: str, run_id: int) -> str | None:
    """Hold the key until the transaction ends. Returns the result, if one has been committed."""
    engine = session.connection().engine
    try:
        result: str | None = _execute(session, _TAKE, {"key": key, "run": run_id, "now": int(time.time())}).scalar()
    except Exception:
        _HAVE_TABLE.discard(engine)  # A migration may have dropped it.
        raise
    return result


def look(session: Any, key: str, run_id: int) -> str | None:
    """`take` in a transaction that is to be rolled back. It gives up on an attempt whose process is frozen."""
    if session.connection().dialect.name == "postgresql":
        _execute(session, "SET LOCAL lock_timeout = '5s'")
    return take(session, key, run_id)


class Guard:
    """Keeps a task from ending its transaction."""

    def __init__(self, session: Any) -> None:
        from sqlalchemy import event

        self._transaction = session.get_transaction()
        self._lifted = False
        event.listen(session, "before_commit", self._before_commit)
        event.listen(session.connection(), "commit", self._before_connections_commit)

    def _before_commit(self, session: Any) -> None:
        if not (self._lifted or session.in_nested_transaction()):
            raise NonRetryable(_NO_COMMIT)

    def _before_connections_commit(self, connection: Any) -> None:
        if not self._lifted:
            connection.invalidate()  # Or it would go back to the pool with the transaction open.
            raise NonRetryable(_NO_COMMIT)

    def sign(self, session: Any, key: str, result: str) -> None:
        """Write all that is left, so that only the commit itself can leave a doubt."""
        if session.get_transaction() is not self._transaction:
            raise NonRetryable(_ENDED)
        session.flush()
        values = {"key": key, "result": result}
        if _execute(session, f"UPDATE {TABLE} SET result = :result WHERE key = :key", values).rowcount != 1:
            raise NonRetryable(_ENDED)
        self._lifted = True


def listed(session: Any) -> Sequence[tuple[str, int, int]]:
    """The key, the run and the time of each."""
    return [*_execute(session, f"SELECT key, run, written_at FROM {TABLE}")]


def clear(session: Any, keys: Collection[str]) -> None:
    if keys:
        _execute(session, f"DELETE FROM {TABLE} WHERE key = :key", [{"key": key} for key in sorted(keys)])
    session.commit()
