"""Rows that cannot be read, and commands that cannot be carried out."""

import asyncio

from faults import handlers, internals
from faults.store import POISON
from faults.stories.telling import HELD, children, ending, ends, flow, give, story
from faults.verdicts import expect, refused
from queuety_async import (
    DamagedData,
    handler,
)


@story
async def damaged_run(q, world):
    """It is set aside with its place given back, and goes on once restored. Cancelling it frees those who wait."""
    random = world.random
    steps = flow("agent").then(give, concurrency_limit=1).run_workflow(flow().delay(0.3)).then(give)
    tree = flow().max_tree_cost_units(50).start_agents("kids", steps).wait_for_agent_group(mode="settled")
    root = await q.dispatch(tree, {"kids": [{"seconds": 0.5}] * 2})
    victim = random.choice((root, *await children(q, root)))
    await asyncio.sleep(random.choice((0.2, 0.2, 0.7)))
    for process in [*world.processes]:
        process.crash()  # Or one that has the run in memory writes it anew.
    restore = world.damage(victim, random.choice(("head", "origin")))
    fresh = await world.client()
    await refused(DamagedData, fresh.pause_workflow(victim), "Pausing a damaged run")
    await ends(q, await q.dispatch(flow().then(give, concurrency_limit=1)), "completed", "Work beside a damaged run")
    await asyncio.sleep(2)
    if cancels := random.random() < 0.5:
        await fresh.cancel_workflow(victim, cascade=True)
    restore()
    await ends(fresh, victim, "cancelled" if cancels else "completed", "A damaged run")
    await ends(fresh, root, "cancelled" if cancels and victim == root else "completed", "Its tree")


@story
async def damaged_record(q, world):
    """A limit's record is rebuilt from the claims, so the limit holds and nobody is shut out."""
    ids = await q.dispatch_many(handlers.grouped, [{"tenant": "a"}] * 8)
    await asyncio.sleep(world.random.choice((0.02, 0.1)))
    for process in [*world.processes]:
        await world.restart(process)
        world.damage_records("limit:running:%")
    await ends(q, ids, "completed", "Work under a damaged limit")


@story
async def bad_command(q, world):
    """It fails alone, and leaves no trace, however many share its commit."""
    world.database.picky = True
    ids = await q.dispatch_many(HELD, [{}] * 5)
    calls = [q.signal(run_id, "go") for run_id in ids[2:]]
    calls += [refused(Exception, q.signal(ids[0], "go", POISON), "A value that the database refuses")]
    calls += [refused(ZeroDivisionError, internals.bad_command(q, ids[1]), "A command with a bug")]
    world.random.shuffle(calls)
    verdicts = await asyncio.gather(*calls, return_exceptions=True)
    expect(verdicts, [None] * 5, "The calls that shared a commit with a bad one")
    statuses = [(await q.workflow_status(run_id)).status for run_id in ids]
    expect(statuses, [*["waiting_for_signal"] * 2, *["completed"] * 3], "Their runs")
    await q.signal(ids[1], "go")
    await ends(q, ids[1], "completed", "A run after a bad command")


@handler(name="stories.spoiler")
async def spoiler(state):
    return {"value": POISON}


@story
async def refused_result(q, world):
    """Nobody is there to hear of it, so the run fails rather than hangs."""
    world.note("poisoned")
    world.note("provoked", "InternalError")
    ids = [await q.dispatch(give), await q.dispatch(flow().delay(0.1).then(spoiler)), await q.dispatch(give)]
    world.database.picky = True
    expect([await ending(q, run_id) for run_id in ids], ["completed", "InternalError", "completed"], "A refused result")
