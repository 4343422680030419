"""No byte of a deleted run's values stays behind."""

import pytest

from support import markers


@pytest.fixture
def search(database, store, request):
    cluster = None if store == "sqlite" else request.getfixturevalue("cluster")
    return lambda marker: markers.found(database, marker, cluster)


async def test_marker_reaches_every_place(q, search):
    await markers.plant(q, "Zq7gone")
    assert await search("Zq7gone") >= markers.PLACES
