import contextlib
import sqlite3

import pytest


@pytest.fixture
def skip_ids(q, store, database):
    """Leave a gap in the ids, as deleted runs do."""

    async def skip(count):
        if store == "sqlite":
            with contextlib.closing(sqlite3.connect(database)) as connection, connection:
                connection.execute("UPDATE queuety_meta SET value = value + ? WHERE name = 'last_id'", [count])
        else:
            await q._engine.store.read(f"SELECT setval('queuety_ids', nextval('queuety_ids') + {count})")

    return skip
