"""Shapes whose cost must not grow with their size. Each test counts work, and times nothing."""

import asyncio
import copy
import json
import pickle
import time
import uuid
from collections import Counter

import asyncpg
import pytest
from pydantic import BaseModel, Field, field_validator

from queuety_async import Queuety, RetryAfter, handler, task, workflow
from queuety_async.core import journal
from queuety_async.core.commands import charges
from queuety_async.core.model import codec, records
from queuety_async.definition import state
from queuety_async.store.postgres import dialect
from queuety_async.store.postgres.store import DUE


@pytest.fixture
def calls(monkeypatch):
    """`calls(module, name)` gives a list that gains the arguments and the result of each call."""

    def watch(owner, name):
        real, seen = getattr(owner, name), []

        def watched(*args, **options):
            seen.append((args, result := real(*args, **options)))
            return result

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


async def test_steps_that_wait_for_funds_under_a_cap_write_nothing(timed, door, calls, results):
    @handler
    async def holder(ctx):
        async with ctx.reserve(100):
            await door("holder")
            await ctx.charge(0)

    @handler(cost_units=1)
    async def step():
        pass

    tree = Queuety.workflow("root").max_tree_cost_units(100)
    tree = tree.start_workflows(
        "one", Queuety.workflow("holder").then(holder, cost_units=0), "holders"
    ).wait_for_signal("go")
    root = await timed.dispatch(
        tree.start_workflows("many", Queuety.workflow("step").then(step), "steps"), {"one": [{}], "many": [{}] * 60}
    )
    await door.reached(1)
    await timed.signal(root, "go")
    steps = (await timed.result(root))["steps"]
    await timed.advance(patience=0.01)
    commits = calls(journal, "collect")
    await timed.advance(20, patience=0.01)
    assert [changes for _, changes in commits if changes.journal or changes.lanes_added] == []
    await door.open()
    await results(timed, steps)  # With no move of the clock.


async def test_crowd_that_waits_in_reserve_asks_no_more_than_a_few_would(door, calls, results):
    @handler
    async def buy(state, ctx):
        async with ctx.reserve(10):
            await door("buyer")
            await ctx.charge(0)

    tree = Queuety.workflow("root").max_tree_cost_units(10)
    async with Queuety(":memory:") as q:
        asked = calls(charges, "reserve")
        root = await q.dispatch(
            tree.start_workflows("n", Queuety.workflow("b").then(buy, cost_units=0), "ids"), {"n": [{}] * 200}
        )
        ids = (await q.result(root))["ids"]
        while (first := max(Counter(args[1] for args, _ in asked).values(), default=0)) < 9:
            await asyncio.sleep(0.01)
        assert len(asked) < first + 3 * len(ids)
        await door.open()
        await results(q, ids)


VALIDATED = []


class Row(BaseModel):
    n: int
    seen: list[int] = []


class Table(BaseModel):
    rows: list[Row]

    @field_validator("rows")
    @classmethod
    def count(cls, rows):
        VALIDATED.append(len(rows))
        return rows


@pytest.mark.parametrize("style", ["mapping", "model", "parameter"])
async def test_branches_that_read_a_long_list_decode_it_once_and_each_has_its_own_copy(calls, style):
    def look(rows, index, seen):
        seen(rows[0]).append(index)
        return [len(rows), *seen(rows[0]), *seen(rows[-1])]

    @handler
    async def mapping(state, item, index):
        return look(state["rows"], index, lambda row: row["seen"])

    @handler
    async def model(table: Table, item, index):
        return look(table.rows, index, lambda row: row.seen)

    @task
    async def parameter(rows: list[Row], item: Row) -> list[int]:
        return look(rows, item.n, lambda row: row.seen)

    flow = Queuety.workflow("w").for_each("rows", locals()[style], result_key="out")
    async with Queuety(":memory:") as q:
        decoded = calls(state, "decode")
        typed = calls(type(parameter._parameters._type("rows")), "decode")
        VALIDATED.clear()
        result = await q.result(await q.dispatch(flow, {"rows": [{"n": n, "seen": []} for n in range(400)]}))
    assert [each["output"] for each in result["out"]["results"]] == [[400, n] for n in range(400)]
    assert len(VALIDATED) + sum(len(args[-1]) > 1000 for args, _ in (*decoded, *typed)) == 1


