"""Rows that cannot be read, and commands that cannot be carried out."""

import asyncio

from faults import handlers, internals
from faults.store import POISON
from faults.stories.telling import HELD, ends, story
from faults.verdicts import expect, refused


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
