"""Fan-out in every mode."""

import asyncio

import pytest

from language.parts import Held, count, failure, gives, outcome, settled, step
from queuety_async import ForEachMode, NonRetryable, Queuety, handler
from queuety_async.testing import MemoryQueuety

W = Queuety.workflow("w")


@handler(name="language.double")
async def double(state, item):
    if item < 0:
        raise NonRetryable(f"bad {item}")
    return item * 2


async def test_the_aggregate_is_by_index_and_the_winner_is_the_first_to_succeed(q):
    @handler(backoff=1)
    async def label(state, item, index, ctx):
        if index == 0 and ctx.attempt == 1:
            raise OSError
        return None if item is None else [state["prefix"], item, index]

    run = await W.for_each("items", label).dispatch({"prefix": "p", "items": [{"a": 1}, None]})
    await q.advance(1)
    results = [{"index": 0, "item": {"a": 1}, "output": ["p", {"a": 1}, 0]}, {"index": 1, "item": None, "output": None}]
    assert (await q.result(run))["label_results"] == {
        "mode": "all",
        "quorum": None,
        "total": 2,
        "succeeded": 2,
        "failed": 0,
        "winner": results[1],
        "results": results,
        "failures": [],
    }


async def test_settled_runs_every_branch_and_lists_the_failures(q):
    flow = W.for_each("items", double, "out", ForEachMode.SETTLED, max_failures=2)
    out = (await outcome(q, flow, {"items": [-1, 2, -3, 4]}))["out"]
    assert [each["output"] for each in out["results"]] == [4, 8]
    assert [(each["index"], each["item"], each["error"]["message"]) for each in out["failures"]] == [
        (0, -1, "bad -1"),
        (2, -3, "bad -3"),
    ]
    assert "max_failures is 2" in (await failure(q, await flow.dispatch({"items": [-1, -2, -3, 4]}))).message
    out = (await outcome(q, W.for_each("items", double, "out", "settled"), {"items": [-1]}))["out"]
    assert (out["winner"], out["failed"]) == (None, 1)


@pytest.mark.parametrize(
    ("options", "items", "succeeded"),
    [
        ({"mode": "first_success"}, [0, -1, 1], 1),
        ({"mode": "quorum", "quorum": 2}, [0, -1, 1, 2], 2),
        ({"mode": "quorum", "quorum": "needed"}, [0, 1, 2], 2),
        ({"mode": "all"}, [0, -1], None),
    ],
    ids=["first_success", "quorum", "quorum_key", "all_failing"],
)
async def test_once_settled_the_other_branches_are_cancelled(q, options, items, succeeded):
    held = Held()

    async def branch(state, item):
        await (held.started.wait() if item else held.handler())
        return await double(state, item)

    run = await W.for_each("items", step(branch), "out", **options).dispatch({"items": items, "needed": 2})
    info = await q.wait_for_status(run)
    await held.cancelled.wait()
    assert info.status == ("completed" if succeeded else "failed")
    assert info.state.get("out", {}).get("succeeded") == succeeded


async def test_what_cannot_fan_out_fails_with_the_cause(q):
    for options, payload, cause in [
        ({}, {}, "no key 'items'"),
        ({}, {"items": "abc"}, "must be a list, not str"),
        ({}, {"items": {"a": 1}}, "must be a list"),
        ({}, {"items": [1, -7]}, "bad -7"),
        ({"mode": "quorum", "quorum": 5}, {"items": [1, 2, 3]}, "quorum of 5"),
        ({"mode": "quorum", "quorum": 2}, {"items": [1, -2, -3]}, "out of reach"),
        ({"mode": "quorum", "quorum": "k"}, {"items": [1]}, "no key 'k'"),
        ({"mode": "quorum", "quorum": "k"}, {"items": [1], "k": True}, "whole number"),
        ({"mode": "first_success"}, {"items": []}, "out of reach"),
        ({"mode": "first_success"}, {"items": [-1, -2]}, "2 of 2 branches failed"),
    ]:
        error = await failure(q, await W.for_each("items", double, name="fan", **options).dispatch(payload))
        assert (error.step, cause in error.message) == ("fan", True), error


async def test_an_empty_list_passes_and_still_reaches_the_reducer(q):
    for mode in ("all", "settled"):
        flow = W.for_each("items", double, "out", mode, reducer=step(lambda state, out: {"total": out["total"]}))
        state = await outcome(q, flow, {"items": []})
        assert (state["total"], state["out"]["results"]) == (0, [])


