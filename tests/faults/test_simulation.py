"""A short run of the seeded simulation, and proof that its audit can fail."""

from collections import Counter

import pytest

from faults import planted
from faults.simulation import simulate
from faults.stories import STORIES
from faults.verdicts import Broken
from faults.world import FAULTS
from queuety_async.core.model.kinds import KINDS


def test_no_seed_breaks_a_guarantee_and_every_step_kind_and_fault_is_met():
    covered = sum(map(simulate, range(0, 300, 2)), Counter())

    wanted = {
        *FAULTS,
        *("outage", "restart", "fast clock", "damaged record", "damaged run", "small cache"),
        *("tree caps", "ticks", "snapshots", "copies", "purged runs"),
        *(f"steps {kind}" for kind in KINDS),
        *(f"attempts {outcome}" for outcome in ("ok", "failed", "parked", "released", "crashed", "revoked")),
        *(f"noted {note}" for note in ("admitted", "charged", "entered", "paid", "refused", "signalled", "spent")),
        *(f"noted {note}" for note in ("blocked", "logged failure", "received", "recorded", "skewed", "undid")),
    }
    assert wanted - covered.keys() == set()


@pytest.mark.parametrize("story", STORIES)
def test_story_keeps_its_promise(story):
    for seed in range(2):
        simulate(seed, story=story)


def test_seed_replays_exactly():
    traces = []

    def record(world):
        traces.append((world.notes[:], world.database.cursor.execute("SELECT * FROM queuety_journal").fetchall()))

    for seed in [*range(8)] * 2:
        simulate(seed, record)

    assert traces[:8] == traces[8:]
    assert traces[0] != traces[1]


@pytest.mark.parametrize("name", planted.FAULTS)
def test_planted_fault_is_caught(name):
    with planted.planted(name):
        for seed in range(0, 1000, 2):
            try:
                simulate(seed, story=planted.FAULTS[name].story)
            except Broken as broken:
                if planted.FAULTS[name].verdict in str(broken):
                    return
    pytest.fail("The audit did not notice.")
