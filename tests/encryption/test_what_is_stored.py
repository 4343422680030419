"""With keys, no stored byte gives a user's value away, and no value can be moved or changed."""

import asyncio
import hashlib
import re

import pytest

from queuety_async import BulkProgress, DamagedData, Debounce, MissingKey, Queuety, handler
from support import markers
from support.keys import NEW, OLD

MARKER = "zq7secret"
HELD = Queuety.workflow("held").wait_for_signal("go")


@handler(name="stored.grouped", concurrency_group="for:{who}", rate_limit=(1, 1000))
async def grouped(state):
    pass


@handler(name="stored.keep")
async def keep(state, ctx):
    for key, content in (("empty", b""), ("bytes", b"$\0\xff"), ("text", "$é"), ("large", b"x" * 700_000)):
        await ctx.put_artifact(key, content, metadata={"n": 1})


async def _plant_names(q):
    """Values that end up in the names of rows. Returns them, and the digests that a plain database has of them."""
    await q.queues.pause("later")
    long = MARKER * 10
    await q.result(await q.dispatch(grouped, {"who": MARKER}))
    await q.dispatch_many(grouped, [{"who": MARKER}, {"who": long}], queue="later")
    for _ in range(2):
        await q.dispatch(HELD, {"who": MARKER}, debounce=Debounce("quiet", 1000))
    matching = Queuety.workflow("matching").wait_for_signal("go", match_payload={"who": MARKER})
    run = await q.dispatch(matching, {"who": MARKER}, unique=True)
    unique = hashlib.sha256(b'"matching"{"who": "%b"}' % MARKER.encode()).hexdigest()
    group = hashlib.sha256(f"group:for:{long}".encode()).hexdigest()
    return [MARKER, unique, group, (await q.workflow_status(run)).definition_hash]


async def _everything(q):
    return [
        (
            await q.export_workflow(run_id),
            [await q.workflow_artifact(run_id, each.key) for each in await q.workflow_artifacts(run_id)],
        )
        for run_id in [run.workflow_id for run in await q.list_workflows(limit=1000)]
    ]


async def test_no_value_of_any_kind_of_run_is_stored_in_the_clear(database, found):
    async with Queuety(database, encryption_keys=[NEW]) as q:
        await markers.plant(q, MARKER, tags={"tenant": "readable"})
        secret = await q.webhooks.add("hook", f"http://127.0.0.1/{MARKER}", events=["cancelled"])
        texts = [*await _plant_names(q), re.escape(secret.removeprefix("whsec_"))]
        assert await found(f"(?:{'|'.join(texts)})") == set()
        assert await found("readable")


async def test_reencrypt_takes_plain_and_old_values_to_the_new_key_and_changes_none(database, found):
    async with Queuety(database) as q:
        await markers.plant(q, MARKER)
        await q.result(await q.dispatch(keep))
        texts = await _plant_names(q)
        assert all([await found(text) for text in texts])
    async with Queuety(database, encryption_keys=[OLD]) as q:
        await q.webhooks.remove(markers.WEBHOOK)
        await markers.plant(q, MARKER)
        await q.result(await q.dispatch(keep))
    async with Queuety(database, encryption_keys=[NEW, OLD], worker=False) as q:
        before, seen = await _everything(q), []
        assert await q.reencrypt(progress=seen.append) == (runs := len(before))
        assert (seen[0], seen[-1]) == (BulkProgress(runs, 0, 0), BulkProgress(runs, runs, runs))
        assert await q.reencrypt() == 0
        await q.scrub()
    async with Queuety(database, encryption_keys=[NEW], worker=False) as q:
        assert await _everything(q) == before
        assert len(await q.schedules.list()) == 2
        assert await found(f"(?:{'|'.join(texts)})") == set()


async def test_an_artifact_has_the_same_size_and_content_as_without_keys(database):
    seen = []
    for keys in (None, [NEW]):
        async with Queuety(database, encryption_keys=keys) as q:
            await q.result(run := await q.dispatch(keep))
            listed = await q.workflow_artifacts(run)
            contents = [(await q.workflow_artifact(run, each.key)).content for each in listed]
            seen.append([contents, [(each.key, each.size, each.metadata) for each in listed]])
    assert seen[0] == seen[1]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE queuety_runs SET head = (SELECT head FROM queuety_runs WHERE id = 1) WHERE id = 2",
        "UPDATE queuety_runs SET origin = (SELECT origin FROM queuety_runs WHERE id = 1) WHERE id = 2",
        "UPDATE queuety_journal SET events = (SELECT events FROM queuety_journal WHERE run = 1) WHERE run = 2",
        "UPDATE queuety_journal SET events = substr(events, 1, 40) || 'AAAA' || substr(events, 45) WHERE run = 2",
        "UPDATE queuety_runs SET head = substr(head, 1, 30) WHERE id = 2",
        "UPDATE queuety_runs SET head = '$x' || substr(head, 3) WHERE id = 2",
    ],
    ids=["header", "origin", "journal", "changed", "cut", "key id"],
)
async def test_a_value_that_was_copied_from_another_run_or_changed_is_damage(database, sql, change):
    async with Queuety(database, encryption_keys=[OLD]) as q:
        await q.dispatch_many(HELD, [{"who": "a"}, {"who": "b"}])
    await sql(change)
    for keys in ([NEW, OLD], [NEW]):
        async with Queuety(database, encryption_keys=keys) as q:
            with pytest.raises(DamagedData, match="Workflow 2 is damaged"):
                await q.signal(2, "other")
            await q.signal(1, "other")
            await q.reencrypt()


async def test_an_artifact_of_another_run_does_not_decrypt(database, sql):
    async with Queuety(database, encryption_keys=[NEW]) as q:
        first, second = await q.dispatch_many(keep, [{}, {}])
        await asyncio.gather(q.result(first), q.result(second))
        theirs = "SELECT content FROM queuety_artifacts WHERE run = $1 AND key = 'text'"
        await sql(f"UPDATE queuety_artifacts SET content = ({theirs}) WHERE run = $2", first, second)
        with pytest.raises(DamagedData, match="artifact 'text'"):
            await q.workflow_artifact(second, "text")


async def test_cancelling_a_damaged_run_frees_those_who_wait_for_it(database, sql):
    async with Queuety(database, encryption_keys=[NEW]) as q:
        victim = await q.dispatch(HELD)
        waiter = await q.dispatch(Queuety.workflow("waiter").wait_for_workflows([victim], mode="settled"))
    await sql("UPDATE queuety_journal SET events = 'garbage' WHERE run = $1", victim)
    async with Queuety(database, encryption_keys=[NEW]) as q:
        await q.cancel_workflow(victim)
        await q.result(waiter, timeout=10)


@pytest.mark.stores("sqlite")
async def test_a_damaged_policy_is_replaced_by_one_that_keeps_the_database_encrypted(database, sql):
    async with Queuety(database, encryption_keys=[NEW]) as q:
        run = await q.dispatch(HELD)
    await sql("UPDATE queuety_records SET value = substr(value, 1, 50) WHERE name = 'policy'")
    async with Queuety(database, encryption_keys=[NEW]) as q:
        await q.signal(run, "go")
        await q.result(run)
        assert await q.reencrypt() == 0
    with pytest.raises(MissingKey):
        await Queuety(database).start()
