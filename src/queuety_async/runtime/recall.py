"""What an attempt needs from its run's journal before the handler can start."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from queuety_async.core import effects, journal, tasks
from queuety_async.core.events import fields
from queuety_async.core.trail import Trail
from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.attempt import Attempt

_PAUSE = 0.25


async def _entries(attempt: Attempt, first: int, last: int) -> list[str]:
    """A storage fault is waited out, so that it uses no attempt."""
    while True:
        try:
            return [text async for _, text in attempt.engine.reader.entries(attempt.claim.run, first, last)]
        except StoreUnavailable:
            await asyncio.sleep(_PAUSE)


async def state_left(attempt: Attempt) -> Mapping[str, bytes]:
    """The state that the step being compensated left behind."""
    first, last, transition = attempt.state_position or []
    run = attempt.run
    if not (run.trail and run.trail.reaches(first, transition)):
        events = journal.events(await _entries(attempt, first, last), from_snapshot=first > 1)
        run.trail = Trail(first, events, transition)
    return run.trail.back_to(transition)


async def chunks(attempt: Attempt) -> list[str]:
    """What earlier attempts at this task emitted, as JSON."""
    task = attempt.task
    events = journal.events(await _entries(attempt, effects.first_chunk(attempt.memos), attempt.run.version))
    batches = [fields(event) for event in events if event[0] == "chunks"]
    ours = [batch for batch in batches if (batch["visit"], batch["branch"]) == (task.visit, tasks.branch_of(task))]
    return [chunk for batch in ours for chunk in batch["chunks"]]
