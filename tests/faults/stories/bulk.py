"""Bulk changes that are cut short and made again, while the runs go on and their users steer them."""

import asyncio
from unittest import mock

from faults.stories.telling import HELD, ends, flow, give, story, until
from faults.verdicts import expect
from queuety_async.client.runs import bulk

_STUCK = {"obstacle": "bulk"}


async def _twice(q, world, change):
    """First through a process that may die or lose the database half way, and then again."""
    process = world.random.choice(await until(lambda: asyncio.sleep(0, world.processes)))
    with mock.patch.multiple(bulk, _BATCH=2, _PAGE=4):
        await world.traffic.act(process, process.witness, lambda q, _: change(q))
        await change(q)


async def _ids(q, **where):
    return sorted(info.workflow_id for info in await q.list_workflows(limit=1000, brief=True, **where))


@story
async def bulk_retry(q, world):
    world.obstacles.add("bulk")
    ours, theirs = {"tenant": "a"}, {"tenant": "b"}
    failing = [
        *await q.dispatch_many(give, [_STUCK] * 5, tags=ours),
        await q.dispatch(flow().run_workflow(flow().then(give)), _STUCK, tags=ours),
        await q.chain([(give, _STUCK)] * 3, tags=ours),
    ]
    spared = await q.dispatch(give, _STUCK, tags=theirs)
    for run_id in (*failing, spared):
        await q.wait_for_status(run_id, "failed")
    expect(sum(group.count for group in await q.failure_groups(tags=ours)), 10, "The failures of a tenant")
    world.obstacles.discard("bulk")
    await _twice(q, world, lambda q: q.retry_workflows(tags=ours))
    await ends(q, failing, "completed", "A run retried in bulk")
    for run_id in await _ids(q, tags=ours):
        retries = [event for event in await q.workflow_timeline(run_id) if event.kind == "retried"]
        expect(len(retries), 1, "The retries of a run")
    expect(await _ids(q, tags=ours, error_type="NonRetryable"), [], "The runs listed as failed")
    expect(await _ids(q, tags=theirs, error_type="NonRetryable"), [spared], "Another tenant's failures")


@story
async def bulk_cancel(q, world):
    """A run that leaves the filter is cancelled only if that came first."""
    ours = {"tenant": "a"}
    held = await q.dispatch_many(HELD.wait_for_signal("more"), [{}] * 6, tags=ours)
    spared = await q.dispatch(HELD, tags={"tenant": "b"})
    paused = []

    async def pause(run_id):
        async def call(q, _):
            await q.pause_workflow(run_id)
            paused.append(run_id)

        await asyncio.sleep(world.random.uniform(0, 0.02))
        await world.traffic.act(q, None, call)

    cancel = _twice(q, world, lambda q: q.cancel_workflows(tags=ours, status="waiting_for_signal"))
    await asyncio.gather(cancel, *map(pause, held[3:]))
    expect(await _ids(q, tags=ours, status="paused"), sorted(paused), "The runs that had left the filter")
    await _twice(q, world, lambda q: q.cancel_workflows(tags=ours))
    await ends(q, held, "cancelled", "A run cancelled in bulk")
    expect((await q.workflow_status(spared)).status, "waiting_for_signal", "Another tenant's runs")
