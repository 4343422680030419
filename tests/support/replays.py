"""Handlers that park and start again."""

import itertools

from queuety_async import handler

_NUMBERS = itertools.count()


def job(function, **options):
    return handler(name=f"replay.{function.__qualname__}.{next(_NUMBERS)}", **{"backoff": 0, **options})(function)


async def parked(q, run):
    info = await q.wait_for_status(run, "waiting_for_signal", timeout=20)
    assert info.status == "waiting_for_signal", info.error
    return info


async def finish(q, run, signal="go"):
    await parked(q, run)
    await q.signal(run, signal)
    return await q.result(run, timeout=20)


@handler
async def child(state):
    return {"seen": dict(state)}
