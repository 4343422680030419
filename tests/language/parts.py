"""Handlers and checks that these tests share."""

import asyncio
import itertools

import pytest

from queuety_async import NonRetryable, WorkflowFailed, handler

_numbers = itertools.count()


def step(function, **options):
    """Register any function, such as a lambda, under a name of its own."""
    return handler(name=f"language.{next(_numbers)}", **options)(function)


def gives(**output):
    async def give():
        return output

    return step(give)


def notes(log, label, **output):
    """A handler that appends `label` to `log`."""

    async def note():
        log.append(label)
        return output

    return step(note)


@handler(name="language.count")
async def count(state):
    return {"n": state.get("n", 0) + 1}


@handler(name="language.refuse")
async def refuse():
    raise NonRetryable("refused")


class Held:
    """A handler that runs until it is released, and records whether it was cancelled."""

    def __init__(self, **output):
        self.started, self.release, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def hold():
            self.started.set()
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
            return output

        self.handler = step(hold)


async def settled(q, run):
    """The run's status once nothing more happens without time passing."""
    await q.advance(patience=30)
    return await q.workflow_status(run)


async def outcome(q, builder, payload=None):
    return await q.result(await q.dispatch(builder, payload))


async def failure(q, run):
    with pytest.raises(WorkflowFailed) as raised:
        await q.result(run)
    return raised.value.error
