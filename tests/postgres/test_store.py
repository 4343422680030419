"""Races and hints that the public calls cannot force or observe, on the store itself."""

import asyncio

import pytest

from queuety_async import Queuety
from queuety_async.core.journal import Changes
from queuety_async.store.interface import Conflict, Wanted
from queuety_async.store.postgres import PostgresStore

pytestmark = pytest.mark.stores("postgres", "pgbouncer")


@pytest.fixture
async def pair(database):
    """Two stores on a schema with the runs 1, 2 and 3 in one lane. Each has an event that a hint sets."""
    stores = [PostgresStore(database, 15), PostgresStore(database, 15)]
    for store in stores:
        store.hinted = asyncio.Event()
        await store.open(create=True, on_notification=store.hinted.set)
    await stores[0].commit(creating(await stores[0].new_ids(3)))
    yield stores
    for store in stores:
        await store.close()


def creating(ids):
    return Changes(
        inserts=[(run, 1, 1, 0.0, "", "running", "", "", None, "", None, "", 0.0) for run in ids],
        journal=[(run, 1, "[]") for run in ids],
        lanes_added=[("q", 0, run) for run in ids],
    )


def writing(run, version, **more):
    return Changes(updates=[(run, version, 1, 0.0, "")], journal=[(run, version, "[]")], **more)


def putting(name, version, **more):
    return Changes(record_puts=[(name, version, "1", None, None)], **more)


async def race(pair, *batches):
    outcomes = await asyncio.gather(*map(PostgresStore.commit, pair, batches), return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, Conflict) for outcome in outcomes), outcomes
    return [outcome is None for outcome in outcomes]


async def test_of_two_batches_that_each_read_what_the_other_writes_one_commits(pair):
    versions = {1: 1, 2: 1}
    for lap in range(60):
        won = await race(
            pair, *(writing(run, versions[run] + 1, checks={3 - run: versions[3 - run]}) for run in (1, 2))
        )
        assert sum(won) == 1
        versions[1 + won[1]] += 1
        # Records that do not exist yet have no row to lock.
        absent = {f"a{lap}": 0, f"b{lap}": 0}
        assert sum(await race(pair, *(putting(name, 1, record_checks=absent) for name in absent))) == 1
    assert (await pair[0].read("SELECT count(*) FROM queuety_records"))[0][0] == 60


@pytest.mark.parametrize(
    "stale",
    [
        {"checks": {2: 7}},
        {"checks": {9: 1}},
        {"deletes": {2: 7}},
        {"moves": [(2, 7, 1, 0.0, "", "failed", "", "", 1.0)]},
        {"record_checks": {"policy": 7}},
        {"keys": [("twice", 1), ("twice", 2)]},
        {"inserts": creating([9]).inserts},
    ],
    ids=str,
)
@pytest.mark.stores("postgres")
async def test_batch_with_one_stale_part_writes_nothing(pair, stale):
    store = pair[0]
    for locked in (False, True):
        if locked:
            await store.lock([1], ["absent"])
        with pytest.raises(Conflict):
            await store.commit(writing(1, 2, **stale))
        await store.unlock()
    await store.commit(writing(1, 2))


async def test_due_skips_the_runs_that_another_has_locked(pair, monkeypatch):
    monkeypatch.setattr("queuety_async.store.postgres.store._HOLDING_LOCKS", 60)
    first, second = pair
    await second.due([Wanted("none", 0, 1)])
    for store in pair:
        await store.lock([], ["policy"])
    assert [row[2] for row in await first.due([Wanted("q", 0, 1)])] == [1]
    assert [row[2] for row in await second.due([Wanted("q", 0, 5)])] == [2, 3]


async def test_frozen_process_loses_its_locks_and_still_commits_only_what_has_not_moved(pair):
    frozen, other = pair
    await frozen.lock([1, 2], ["limit"])
    await frozen.due([Wanted("q", 0, 3)])
    async with asyncio.timeout(30):
        while await race([other], writing(1, 2, record_checks={"limit": 0})) != [True]:
            pass
    assert await race([frozen], writing(1, 2)) == [False]
    assert await race([frozen], writing(2, 2)) == [True]


async def test_value_the_server_refuses_is_not_taken_for_an_outage(pair):
    with pytest.raises(ValueError, match="cannot take a value"):
        await pair[0].commit(putting("nul\0", 1))
    await pair[0].commit(putting("plain", 1))


async def test_hints_reach_the_other_process_also_after_a_restart(pair, cluster, store):
    sender, receiver = pair

    async def quiet():
        while receiver.hinted.is_set():
            receiver.hinted.clear()
            await asyncio.sleep(0.15)

    for version in (2, 3):
        await asyncio.wait_for(receiver.hinted.wait(), 30)  # Connecting counts as a notification.
        await quiet()
        await sender.commit(writing(1, version))
        await asyncio.wait_for(receiver.hinted.wait(), 30)
        assert await receiver.take_notification()
        if store == "pgbouncer" or version == 3:
            break
        await quiet()
        await asyncio.to_thread(cluster.restart)


async def test_callers_commit_is_announced_to_every_process(pair, connect, database):
    own = await connect()
    client = Queuety(database, worker=False)
    await client.start()
    async with own.transaction():
        await client.dispatch("job", connection=own)
        await asyncio.sleep(0.15)
        for store in pair:
            store.hinted.clear()
    for store in pair:
        await asyncio.wait_for(store.hinted.wait(), 30)
    await client.stop()
