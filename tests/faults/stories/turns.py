"""Fairness keys and debouncing."""

import asyncio
import itertools
from unittest import mock

from faults.stories.telling import ends, events, flow, give, story
from faults.stories.transactions import Open, _as_it_is
from faults.verdicts import expect, require
from queuety_async import Debounce
from queuety_async.client import transactions

TWO_AT_ONCE = flow().then(give, cost_units=0, concurrency_limit=2)


async def _began(q, run_id):
    return (await events(q, run_id, "attempt"))[0].at


@story(alone=True, concurrency=2)
async def fair_turns(q, world):
    """A small tenant's jobs pass a large one's, for slots and at a shared limit, whichever workers die."""
    job = world.random.choice((flow().then(give), TWO_AT_ONCE))
    await q.queues.pause("default")
    large = await q.dispatch_many(job, [{"seconds": 0.02}] * 40, fairness_key="large")
    small = await q.dispatch_many(job, [{"seconds": 0.02}] * 3, fairness_key="small")
    await q.queues.resume("default")
    await ends(q, large + small, "completed", "A tenant's job")
    middle = sorted([await _began(q, each) for each in small])[1]
    ahead = sum([await _began(q, each) < middle for each in large])
    require(ahead < 30, f"A small tenant waited behind {ahead} jobs of a large one")


@story
async def debounced_calls(q, world):
    """Each call is answered by a run of its tenant's with its payload or a later one, and no two runs overlap."""
    random, job = world.random, flow("debounced").then(give)
    debounce = Debounce(random.random().hex(), 0.3, random.choice((None, 0.5)))
    clients, calls = (q, await world.client()), {"a": [], "b": []}
    for number in range(12):
        tenant = random.choice("ab")
        payload = {"seconds": random.choice((0, 0.5)), "give": {"whose": tenant, "number": number}}
        run_id = await random.choice(clients).dispatch(job, payload, debounce=debounce, tags={"tenant": tenant})
        calls[tenant].append((number, run_id))
        await asyncio.sleep(random.choice((0, 0, 0.1, 0.6)))
    for tenant, made in calls.items():
        latest = {run_id: number for number, run_id in made}
        for run_id, number in latest.items():
            result = await q.result(run_id)
            expect(result["whose"], tenant, "The tenant of a debounced run")
            expect(result["number"], number, "The payload of a debounced run")
        for earlier, later in itertools.pairwise(latest):
            gap = await _began(q, later) - (await q.workflow_status(earlier)).ended_at
            require(gap.total_seconds() >= -2 * world.skew, "Two debounced runs overlapped")
    pair = await q.dispatch_many(job, [{}, {}], debounce=debounce)
    expect(pair[0], pair[1], "The run of two calls at once")


@story
async def debounced_in_transactions(q, world):
    """Calls that commit with their callers' rows join the others afterwards, and each ends as its run does."""
    random, job = world.random, flow("debounced").then(give)
    debounce, ids, obstacle = Debounce(random.random().hex(), 0.5), [], random.choice((None, "always"))
    with mock.patch.object(transactions, "caller_of", _as_it_is):
        for number in range(5):
            own = Open(q) if random.random() < 0.7 else None
            payload = {"give": {"number": number}, "obstacle": obstacle}
            ids.append(await q.dispatch(job, payload, debounce=debounce, connection=own))
            if own:
                own.end()
            await asyncio.sleep(random.choice((0.05, 0.05, 0.7)))
    await ends(q, ids, "NonRetryable" if obstacle else "completed", "A debounced call")
    for number, run_id in () if obstacle else enumerate(ids):
        require((await q.result(run_id))["number"] >= number, "A debounced call was answered with an earlier payload")
