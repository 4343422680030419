"""What stories share. A story gets a client that meets no fault, and the world, whose workers do."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from faults.verdicts import expect
from queuety_async import NonRetryable, Queuety, handler


class Story(NamedTuple):
    name: str
    tell: Callable
    alone: bool
    options: dict


STORIES = {}


def story(function=None, *, alone=False, **options):
    """`options` are given to every worker. A story that sets the clock far back runs `alone`, since timers stay put."""
    if function is None:
        return lambda function: story(function, alone=alone, **options)
    STORIES[function.__name__] = Story(function.__name__, function, alone, options)
    return function


def flow(name="story"):
    return Queuety.workflow(name)


HELD = flow("held").wait_for_signal("go")


@handler(name="stories.give")
async def give(state, ctx):
    """Takes `seconds`, fails while its process's world has the `obstacle`, and returns `give`."""
    ctx.deps.note("began", ctx.idempotency_key)
    await asyncio.sleep(state.get("seconds", 0))
    if state.get("obstacle") in ctx.deps.obstacles:
        raise NonRetryable("not yet")
    return state.get("give")


@handler(name="stories.broken", max_attempts=1)
async def broken(ctx):
    ctx.deps.note("began", ctx.idempotency_key)
    raise OSError("always")


async def ending(q, run_id):
    """The run's last status, or the type of its error if it failed."""
    info = await q.wait_for_status(run_id, "completed")
    return info.error.type if info.status == "failed" else str(info.status)


async def ends(q, run_ids, wanted, what):
    for run_id in run_ids if isinstance(run_ids, list) else [run_ids]:
        expect(await ending(q, run_id), wanted, what)


async def parked(q, run_id):
    return await q.wait_for_status(run_id, "waiting_for_signal", "waiting_for_workflows")


async def events(q, run_id, kind):
    return [event for event in await q.workflow_timeline(run_id) if event.kind == kind]


async def children(q, run_id):
    return [child for event in await events(q, run_id, "started") for child in event.details["workflow_ids"]]


async def until(look):
    """The first true answer of `await look()`."""
    while not (answer := await look()):
        await asyncio.sleep(0.1)
    return answer