async def test_a_failed_reducer_is_retried_without_its_branches(q):
    branches, broken = [], [True]

    async def total(state, aggregate):
        if broken:
            raise NonRetryable("not yet")
        return {"out": sum(each["output"] for each in aggregate["results"])}

    async def branch(state, item):
        branches.append(item)
        return await double(state, item)

    run = await W.for_each("items", step(branch), "out", "settled", reducer=step(total)).dispatch({"items": [1, -1, 2]})
    await failure(q, run)
    broken.clear()
    await q.retry_workflow(run)
    assert (await q.result(run))["out"] == 6
    assert sorted(branches) == [-1, 1, 2]


@pytest.mark.parametrize(("concurrency", "slots", "most"), [(3, 100, 3), (None, 4, 4), (1, 4, 1)])
async def test_no_more_branches_run_at_once_than_allowed(database, concurrency, slots, most):
    running, peaks, full = set(), [], asyncio.Event()

    async def branch(state, item, ctx):
        running.add(item)
        peaks.append(len(running))
        if len(running) == most:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(item)
        if ctx.attempt == 1 and item % 3 == 0:
            raise OSError

    async with MemoryQueuety(database, concurrency=slots) as q:
        flow = W.for_each("items", step(branch), "out", concurrency=concurrency, backoff=0)
        assert (await outcome(q, flow, {"items": [*range(20)]}))["out"]["succeeded"] == 20
    assert max(peaks) == most


@pytest.mark.parametrize("options", [{}, {"mode": "settled", "max_failures": 0}, {"mode": "quorum", "quorum": 5}])
async def test_retry_workflow_reruns_only_the_unfinished_branches(q, options):
    calls, broken = [], {2}

    async def branch(state, item, ctx):
        calls.append((item, ctx.idempotency_key))
        if item in broken:
            raise NonRetryable

    run = await W.for_each("items", step(branch), "out", concurrency=1, **options).dispatch({"items": [*range(5)]})
    await failure(q, run)
    broken.clear()
    await q.retry_workflow(run)
    out = (await q.result(run))["out"]
    assert (out["succeeded"], out["failures"]) == (5, [])
    assert [item for item, _ in calls] == [0, 1, 2, 2, 3, 4]
    assert len({key for _, key in calls}) == 5
    assert (await q.workflow_status(run)).budget["cost_units"] == 5


async def test_each_lap_has_its_own_branches_and_results(q):
    keys = []

    async def branch(state, item, ctx):
        keys.append(ctx.idempotency_key)
        return state["n"] * 10 + item

    flow = (
        W.then(count, "top")
        .then(step(lambda state: {"items": [*range(4 - state["n"])]}))
        .for_each("items", step(branch), "out")
        .parallel([step(lambda state: {"lap": state["n"]}), gives()])
        .then(step(lambda s: {"laps": [*s["laps"], (s["lap"], [r["output"] for r in s["out"]["results"]])]}))
        .repeat_until("top", "n", 3)
    )
    assert (await outcome(q, flow, {"laps": []}))["laps"] == [[1, [10, 11, 12]], [2, [20, 21]], [3, [30]]]
    assert len(set(keys)) == 6


async def test_a_loser_that_ignores_its_cancellation_cannot_win_the_next_lap(q):
    loser_started, next_lap = asyncio.Event(), asyncio.Event()

    async def branch(state, item, ctx):
        if (state["n"], item) == (1, "slow"):
            loser_started.set()
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
            await next_lap.wait()
        elif state["n"] == 2:
            next_lap.set()
            await ctx.wait_for_signal("go", item)
        await loser_started.wait()
        return state["n"]

    flow = W.then(count, "top").for_each("items", step(branch), "out", "first_success").repeat_until("top", "n", 2)
    run = await flow.dispatch({"items": ["slow", "fast"]})
    assert (await settled(q, run)).status == "waiting_for_signal"
    await q.signal(run, "fast")
    assert (await q.result(run))["out"]["results"] == [{"index": 1, "item": "fast", "output": 2}]


async def test_more_failing_branches_than_the_window_all_get_their_retries(q):
    async def second_time(ctx):
        if ctx.attempt == 1:
            raise OSError

    run = await W.for_each("items", step(second_time), "out", backoff=5).dispatch({"items": [0] * 2100})
    await q.advance(10, patience=30)
    assert (await q.workflow_status(run)).state["out"]["succeeded"] == 2100
