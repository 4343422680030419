"""Whose turn it is while another process has a run locked."""

import pytest

from queuety_async import handler

pytestmark = pytest.mark.stores("postgres", "pgbouncer")

started = []


@handler(name="turns.limited", queue="line", concurrency_limit=1)
async def limited(state):
    started.append(state["n"])


@handler(name="turns.free", queue="line")
async def free(state):
    pass


async def test_locked_run_keeps_its_turn_at_a_limit_and_holds_up_nothing_else(q, connect, schema):
    started.clear()
    await q.queues.pause("line")
    in_line = await q.dispatch_many(limited, [{"n": n} for n in range(4)])
    first_free, second_free = await q.dispatch_many(free, [{}, {}])
    other = await connect()
    async with other.transaction():
        await other.execute(
            f"SELECT FROM {schema}.queuety_runs WHERE id = ANY($1) FOR UPDATE", [in_line[0], first_free]
        )
        await q.queues.resume("line")
        await q.result(second_free, timeout=30)
        assert started == []
    for run in (*in_line, first_free):
        await q.result(run, timeout=30)
    assert started == [0, 1, 2, 3]
