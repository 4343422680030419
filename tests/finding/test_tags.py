"""Tags reach every kind of run and its descendants, and keys find runs."""

import asyncio
import uuid

import pytest

from queuety_async import Context, InvalidPayload, KeyConflict, Queuety, durable, handler, task, workflow
from queuety_async.testing import FakeQueuety, MemoryQueuety

ACME = {"tenant": "acme"}


@handler(name="tags.look")
async def look(state, ctx):
    return {"saw": ctx.tags}


@handler(name="tags.spawn")
async def spawn_one(state, ctx):
    await ctx.tag(order=7)
    return {"saw": ctx.tags, "child": await Queuety.dispatch(look, tags=state.get("own"))}


@task(name="tags.mine")
async def mine(**more: str) -> dict[str, str]:
    await Context.current().tag(**more)
    return Context.current().tags


@workflow(name="tags.child")
async def child() -> dict[str, str]:
    return durable.info().tags


@workflow(name="tags.staged")
async def staged(seen: list[dict[str, str]]) -> list[dict[str, str]]:
    if seen:
        return [*seen, durable.info().tags]
    before = durable.info().tags
    durable.tag(stage="two")
    seen = [before, await child(), await mine(by="task")]
    await durable.receive("go")
    durable.restart([*seen, durable.info().tags])


async def tagged(q, **tags):
    return await q.list_workflows(tags=tags, brief=True)


async def test_every_way_to_dispatch_tags_the_run_and_its_descendants(q):
    leaf = Queuety.workflow("leaf").then(look)
    family = Queuety.workflow("family").run_workflow(leaf).start_workflows("items", leaf)
    machine = Queuety.machine("door").state("open").on("close", "shut").state("shut", terminal="completed")
    ways = {
        "builder": (3, lambda tags: family.dispatch({"items": [{}]}, tags=tags)),
        "name": (1, lambda tags: q.dispatch("tags.look", tags=tags)),
        "many": (2, lambda tags: q.dispatch_many(look, [{}, {}], tags=tags)),
        "task": (1, lambda tags: mine.options(tags=tags).options(tags={"more": "x"}).dispatch()),
        "prepared": (1, lambda tags: q.dispatch_many([child.options(tags=tags).prepare()], tags={"more": "x"})),
        "batch": (3, lambda tags: q.create_batch([look, look], tags=tags)),
        "chain": (2, lambda tags: q.chain([look, look], tags=tags)),
        "machine": (1, lambda tags: machine.dispatch(tags=tags)),
    }
    await q.dispatch(look)
    for way, (count, start) in ways.items():
        started = await start({"way": way})
        await q.wait_for_status(started[0] if isinstance(started, list) else started, "waiting_for_signal")
        assert [info.tags["way"] for info in await tagged(q, way=way)] == [way] * count
    assert len(await tagged(q, more="x")) == 2
    (job,) = await tagged(q, way="name")
    assert await q.result(job.workflow_id) == {"saw": {"way": "name"}}


async def test_a_schedule_tags_each_run_and_a_fake_records_tags():
    async with MemoryQueuety() as q:
        await q.schedules.add("often", look, every=60, tags=ACME)
        await q.advance(150)
        assert len(await tagged(q, **ACME)) == 2
    async with FakeQueuety() as q:
        await q.dispatch(look, tags=ACME)
        assert q.dispatched(look)[0].tags == ACME


async def test_an_added_tag_is_found_inherited_and_forked(q):
    run = await q.dispatch(spawn_one, {"own": {"tenant": "other"}}, tags=ACME | {"order": "none"})
    state = await q.result(run)
    assert state["saw"] == (await q.workflow_status(run)).tags == {"tenant": "acme", "order": "7"}
    assert (await q.result(state["child"]))["saw"] == {"tenant": "other", "order": "7"}
    assert not await tagged(q, order="none")
    fork = await q.fork_workflow(run)
    assert [info.workflow_id for info in await tagged(q, order=7)] == [fork, state["child"], run]


