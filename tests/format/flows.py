"""The program behind the stored dumps. Its definitions must not change: their hashes are in the dumps."""

import asyncio
from datetime import UTC, datetime

from queuety_async import NonRetryable, Queuety, handler

WRITTEN_AT = datetime(2027, 1, 1, tzinfo=UTC)


@handler(name="format.add", cost_units=2)
async def add(state):
    return {"n": state.get("n", 0) + 1}


@handler(name="format.grow")
async def grow(state):
    return {"n": state.get("n", 0) + 1, "log": [*state.get("log", []), "é\0 " * 10]}


@handler(name="format.hang", concurrency_group="format:{tenant}", concurrency_limit=1)
async def hang(state, ctx):
    """Never ends in the process that writes the dump."""
    if ctx.deps["writing"]:
        await asyncio.Event().wait()
    return {"hung": True}


@handler(name="format.broken", backoff=3600)
async def broken(state, ctx):
    if ctx.deps["writing"]:
        raise (NonRetryable if state.get("final") else RuntimeError)("not yet")
    return {"mended": True}


@handler(name="format.branch", backoff=3600)
async def branch(state, item, ctx):
    if ctx.deps["writing"] and item == 2:
        raise RuntimeError("not yet")
    return [item, ctx.deps["writing"]]


@handler(name="format.reduce")
async def reduce(state, aggregate):
    return {"outputs": [each["output"] for each in aggregate["results"]]}


@handler(name="format.agent")
async def agent(state, ctx):
    paid_while_writing = await ctx.once("model", lambda: ctx.deps["writing"])
    if not ctx.chunks:
        async with ctx.reserve(5):
            await ctx.charge(3)
        await ctx.emit("thinking")
        await ctx.put_artifact("blob", b"\x00\xff")
    decision = await ctx.wait_for_decision("tool", {"tool": "search"})
    return {"paid_while_writing": paid_while_writing, "outcome": decision["outcome"]}


@handler(name="format.undo")
async def undo(state, ctx):
    ctx.deps["undone"].append(state["n"])


def flow(name):
    return Queuety.workflow(name)


asked = flow("asked").wait_for_input().then(add)
RUNS = {
    "completed": (flow("completed").version("v1").then(add).then(add).prune_state_after(1), {"big": 10**30}),
    "failed": (flow("failed").then(add).then(broken).max_cost_units(10), {"final": True}),
    "cancelled": (flow("cancelled").wait_for_signal("never"), {}),
    "paused": (flow("paused").wait_for_signal("go").then(add), {}),
    "claimed": (flow("claimed").then(add).then(hang), {"tenant": "a"}),
    "limited": (flow("limited").then(hang), {"tenant": "a"}),
    "parallel": (flow("parallel").parallel([add, broken]), {}),
    "for_each": (flow("for_each").for_each("items", branch, "all", reducer=reduce), {"items": [1, 2, 3]}),
    "loop": (flow("loop").then(grow).repeat_until("format.grow", "n", 250, max_iterations=300).delay(days=1), {}),
    "nested": (flow("nested").run_workflow(flow("inner").delay(hours=1).then(add), "inner"), {}),
    "group": (
        flow("group")
        .start_agents("items", flow("member").delay(hours=1).then(add))
        .wait_for_agent_group(result_key=None)
        .max_tree_cost_units(50),
        {"items": [1, 2]},
    ),
    "signals": (flow("signals").wait_for_signals(["a", "b"], result_key="both", timeout=10**7), {}),
    "approval": (flow("approval").wait_for_approval().must_complete_within(days=100), {}),
    "input": (asked, {}),
    "agent": (flow("agent").then(agent).max_cost_units(20), {}),
    "saga": (flow("saga").then(add).compensate_with(undo).then(add).wait_for_decision().on_cancel(undo), {}),
    "machine": (
        Queuety.machine("machine").state("open").action(add).on("close", "shut").state("shut", terminal="completed"),
        {},
    ),
}
