"""A tree's cursor stays short however many descendants fail, and still misses no retry."""

import contextlib

import pytest

from queuety_async import NonRetryable, Queuety, WorkflowFailed, handler


@handler(name="cursors.talk")
async def talk(state, ctx):
    await ctx.emit(state["item"])
    if state["item"] % 2:
        raise NonRetryable("odd")


def tree():
    child = Queuety.workflow("child").then(talk)
    flow = Queuety.workflow("root").start_workflows("items", child, "ids", payload_key="item")
    return flow.wait_for_workflows("ids", mode="settled")


async def read(q, run, after=None):
    return [chunk async for chunk in q.stream(run, after, descendants=True)]


async def fail_again(q, child):
    await q.retry_workflow(child)
    with contextlib.suppress(WorkflowFailed):
        await q.result(child)


async def test_cursor_does_not_grow_with_failed_children(q):
    run = await q.dispatch(tree(), {"items": [*range(100)]})
    await q.result(run)
    chunks = await read(q, run)
    assert [chunk.data for chunk in chunks] == [*range(100)]
    assert max(len(chunk.cursor) for chunk in chunks) < 60


async def check_every_resumption(q, run, after, expected):
    chunks = await read(q, run, after)
    assert sorted(chunk.data for chunk in chunks) == expected
    for index, chunk in enumerate(chunks):
        rest = await read(q, run, chunk.cursor)
        assert sorted(each.data for each in rest) == sorted(each.data for each in chunks[index + 1 :])
    return chunks


async def test_retries_of_children_that_the_cursor_has_dropped_come_once(q):
    run = await q.dispatch(tree(), {"items": [*range(7)]})
    ids = (await q.result(run))["ids"]
    chunks = await check_every_resumption(q, run, None, [*range(7)])
    for retried in ([1, 5], [1, 3]):
        for item in retried:
            await fail_again(q, ids[item])
        chunks = await check_every_resumption(q, run, chunks[-1].cursor, retried)


@pytest.mark.parametrize("read_first", [True, False])
async def test_retried_children_leave_the_cursor_in_time(queuety, read_first):
    run = await queuety.dispatch(tree(), {"items": [*range(40)]})
    ids = (await queuety.result(run))["ids"]
    after = (await read(queuety, run))[-1].cursor if read_first else None
    for child in ids[1::2]:
        await fail_again(queuety, child)
    await queuety.advance(600)
    chunks = await read(queuety, run, after)
    assert len(chunks) == (20 if read_first else 60)
    assert len(chunks[-1].cursor) < 60
    await fail_again(queuety, ids[3])
    await check_every_resumption(queuety, run, chunks[-1].cursor, [3])