async def test_a_body_sees_the_same_tags_in_every_process(database):
    async with Queuety(database) as q:
        run = await staged.options(tags=ACME).dispatch([])
        await q.wait_for_status(run, "waiting_for_signal")
    async with Queuety(database) as q:
        await q.signal(run, "go")
        own, every = ACME | {"stage": "two"}, ACME | {"stage": "two", "by": "task"}
        assert await q.get_run(run).result(10) == [ACME, own, every, own, every]
        assert [info.name for info in await tagged(q, stage="two")] == ["tags.child", "tags.staged"]


async def test_a_key_is_never_answered_with_the_run_of_other_tags(q):
    @task(name="tags.ask")
    async def ask() -> int:
        return await child.options(idempotency_key="inherited").dispatch()

    starts = [
        lambda tags: q.dispatch(look, idempotency_key="job", tags=tags),
        lambda tags: q.dispatch(Queuety.workflow("w").then(look), idempotency_key="builder", tags=tags),
        lambda tags: child.options(idempotency_key="function", tags=tags).dispatch(),
        lambda tags: q.create_batch([look], idempotency_key="batch", tags=tags),
        lambda tags: q.chain([look, look], idempotency_key="chain", tags=tags),
    ]
    for start in starts:
        first = await start(ACME)
        assert await start(ACME) == first
        for other in (None, {"tenant": "globex"}, ACME | {"more": "x"}):
            with pytest.raises(KeyConflict, match="other tags") as conflict:
                await start(other)
            assert conflict.value.run == first
    first, again = [await (await ask.options(tags=ACME).dispatch()).result() for _ in range(2)]
    assert first == again
    foreign = await ask.options(tags={"tenant": "globex"}, max_attempts=1).dispatch()
    assert (await q.wait_for_status(foreign, "failed")).error.type == "KeyConflict"
    unique = [await q.dispatch("nobody", unique=True, tags={"tenant": each}) for each in ("a", "b", "a")]
    assert unique[0] == unique[2] != unique[1]


@pytest.mark.stores("sqlite")
async def test_a_tag_added_later_does_not_make_a_key_conflict(q):
    @handler(name="tags.twice")
    async def twice(state, ctx):
        first = await Queuety.dispatch(spawn_one, idempotency_key="once")
        await Queuety.result(first)
        await ctx.tag(stage="late")
        return {"same": first == await Queuety.dispatch(spawn_one, idempotency_key="once")}

    assert await q.result(await q.dispatch(twice, tags=ACME)) == {"same": True}


async def test_find_takes_a_key_of_any_kind_or_a_live_unique_name(q):
    for key in ("order:1", 42, uuid.uuid4()):
        assert await q.find(key) is None
        run = await child.options(idempotency_key=key).dispatch()
        assert (
            await q.find(key)
            == await q.find(str(key))
            == await child.options(idempotency_key=str(key)).dispatch()
            == run
        )
        assert await (await q.find(key)).result() == {}
    live, _ = await asyncio.gather(q.dispatch("nobody", unique="nightly"), q.dispatch("nobody", unique="order:1"))
    assert await q.find("nightly") == live
    assert (await (await q.find("order:1")).status()).name == "tags.child"
    await q.cancel_workflow(live)
    assert await q.find("nightly") is None


async def test_twenty_of_the_longest_tags_fit_and_no_more(q):
    def text(length, start):
        return "".join(chr(0x20000 + (start + n * 7919) % 40_000) for n in range(length))

    most = {text(128, n): text(512, n + 50) for n in range(20)}
    full = await mine.options(tags=most, max_attempts=1).dispatch(extra="x")
    assert "at most 20 tags" in (await q.wait_for_status(full, "failed")).error.message
    assert [info.tags for info in await q.list_workflows(tags=most)] == [most]
    inherits = await q.dispatch(spawn_one, {"own": {"extra": "x"}}, tags=dict([*most.items()][1:]), max_attempts=1)
    assert (await q.wait_for_status(inherits, "failed")).error.type == InvalidPayload.__name__
    for tags in (most | ACME, {"a": ""}, {"a": None}, {"a": 1.5}, {"a": True}, {"a=b": "c"}, {"n" * 129: "v"}, ["a"]):
        with pytest.raises((TypeError, ValueError), match="tag"):
            await q.dispatch(look, tags=tags)
    assert len(await q.list_workflows()) == 2
