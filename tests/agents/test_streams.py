"""Emitting, and reading a run's stream: live, resumed, and over a tree of runs."""

import asyncio
import random
import re

import pytest

from queuety_async import NotRunning, Queuety, WorkflowNotFound, handler


@handler(name="streams_count")
async def count(state, ctx):
    for number in range(state.get("n", 3)):
        await ctx.emit(number)


async def read(q, run, after=None, **options):
    async with asyncio.timeout(60):
        return [chunk async for chunk in q.stream(run, after, **options)]


def told(chunks):
    return [(chunk.workflow_id, chunk.kind, chunk.step, chunk.data) for chunk in chunks]


async def test_generator_is_read_live_and_its_chunks_become_state(q):
    heard = asyncio.Event()
    values = ["a\x00\n", None, {"big": 2**70}]

    @handler
    async def talk(state):
        for value in values:
            yield value
            await heard.wait()
            heard.clear()

    run = await q.dispatch(q.workflow("w").then(talk, "answer"))
    seen = []
    async for chunk in q.stream(run):
        seen.append((chunk.kind, chunk.step, chunk.visit, chunk.branch, chunk.attempt, chunk.data))
        heard.set()
    assert seen == [("chunk", "answer", 1, None, 1, value) for value in values]
    assert await q.result(run, timeout=0) == {"answer": values}


@pytest.mark.parametrize("by", ["retry", "retry_workflow"])
async def test_readers_can_tell_attempts_apart(q, by):
    earlier = []

    @handler(backoff=0, max_attempts=2 if by == "retry" else 1)
    async def talk(state, ctx):
        earlier.append(ctx.chunks)
        for letter in "abc":
            await ctx.emit(letter)
        if len(earlier) == 1:
            raise OSError

    run = await q.dispatch(talk)
    if by == "retry_workflow":
        await q.wait_for_status(run, "failed")
        await q.retry_workflow(run)
    chunks = await read(q, run)
    assert [(chunk.attempt, chunk.data) for chunk in chunks] == [(n, letter) for n in (1, 2) for letter in "abc"]
    assert earlier == [[], ["a", "b", "c"]]


async def test_chunks_name_their_branch(q):
    @handler
    async def talk(state, item):
        yield item

    run = await q.dispatch(q.workflow("w").for_each("items", talk), {"items": ["a", "b"]})
    assert sorted((chunk.branch, chunk.data) for chunk in await read(q, run)) == [(0, "a"), (1, "b")]


async def test_events_add_steps_gates_and_endings(q):
    run = await q.dispatch(q.workflow("w").then(count, "count").wait_for_approval(name="review"), {"n": 1})
    chunks = []
    async for chunk in q.stream(run, events=True):
        chunks.append(chunk)
        if chunk.kind == "gate":
            await q.reject_workflow(run, "no", token=chunk.data["token"])
    assert [(chunk.kind, chunk.step) for chunk in chunks] == [
        ("chunk", "count"),
        ("step", "count"),
        ("gate", "review"),
        ("answer", None),
        ("ended", None),
    ]
    assert chunks[1].data == {"transition": 1, "next": "review"}
    assert (chunks[-1].data["status"], chunks[-1].data["error"]["type"]) == ("failed", "Rejected")


async def test_stream_of_a_cancelled_run_ends_after_its_hook(q):
    run = await q.dispatch(q.workflow("w").on_cancel(count).wait_for_signal("never"))
    reading = asyncio.create_task(read(q, run))
    await q.cancel_workflow(run)
    assert [chunk.data for chunk in await reading] == [0, 1, 2]


READER = """
    import asyncio, sys
    from queuety_async import Queuety

    async def main():
        async with Queuety(sys.argv[1], worker=False) as q:
            async for chunk in q.stream(int(sys.argv[2]), sys.argv[3]):
                print(chunk.data)

    asyncio.run(main())
"""


async def test_reader_that_drops_rejoins_on_another_process_with_no_gap_or_repeat(q, database, spawn):
    rejoined = asyncio.Event()

    @handler
    async def talk(state, ctx):
        for number in range(3000):
            await ctx.emit(number)
            if number == 2500:
                await rejoined.wait()

    run = await q.dispatch(talk)
    async with q.stream(run) as stream:
        first = [await anext(stream) for _ in range(2000)]
    reader = await spawn(READER, database, run, first[-1].cursor)
    await reader.expect("2500")
    rejoined.set()
    assert [chunk.data for chunk in first] + [*map(int, await reader.finish())] == [*range(3000)]


