"""Turning encryption on and rotating its key, with work in flight."""

import asyncio
import contextlib

from faults import handlers
from faults.stories.telling import HELD, ends, story
from faults.verdicts import expect, refused
from queuety_async import MissingKey, NotRunning, StoreUnavailable
from support.keys import NEW, OLD

_LABELS = """
    SELECT substr(head, 1, 11) FROM queuety_runs UNION SELECT substr(origin, 1, 11) FROM queuety_runs
    UNION SELECT substr(events, 1, 11) FROM queuety_journal UNION SELECT substr(body, 1, 11) FROM queuety_definitions
    UNION SELECT substr(metadata, 1, 11) FROM queuety_artifacts"""
_REVEALING = """
    SELECT name FROM queuety_records WHERE name LIKE '%group:%' OR name LIKE 'unique:#%'
    UNION SELECT lane FROM queuety_lanes WHERE lane LIKE '%group:%'
    UNION SELECT definition FROM queuety_runs WHERE definition NOT LIKE '~%'"""


async def _deploy(world, *keys):
    """New workers start beside the old ones, which stop by themselves if they lack a key."""
    old = [*world.processes]
    for process in old:

        def halt(error, process=process, halt=process.store.keys.on_missing):
            process.witness.note("lost")
            world.note("lacked a key")
            halt(error)

        process.store.keys.on_missing = halt
    world.options["encryption_keys"] = keys
    if len(old) < 3:
        await world.start_process()
    client = await world.client()
    for process in old:
        await asyncio.sleep(world.random.choice((0, 0.02, 0.2)))
        await world.restart(process)
    return client


async def _reencrypt(world):
    """In a worker, which meets faults, and killed now and then."""
    for tries in range(100):
        with contextlib.suppress(TimeoutError, StoreUnavailable, NotRunning):
            async with asyncio.timeout(world.random.choice((0.02, 0.1, 30))):
                q = world.random.choice(world.processes) if world.processes and tries < 5 else await world.client()
                await q.reencrypt()
                return


@story(alone=True, encryption_keys=None)
async def key_rotation(q, world):
    """Limits, unique names and keys hold throughout, and in the end one key reads everything."""
    random, limited, keyless = world.random, [], q
    witness = handlers.Witness("user", random, world.notes.append)

    async def load():
        for target in (handlers.grouped, random.choice((handlers.rated, handlers.metered))):
            limited.extend(await q.dispatch_many(target, [{"tenant": "a"}] * 5))
        await world.traffic.act(q, witness, world.traffic.dispatch)
        await asyncio.sleep(random.choice((0, 0.02, 0.1)))

    async def held():
        return [await q.dispatch(HELD, {"who": "a"}, **how) for how in ({"unique": True}, {"idempotency_key": "k"})]

    first = await held()
    for keys in ([OLD], [OLD, NEW], [NEW, OLD])[random.choice((0, 0, 2)) :]:
        await load()
        q = await _deploy(world, *keys)
        if random.random() < 0.5:
            expect(await held(), first, "A unique name and a key after a deploy")
    await load()
    await refused(MissingKey, keyless.dispatch(HELD), "A dispatch with no key")
    world.note("lacked a key")
    await asyncio.gather(_reencrypt(world), load())
    expect(len(await world.database.fetch(_LABELS)), 1, "The number of keys in use after a re-encryption")
    expect(await world.database.fetch(_REVEALING), [], "Names made of values")
    q = await _deploy(world, NEW)
    expect(await held(), first, "A unique name and a key after a rotation")
    for run_id in first:
        await q.signal(run_id, "go")
    await ends(q, [*first, *limited], "completed", "Work across a rotation")
