"""Steps that meet a state which they cannot use, or a limit of the process."""

from pydantic import BaseModel

from faults import handlers
from faults.stories.telling import broken, ends, flow, give, story
from faults.verdicts import expect, refused, require
from queuety_async import END, BudgetExceeded, Capacity, InvalidPayload, handler


@handler(name="stories.hoarder")
async def hoarder(ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    await ctx.put_artifact("large", b"x" * 4001)


_AGENT = flow("agent").then(give)
_MISFITS = (
    (flow().for_each("items", give), {}, "InvalidState"),
    (flow().for_each("items", give), {"items": 3}, "InvalidState"),
    (flow().for_each("items", give), {"items": [0] * 31}, "InvalidState"),
    (flow().for_each("items", give, mode="quorum", quorum="n"), {"items": [0], "n": "all"}, "InvalidState"),
    (flow().for_each("items", give, reducer=broken), {"items": [0]}, "OSError"),
    (flow().for_each("items", broken, mode="first_success"), {"items": [0, 1]}, "ForEachFailed"),
    (flow().for_each("items", broken, mode="settled", max_failures=1), {"items": [0, 1]}, "ForEachFailed"),
    (flow().for_each("items", broken, mode="settled"), {"items": [0]}, "completed"),
    (flow().for_each("items", give), {"items": [0] * 4, "give": "x" * 1500}, "InvalidPayload"),
    (flow().then(give), {"give": {"_next_step": "nowhere"}}, "InvalidState"),
    (flow().then(give), {"_next_step": "nowhere"}, "completed"),
    (flow().then(give, concurrency_group="tenant:{who}"), {}, "InvalidState"),
    (flow().then(give, concurrency_group="tenant:{who}!"), {"who": "x" * 100}, "completed"),
    (flow().then(broken, max_attempts=2, backoff="linear"), {}, "OSError"),
    (flow().wait_for_workflows("peers"), {}, "DependencyFailed"),
    (flow().wait_for_workflows("peers"), {"peers": ["seven"]}, "DependencyFailed"),
    (flow().wait_for_workflows("peers"), {"peers": [*range(9000, 9022)]}, "DependencyFailed"),
    (flow().wait_for_workflow("peers"), {"peers": [1, 2]}, "DependencyFailed"),
    (flow().wait_for_signals(["a", "b"], "quorum", quorum="n"), {"n": 3}, "InvalidState"),
    (flow().start_agents("kids", _AGENT), {"kids": [0] * 9, "large": "x" * 1000}, "InvalidPayload"),
    (flow().start_agents("kids", _AGENT.max_state_bytes(20)), {"kids": ["x" * 30]}, "BudgetExceeded"),
    (flow().run_workflow(_AGENT.max_state_bytes(20)), {"large": "x" * 30}, "BudgetExceeded"),
    (flow().delay(0, name="a").repeat_until("a", "never", max_iterations=110), {}, "MaxIterationsExceeded"),
    (flow().then(broken, max_attempts=2, backoff="exponential"), {}, "OSError"),
    (flow().then(hoarder), {}, "InvalidPayload"),
)


@story(capacity=Capacity(items=30, state_bytes=5000, value_bytes=4000, signals=3))
async def misfits(q, world):
    world.note("provoked", "InvalidState", "InvalidPayload")
    for steps, state, wanted in world.random.sample(_MISFITS, len(_MISFITS)):
        await ends(q, await q.dispatch(steps, state), wanted, f"A step over {state!r:.60}")
    run_id = await q.dispatch(flow().max_for_each_items(2).wait_for_signal("go").for_each("items", give))
    await refused(BudgetExceeded, q.signal(run_id, "go", {"items": [0] * 3}), "A signal with too many items")
    for _ in range(3):
        await q.signal(run_id, "noise")
    await refused(InvalidPayload, q.signal(run_id, "noise"), "One signal too many")
    await q.signal(run_id, "go", {"items": []})


@story
async def loops(q, world):
    """Laps do not hand their results to the next lap's children, and a loop entered again has all its laps."""
    lap = (
        flow().start_agents("kids", _AGENT, name="lap").wait_for_agent_group().run_workflow(flow().then(give), "inner")
    )
    run_id = await q.dispatch(
        lap.repeat_until("lap", "never", max_iterations=2, on_exhausted="last").then(give, "last"), _LAPS
    )
    result = await q.result(run_id)
    (last,) = result["agent_workflow_ids"]
    require("agent_results" not in (await q.workflow_status(last)).state, "A child inherited earlier results")
    merging = flow().start_agents("kids", _AGENT).wait_for_agent_group(result_key=None).then(handlers.plain)
    require("k0" in await q.result(await q.dispatch(merging, {"kids": [{"give": {"k0": 0, "trail": []}}]})), "No merge")
    inner = (
        flow()
        .delay(0, name="outer")
        .then(handlers.plain, "inner")
        .wait_for_signal("go", timeout=0.01, on_timeout="test", next="back")
    )
    inner = inner.repeat_until("inner", "never", max_iterations=1, on_exhausted="back", name="test")
    run_id = await q.dispatch(inner.repeat_until("outer", "never", max_iterations=1, on_exhausted=END, name="back"))
    await q.result(run_id)
    expect((await q.workflow_status(run_id)).budget["cost_units"], 4, "The laps of a loop in a loop")


_LAPS = {"kids": [0], "give": {"n": 1}}


@handler(name="stories.router")
async def router(state, ctx):
    """Gives the next of its `outputs` at each visit."""
    ctx.deps.note("began", ctx.idempotency_key)
    turn = state.get("_turn", 0)
    return {"_turn": turn + 1, **state["outputs"][turn]}


@story
async def jumps(q, world):
    """Leaving a loop by a jump gives it its laps back, and a flag that was pruned meanwhile is not taken for false."""
    world.note("provoked", "InvalidState")
    steps = (
        flow().then(router, "before").then(router, "body").repeat_until("body", "done", max_iterations=1, name="test")
    )
    outputs = [{}, {}, {"_next_step": "before"}, {}, {}, {"done": True}]
    await ends(q, await q.dispatch(steps, {"outputs": outputs}), "completed", "A loop that was entered twice")
    steps = flow().prune_state_after(1).then(router, "body").repeat_until("body", "done", name="test")
    steps = steps.then(router, "after").then(router, "aside").then(router, "last")
    outputs = [{"done": False, "_next_step": "aside"}, {}, {"_next_step": "test"}]
    await ends(q, await q.dispatch(steps, {"outputs": outputs}), "InvalidState", "A loop whose flag was pruned")


class _Tally(BaseModel):
    count: int = 0


@handler(name="stories.modelled")
async def modelled(state) -> _Tally:
    return _Tally()


@handler(name="stories.choosy", max_attempts=1)
async def choosy(state, item, index, ctx):
    return await give({"obstacle": item, "seconds": 0.3 * bool(item)}, ctx)


@story
async def branches(q, world):
    """A default replaces no other branch's value, and a retry runs only the branches that have no output."""
    run_id = await q.dispatch(flow().parallel([give, modelled]), {"give": {"count": 5}})
    expect((await q.result(run_id))["count"], 5, "A value beside a default")
    world.obstacles.add("down")
    run_id = await q.dispatch(flow().for_each("items", choosy), {"items": [None, "down", None]})
    await ends(q, run_id, "NonRetryable", "A fan-out with a failed branch")
    world.obstacles.remove("down")
    await q.retry_workflow(run_id)
    await q.result(run_id)
    expect((await q.workflow_status(run_id)).budget["cost_units"], 3, "The branches that were paid for")