async def test_stalled_reader_holds_up_nothing_and_misses_nothing(q):
    stalled = asyncio.Event()

    @handler
    async def talk(state, ctx):
        await ctx.emit(0)
        await stalled.wait()
        for number in range(1, 10_000):
            await ctx.emit(number)

    run = await q.dispatch(talk)
    stream = q.stream(run)
    await anext(stream)
    stalled.set()
    await q.result(run, timeout=60)
    assert [chunk.data async for chunk in stream] == [*range(1, 10_000)]


async def test_handler_that_reads_a_stream_frees_its_slot(database):
    @handler
    async def relay(state):
        async for chunk in q.stream(await q.dispatch(count)):
            yield chunk.data

    async with Queuety(database, concurrency=1) as q:
        assert [chunk.data for chunk in await read(q, await q.dispatch(relay))] == [0, 1, 2]


def tree():
    leaf = Queuety.workflow("leaf").then(count)
    child = Queuety.workflow("child").then(count).start_agents("items", leaf).wait_for_agents().then(count)
    return Queuety.workflow("root").then(count).start_agents("tasks", child).wait_for_agents().then(count)


@pytest.mark.parametrize("events", [False, True])
async def test_tree_resumes_from_every_cursor(q, events):
    run = await q.dispatch(tree(), {"tasks": [1, 2], "items": [1, 2], "n": 2})
    stranger = await q.dispatch(count)
    options = {"descendants": True, "events": events}
    live = await read(q, run, **options)
    assert len({chunk.workflow_id for chunk in live} - {stranger}) == 7
    assert sum(chunk.kind == "chunk" for chunk in live) == 20
    assert live[-1].workflow_id == run

    def by_run(chunks):
        return sorted(told(chunks), key=lambda each: each[0])

    for index, chunk in enumerate(live):
        assert re.fullmatch(r"[\w.-]+", chunk.cursor, re.ASCII)
        assert by_run(await read(q, run, chunk.cursor, **options)) == by_run(live[index + 1 :])
    assert {chunk.workflow_id for chunk in await read(q, run)} == {run}


async def test_reader_that_hops_between_runtimes_sees_a_live_tree_exactly_once(q, database):
    chance = random.Random(1)

    @handler
    async def talk(state, ctx):
        for number in range(5):
            await ctx.emit(number)
            await ctx.charge(0)

    child = q.workflow("child").then(talk).run_workflow(q.workflow("leaf").then(talk))
    async with Queuety(database) as other:
        run = await q.dispatch(q.workflow("w").start_agents("tasks", child).wait_for_agents(), {"tasks": [*range(8)]})
        seen, cursor, chunk = {}, None, True
        while chunk:
            async with chance.choice([q, other]).stream(run, cursor, descendants=True) as stream:
                for _ in range(chance.randint(1, 6)):
                    if chunk := await anext(stream, None):
                        seen.setdefault(chunk.workflow_id, []).append(chunk.data)
                        cursor = chunk.cursor
    assert [*seen.values()] == [[*range(5)]] * 16


async def test_cursor_stays_short_over_many_children_that_are_all_open(q):
    child = q.workflow("child").wait_for_approval()
    run = await q.dispatch(q.workflow("w").start_agents("tasks", child).wait_for_agents(), {"tasks": [*range(600)]})
    async with q.stream(run, descendants=True, events=True) as stream:
        chunks = [await anext(stream) for _ in range(600)]
    assert len({chunk.workflow_id for chunk in chunks if chunk.kind == "gate"}) == 600
    assert max(len(chunk.cursor) for chunk in chunks) < 60


async def test_tree_stream_ends_with_the_root_although_a_child_still_waits(q):
    child = q.workflow("child").then(count).wait_for_signal("never")
    run = await q.dispatch(q.workflow("w").start_agents("tasks", child).wait_for_signal("end"), {"tasks": [1]})
    stream = q.stream(run, descendants=True)
    assert [(await anext(stream)).data for _ in range(3)] == [0, 1, 2]
    await q.signal(run, "end")
    assert [chunk async for chunk in stream] == []


async def test_failed_child_that_is_retried_is_still_followed(q):
    child = q.workflow("child").max_cost_units(1).then(count).then(count)
    flow = q.workflow("w").start_agents("tasks", child).wait_for_agents()
    run = await q.dispatch(flow, {"tasks": [1]})
    before = await read(q, run, descendants=True)
    await q.retry_workflow(before[0].workflow_id, max_cost_units=2)
    await q.retry_workflow(run)
    assert [chunk.data for chunk in await read(q, run, before[-1].cursor, descendants=True)] == [0, 1, 2]
    await q.result(run)


