"""With keys, no stored byte gives a user's value away."""

import pytest

from queuety_async import BulkProgress, Queuety
from support import markers
from support.keys import NEW, OLD

MARKER = "zq7secret"


@pytest.fixture
def found(database, store, request):
    cluster = None if store == "sqlite" else request.getfixturevalue("cluster")
    return lambda marker=MARKER: markers.found(database, marker, cluster)


async def _everything(q, ids):
    family = [*ids, *[run.workflow_id for run_id in ids for run in (await q.workflow_children(run_id)).runs]]
    return [
        (
            await q.export_workflow(run_id),
            [await q.workflow_artifact(run_id, each.key) for each in await q.workflow_artifacts(run_id)],
        )
        for run_id in family
    ]


async def test_no_value_of_any_kind_of_run_is_stored_in_the_clear(database, found):
    async with Queuety(database, encryption_keys=[NEW]) as q:
        await markers.plant(q, MARKER)
        assert await found() == set()
        assert await found("markers") != set()  # Names stay readable, and the search can find something.


async def test_reencrypt_takes_plain_and_old_values_to_the_new_key_and_changes_none(database, found):
    async with Queuety(database) as q:
        ids = await markers.plant(q, MARKER)
    async with Queuety(database, encryption_keys=[OLD]) as q:
        await q.webhooks.remove(markers.WEBHOOK)
        ids += await markers.plant(q, MARKER)
    async with Queuety(database, encryption_keys=[NEW, OLD], worker=False) as q:
        before, seen = await _everything(q, ids), []
        runs = sum((await q.count_workflows()).values())
        assert await q.reencrypt(progress=seen.append) == runs
        assert (seen[0], seen[-1]) == (BulkProgress(runs, 0, 0), BulkProgress(runs, runs, runs))
        assert await q.reencrypt() == 0
    async with Queuety(database, encryption_keys=[NEW], worker=False) as q:
        assert await _everything(q, ids) == before
        assert len(await q.schedules.list()) == 2
