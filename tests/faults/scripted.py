"""Handlers that a test steers from outside, and a worker process that runs them.

A worker prints a line for each thing its handlers do, and goes on when the test creates a file.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

from queuety_async import Queuety, handler


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


async def until_exists(path):
    while not Path(path).exists():
        await asyncio.sleep(0.01)


@handler(name="scripted.quick")
async def quick(state, ctx):
    say("quick", ctx.workflow_id)
    return {"count": state.get("count", 0) + 1}


@handler(name="scripted.touch")
async def touch(state):
    Path(state["gate"]).with_suffix(".done").touch()


async def _hold(state, ctx):
    say("began", ctx.workflow_id, os.getpid())
    try:
        await until_exists(state["gate"])
    except asyncio.CancelledError:
        await asyncio.sleep(0.01)
        say("cancelled", ctx.workflow_id)
        raise
    say("finished", ctx.workflow_id)
    return {"pid": os.getpid(), "attempt": ctx.attempt}


@handler(name="scripted.held", max_attempts=1)
async def held(state, ctx):
    return await _hold(state, ctx)


@handler(name="scripted.exclusive", concurrency_limit=1)
async def exclusive(state, ctx):
    return await _hold(state, ctx)


@handler(name="scripted.costly", cost_units=30)
async def costly(state, ctx):
    return await _hold(state, ctx)


@handler(name="scripted.stubborn", max_attempts=1)
async def stubborn(state, ctx):
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            return await _hold(state, ctx)


@handler(name="scripted.threaded", max_attempts=1)
def threaded(state, ctx):
    say("began", ctx.workflow_id, os.getpid())
    while not Path(state["gate"]).exists():
        time.sleep(0.01)
    return {"pid": os.getpid(), "attempt": ctx.attempt}


@handler(name="scripted.blocking")
async def blocking(state, ctx):
    say("blocking", ctx.workflow_id)
    time.sleep(state["seconds"])
    say("unblocked", ctx.workflow_id)


@handler(name="scripted.poison")
async def poison(state):
    await asyncio.sleep(0.05 + state.get("after", 0))
    say("dying")
    os.kill(os.getpid(), signal.SIGKILL)


async def serve(database, options):
    """Work until the test sends a line, then stop."""
    logging.basicConfig(stream=sys.stdout, format="log %(message)s")
    async with Queuety(database, **options):
        say("ready")
        await asyncio.to_thread(sys.stdin.readline)
    say("stopped")


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], json.loads(sys.argv[2])))