async def test_copy_of_a_run_does_not_stream_the_originals_children(q):
    flow = q.workflow("w").start_agents("tasks", q.workflow("child").then(count)).wait_for_agents()
    run = await q.dispatch(flow.wait_for_signal("never"), {"tasks": [1]})
    await q.wait_for_status(run, "waiting_for_signal")
    copy = await q.replay_workflow(await q.export_workflow(run))
    await q.cancel_workflow(copy)
    assert await read(q, copy, descendants=True) == []


async def test_bad_cursors_are_refused_with_the_cause(q, tmp_path):
    run = await q.dispatch(count)
    stranger = await q.dispatch(count)
    strangers_child = await q.dispatch(q.workflow("w").run_workflow(q.workflow("c").then(count))) + 1
    await q.result(strangers_child - 1)
    plain, whole = (await read(q, run))[0].cursor, (await read(q, run, descendants=True))[0].cursor
    for cursor, descendants, cause in [
        ("", False, "not a stream cursor"),
        (plain + "\n", False, "not a stream cursor"),
        ((await read(q, stranger))[0].cursor, False, f"of workflow {stranger}, not of workflow {run}"),
        (plain, True, "descendants=False"),
        (f"{whole}_5-4", True, "damaged"),
        (f"{whole}_{stranger:x}", True, "do not descend"),
        (f"{whole}_{strangers_child:x}-fffffffffffffff", True, "do not descend"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await read(q, run, cursor, descendants=descendants)
    with pytest.raises(TypeError, match="cursor"):
        q.stream(run, 3)
    async with Queuety(tmp_path / "other.db") as other:
        with pytest.raises(ValueError, match="another database"):
            await read(other, await other.dispatch(count), plain)


async def test_unknown_run_raises(q):
    with pytest.raises(WorkflowNotFound):
        await read(q, 404)


async def test_reader_is_told_when_the_runtime_stops(q):
    stream = q.stream(await q.dispatch(q.workflow("w").then(count).wait_for_signal("never"), {"n": 1}))
    await anext(stream)
    waiting = asyncio.ensure_future(anext(stream))
    await q.stop()
    with pytest.raises(NotRunning):
        await waiting


@pytest.mark.stores("postgres")
async def test_reader_waits_out_a_database_restart(q, cluster):
    run = await q.dispatch(q.workflow("w").then(count).wait_for_signal("go").then(count))
    await q.wait_for_status(run, "waiting_for_signal")
    await asyncio.to_thread(cluster.stop)
    reading = asyncio.create_task(read(q, run))
    await asyncio.to_thread(cluster.start)
    await q.signal(run, "go", idempotency_key="go")
    assert [chunk.data for chunk in await reading] == [0, 1, 2] * 2


@pytest.mark.parametrize("continues", [True, False])
async def test_retried_generator_stores_the_text_that_a_reader_ends_up_with(q, continues):
    words = ["one", "two", "three", "four"]

    @handler(backoff=0)
    async def talk(state, ctx):
        said = ctx.chunks if continues else []
        for word in words[len(said) :]:
            if len(said) == ctx.attempt < 3:
                raise ConnectionError
            said.append(word)
            if word == "four":
                await ctx.emit(word)
            else:
                yield word

    run = await q.dispatch(q.workflow("w").then(talk))
    shown = [chunk.data for chunk in await read(q, run) if continues or chunk.attempt == 3]
    assert (await q.result(run))["talk"] == shown == words


async def test_streams_artifacts_and_overviews_work_on_the_class(q):
    run = await Queuety.dispatch(count)
    assert [chunk.data for chunk in await read(Queuety, run)] == [0, 1, 2]
    assert (await Queuety.workflow_artifacts(run), await Queuety.workflow_artifact(run, "none")) == ([], None)
    assert (await Queuety.workflow_outline(run)).info.status == "completed"
    assert await Queuety.purge(3600) == 0


async def test_stream_in_a_plain_def_is_refused_with_the_fix(q):
    @handler
    def read(ctx):
        return [*Queuety.stream(ctx.workflow_id)]

    error = (await q.wait_for_status(await q.dispatch(read))).error
    assert error.type == "NonRetryable" and "stream cannot work. Make it `async def`" in error.message
