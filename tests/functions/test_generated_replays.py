"""Generated bodies, in the seeded simulation: a replay does what the warm coroutine would have done."""

import asyncio
import json
import os
import sys
import zlib
from pathlib import Path
from random import Random
from unittest import mock

from faults.simulation import simulate
from queuety_async.runtime.functions.bodies import Bodies
from queuety_async.runtime.functions.body import Body
from queuety_async.store.encryption import rows
from queuety_async.values.keyring import Keyring

SEEDS = range(8)


def history(seed, odds_of_dropping):
    """The calls that handlers got, the operations that bodies began with their arguments, and the results."""
    random, found, body_of = Random(seed), [], Bodies._body_of

    def replayed_body_of(bodies, run):
        body = body_of(bodies, run)
        if random.random() >= odds_of_dropping:
            return body
        body.drop()
        fresh = Body(run, body.settings)
        while fresh.position < body.position:
            fresh.replay(run)
        return fresh

    def record(world):
        found.extend(note for note in world.notes if note[1] == "called")
        keys = Keyring(world.options["encryption_keys"] or ())
        for entry in world.database.cursor.execute("SELECT * FROM queuety_journal ORDER BY run, seq"):
            events = rows.entry(keys, *entry)
            changes = [change for event in json.loads(events) for change in event[2]]
            found.extend(change for change in changes if change[0] == "~operations" or change[1] == "result")

    with mock.patch.object(Bodies, "_body_of", replayed_body_of):
        simulate(seed, record, "generated_functions")
    return found


def fingerprint(odds_of_dropping):
    return zlib.crc32(json.dumps([history(seed, odds_of_dropping) for seed in SEEDS]).encode())


def test_dropping_the_coroutine_at_any_event_changes_no_call_and_no_result():
    warm = [history(seed, 0) for seed in SEEDS]

    assert {"called", "result"} <= {each[1] for found in warm for each in found}
    for odds in (0.3, 1):
        assert [history(seed, odds) for seed in SEEDS] == warm


async def test_hash_seed_changes_no_call_and_no_result():
    async def fingerprint_under(hash_seed, odds):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        code = f"from functions.test_generated_replays import fingerprint; print(fingerprint({odds}))"
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, cwd=Path(__file__).parents[1], env=environment, stdout=asyncio.subprocess.PIPE
        )
        return int((await child.communicate())[0])

    assert len({*await asyncio.gather(*map(fingerprint_under, "123", (0, 0.3, 1)))}) == 1
