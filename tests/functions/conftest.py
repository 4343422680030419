import pytest

from queuety_async.runtime.functions import bodies


@pytest.fixture(params=["warm", "replayed"])
def either_way(request, monkeypatch):
    """Once with bodies kept in memory, and once with each dropped after every commit."""
    if request.param == "replayed":
        monkeypatch.setattr(bodies, "_MOST_PARKED", -(10**6))
        monkeypatch.setattr(bodies, "_REPLAYED_IN_LINE", 3)
