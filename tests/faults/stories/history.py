"""Copies of a run, going back in it, and deleting it."""

import asyncio

from faults import handlers
from faults.stories.telling import children, ending, ends, flow, give, parked, story, until
from faults.verdicts import expect, refused, require
from queuety_async import (
    WorkflowFinished,
)

_STEPS = flow().then(handlers.plain, "a").then(handlers.plain, "b").wait_for_signal("go", name="c").then(handlers.plain)


@story
async def fork_and_replay(q, world):
    run_id = await q.dispatch(_STEPS.max_transitions(4).max_tree_cost_units(50))
    before = await parked(q, run_id)
    fork = await q.fork_workflow(run_id, at_step="b", state={"copy": {}})
    wanted = await q.workflow_state_at(run_id, 1) | {"copy": {}}
    expect(await q.workflow_state_at(fork, 0), wanted, "The first state of a fork")
    links = (await q.workflow_digest(fork)).forked_from, (await q.workflow_digest(run_id)).forks
    expect(links, (run_id, [fork]), "The links between a run and its fork")
    export = await q.export_workflow(run_id)
    export["state"]["copy"] = dict(export["budget"])
    replay = await q.workflow_status(await q.replay_workflow(export))
    expect((replay.status, replay.current_step_name, replay.state), ("paused", "c", export["state"]), "A replay")
    expect(replay.budget["transitions"], 2, "The budget that a replay has used")
    await q.resume_workflow(replay.workflow_id)
    for copy in (fork, replay.workflow_id):
        await q.signal(copy, "go")
        await ends(q, copy, "completed", "A copy")
    expect(await q.workflow_status(run_id), before, "The original")


@story
async def rewind(q, world):
    """Going back keeps the children that the run still knows, and cancels those that it forgets."""
    steps = flow().start_agents("kids", flow("agent").wait_for_signal("go"), name="start").then(give, "between")
    run_id = await q.dispatch(steps.wait_for_agent_group(cancel_remaining=True), {"kids": [{}]})
    for step, status in (("between", "waiting_for_signal"), ("start", "cancelled")):
        await parked(q, run_id)
        await q.rewind_workflow(run_id, step)
        expect((await q.workflow_status((await children(q, run_id))[0])).status, status, f"A child, back at {step}")
    outer = await q.dispatch(flow().run_workflow(_STEPS.compensate_with(handlers.undo)))
    await q.rewind_workflow(outer, 0)
    first, *_ = await children(q, outer)
    await ends(q, first, "cancelled", "The nested run of a rewound step")
    await refused(WorkflowFinished, q.rewind_workflow(first, 0), "Rewinding a cancelled run")


async def _exists(q, run_id):
    return await q.workflow_status(run_id) is not None


@story
async def purge(q, world):
    """What a live or failed run may still need stays, and a cascade reaches past a purged generation."""
    world.note("provoked", "WorkflowNotFound")
    done, awaited = await q.dispatch(give, idempotency_key="k"), await q.dispatch(give)
    waiter = await q.dispatch(flow().wait_for_workflow(awaited, "got").wait_for_signal("go"))
    middle = flow("agent").start_workflows("kids", flow("agent").wait_for_signal("go"))
    root = await q.dispatch(flow().start_workflows("kids", middle).wait_for_signal("go"), {"kids": [{"kids": [{}]}]})
    (child,) = await children(q, root)
    (grandchild,) = await children(q, child)
    capped = await q.dispatch(flow().max_tree_cost_units(9).start_workflows("kids", flow("agent").then(give)), _FAILING)
    (spender,) = await children(q, capped)
    nesting = flow().run_workflow(flow().then(give).compensate_with(handlers.undo), "a").run_workflow(flow().then(give))
    nester = await q.dispatch(flow().run_workflow(nesting, "b").wait_for_signal("go"))
    await q.wait_for_status(nester, "waiting_for_signal")
    for run_id in (done, awaited, spender):
        await ending(q, run_id)
    await asyncio.sleep(1)
    await q.retry_workflow(spender)
    await ending(q, spender)
    await q.cancel_workflow(root)
    inner = await children(q, (await children(q, nester))[0])
    await q.purge(0.9)
    expect([await _exists(q, each) for each in (done, awaited, child, inner[0])], [False, True, False, True], "Kept")
    require(await q.dispatch(give, idempotency_key="k") != done, "A purged run kept its key")
    await q.cancel_workflow(root, cascade=True)
    await ends(q, grandchild, "cancelled", "A descendant of a purged run")
    if await _exists(q, spender) and not await _exists(q, capped):
        await refused(WorkflowFinished, q.retry_workflow(spender), "Spending under a purged cap")
    await ends(q, await q.dispatch(give, after=[done]), "DependencyFailed", "Waiting for a purged run")
    await q.signal(waiter, "go")


_FAILING = {"kids": [{"obstacle": "always"}]}


@story(retention=1)
async def retention(q, world):
    world.note("provoked", "WorkflowNotFound")
    batch = await q.create_batch([(give, {"obstacle": "always"}), (give, {})], catch=handlers.plain)
    ids = [batch, *(await q.batch_status(batch)).job_ids]

    async def all_gone():
        return not any([await _exists(q, run_id) for run_id in ids])

    await until(all_gone)
