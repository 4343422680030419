"""Looking at and changing what is stored, behind the runtime's back."""

import pytest

from queuety_async import Queuety
from support import markers


@pytest.fixture
def found(database, store, request):
    """`await found(text)` is not empty if the text is in SQLite's files or a `pg_dump`."""
    cluster = None if store == "sqlite" else request.getfixturevalue("cluster")
    return lambda marker: markers.found(database, marker, cluster)


@pytest.fixture
async def sql(database):
    async with Queuety(database, worker=False) as keyless:
        yield keyless._engine.store.execute