async def test_whatever_a_branch_does_to_its_list_no_other_sees_it():
    ways = [list, sorted, reversed, copy.copy, lambda rows: rows[::-1], lambda rows: rows[:2], lambda rows: rows.copy()]
    ways += [lambda rows: [] + rows, lambda rows: rows * 1, lambda rows: [rows.pop(0)]]  # noqa: RUF005
    ways += [lambda rows: [rows[n] for n in range(len(rows))], lambda rows: pickle.loads(pickle.dumps(rows))]
    rows = [[n] for n in range(1000)]

    class Stamped(BaseModel):
        rows: list[list[int]]
        stamp: uuid.UUID = Field(default_factory=uuid.uuid4)

    @handler
    async def spoil(state, item):
        assert json.loads(json.dumps(state["rows"])) == state["rows"] == rows
        for row in ways[item % len(ways)](state["rows"]):
            row.append("spoilt")

    @handler
    async def stamp(state: Stamped):
        return state.stamp

    flow = Queuety.workflow("w").max_attempts(1).for_each("items", spoil).for_each("items", stamp, result_key="out")
    async with Queuety(":memory:") as q:
        result = await q.result(await q.dispatch(flow, {"rows": rows, "items": [*range(len(ways) + 1)]}))
    assert len({each["output"] for each in result["out"]["results"]}) == len(ways) + 1


@pytest.mark.parametrize("style", ["builder", "function"])
async def test_branches_that_back_off_keep_the_header_small_and_all_come_back_in_time(timed, calls, style):
    tried, back = set(), {}

    @task
    async def branch(item: int) -> int:
        if item not in tried:
            tried.add(item)
            raise RetryAfter(1 + item * 7 % 10)
        back[item] = (timed.now - began).total_seconds()
        return item

    @workflow
    async def wide(items: list[int]):
        await asyncio.gather(*map(branch, items))

    began = timed.now
    target = wide if style == "function" else Queuety.workflow("w").for_each("items", branch)
    run = await timed.dispatch(target, {"items": [*range(300)]})
    await timed.advance()
    commits = calls(journal, "collect")
    await timed.signal(run, "anything")
    (row,) = [row for _, changes in commits for row in (*changes.updates, *changes.moves)]
    assert len(row[4]) < 5000
    await timed.advance(10)
    await timed.result(run)
    assert back == {item: 1 + item * 7 % 10 for item in range(300)}


async def test_job_under_a_cap_that_dispatches_its_successor_loads_no_run_again(q, calls):
    done = asyncio.Event()

    @handler
    async def link(state):
        if state["n"] < 120:
            await Queuety.dispatch(link, {"n": state["n"] + 1})
        else:
            done.set()

    loads = calls(journal, "load")
    await q.dispatch(link, {"n": 0}, limits={"max_tree_cost_units": 1000})
    await done.wait()
    assert len(loads) < 5


async def test_budgets_of_many_groups_are_neither_read_nor_written_for_other_jobs(q, client, calls, results):
    @handler
    async def unrelated():
        pass

    await asyncio.gather(*(q.queues.set_group_budget(f"tenant:{n}", 10) for n in range(1000)))
    await q.result(await client.dispatch(unrelated))
    encoded, decoded = calls(codec, "encode"), calls(records, "decode_record")
    for _ in range(5):
        await q.result(await client.dispatch(unrelated))
    assert [args[0] for args, _ in decoded if args[0] == "policy"] == []
    assert max(len(result) for _, result in encoded) < 5000
    await client.queues.pause("default")
    with pytest.raises(TimeoutError):
        await q.result(await q.dispatch(unrelated), timeout=0.05)


@pytest.mark.stores("postgres")
async def test_claim_walks_no_dead_rows_while_a_snapshot_is_held(client, database, calls, door):
    @handler
    async def job(state):
        if state["n"] >= 1500:
            await door(state["n"])

    url, _, schema = database.partition("?schema=")
    await client.dispatch_many(job, [{"n": n} for n in range(1600)])
    dump = await asyncpg.connect(url)
    try:
        await dump.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        translated = calls(dialect, "translate")
        async with Queuety(database, concurrency=50, shutdown_grace=0):
            await door.reached(50)
        sql, parameters = [result for args, result in translated if args[0] == DUE][-1]
        # The snapshot still sees the rows that were claimed, so this counts those that the claim would have passed.
        rows = await dump.fetch(sql.replace("FOR UPDATE SKIP LOCKED", ""), *parameters)
        first = await dump.fetchval(f'SELECT min(id) FROM "{schema}".queuety_runs')
    finally:
        await dump.close()
    assert rows[0]["run"] - first >= 1450


async def test_rate_counts_from_when_handlers_really_start(results):
    starts = []

    @handler(rate_limit=(10, 0.5))
    async def call():
        starts.append(time.time())
        if len(starts) == 1:
            time.sleep(0.45)

    async with Queuety(":memory:") as q:
        await results(q, await q.dispatch_many(call, [{}] * 20))
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) > 0.45
