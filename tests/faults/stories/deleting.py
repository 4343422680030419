"""Runs that are deleted in the middle of their work, while others wait for them and users steer them."""

import asyncio
import contextlib

from faults.handlers import Witness
from faults.stories.telling import HELD, ending, flow, story, until
from faults.verdicts import expect, require
from queuety_async import InvalidTransition, WorkflowNotFound

_SURVIVORS = """
    WITH RECURSIVE every AS (SELECT id, parent FROM queuety_runs UNION SELECT id, parent FROM purged_runs),
    tree(id) AS (SELECT $1 UNION SELECT every.id FROM every JOIN tree ON every.parent = tree.id)
    SELECT id FROM queuety_runs r WHERE id IN tree OR name = 'queuety.webhook' AND EXISTS (
        SELECT 1 FROM queuety_journal j, tree WHERE j.run = r.id AND j.seq = 1 AND NOT instr(j.events, '"copied"')
        AND instr(j.events, '"workflow_id\\":' || tree.id || ','))"""
"""A run's descendants and the messages about them, but not a user's fork of a message."""


async def _delete(q, world, run_id, graces, force, tags):
    """First through a process that may die or lose the database half way, and then again."""
    random = world.random
    options = {"cancel": random.random() < 0.8, "grace": random.choice(graces)}
    options["force"] = options["cancel"] and force

    def delete(q, *_):
        return q.delete_workflows(tags=tags, **options) if tags else q.delete_workflow(run_id, **options)

    await asyncio.sleep(random.choice((0, 0.01, 0.1, 0.5)))
    process = random.choice(await until(lambda: asyncio.sleep(0, world.processes)))
    await world.traffic.act(process, process.witness, delete)
    try:
        with contextlib.suppress(WorkflowNotFound):
            await delete(q)
    except InvalidTransition as error:
        owing = not options["force"] and "force=True" in str(error)
        require(owing or not options["cancel"], "A deletion with cancel=True was refused")
    else:
        expect(await world.database.fetch(_SURVIVORS, run_id), [], f"What is left of run {run_id}")


async def _steer(q, world, witness):
    traffic = world.traffic
    for _ in range(4):
        await asyncio.sleep(world.random.choice((0.01, 0.1, 0.3)))
        await traffic.act(q, witness, world.random.choice((traffic.retry, traffic.signal, traffic.pause, traffic.fork)))


@story(alone=True)
async def deletion(q, world):
    random, traffic = world.random, world.traffic
    witness = Witness("user", random, world.notes.append)
    world.note("provoked", "WorkflowNotFound")
    world.note("deleting")
    if len(graces := random.choice(((0, 0.02, 5), (5,)))) > 1:
        world.note("short grace")
    if force := random.random() < 0.5:
        world.note("forced deletion")
    await world.subscribe(q, "deletion", events=["completed", "failed", "cancelled", "gate_opened"])
    for _ in range(4):
        await traffic.act(q, witness, random.choice((traffic.dispatch, traffic.function, traffic.jobs, traffic.burst)))
    tags, nesting = {"tenant": "gone"}, flow("agent").run_workflow(HELD)
    family = await q.dispatch(flow().start_workflows("kids", nesting), {"kids": [{}]}, tags=tags)
    doomed = {family, *(random.choice(traffic.runs or [family]) + random.choice((0, 0, 1)) for _ in range(3))}
    doomed = sorted(each for each in doomed if each <= family)
    waiters = [await q.dispatch(flow().wait_for_workflow(each, "theirs")) for each in doomed]
    steering = [_steer(q, world, witness)] if traffic.runs else []
    await asyncio.gather(
        *steering, *(_delete(q, world, each, graces, force, each == family and tags) for each in doomed)
    )
    for waiter, awaited in zip(waiters, doomed, strict=True):
        if not await q.workflow_status(awaited) and (await q.workflow_status(waiter)).status != "paused":
            require(await ending(q, waiter) in ("completed", "DependencyFailed"), "A waiter ended oddly")
