"""What an attempt needs from its run's journal before the handler can start."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from queuety_async.core import journal
from queuety_async.core.model import memos
from queuety_async.core.model.events import Emitted
from queuety_async.core.model.history import StateHistory
from queuety_async.core.model.spaces import Undo
from queuety_async.errors import StoreUnavailable
from queuety_async.runtime.handlers.attempt import Attempt

_PAUSE = 0.25


async def _entries(attempt: Attempt, first: int, last: int) -> list[str]:
    """A storage fault is waited out, so that it uses no attempt."""
    while True:
        try:
            return [text async for _, text in attempt.process.reader.entries(attempt.claim.run, first, last)]
        except StoreUnavailable:
            await asyncio.sleep(_PAUSE)


async def state_left(attempt: Attempt, undo: Undo) -> Mapping[str, bytes]:
    """The state that the step being compensated left behind."""
    run, first = attempt.run, undo.source
    if not (run.history and run.history.reaches(first, undo.transition)):
        events = journal.events(await _entries(attempt, first, undo.last), from_snapshot=first > 1)
        run.history = StateHistory(first, events, undo.transition)
    return run.history.back_to(undo.transition)


async def chunks(attempt: Attempt) -> list[str]:
    """What earlier attempts at this task emitted, as JSON."""
    task = attempt.task
    events = journal.events(await _entries(attempt, memos.stream_of(attempt.memos).first_version, attempt.run.version))
    batches = [event for event in events if isinstance(event, Emitted)]
    return [
        chunk for each in batches if (each.visit, each.branch) == (task.visit, task.branch) for chunk in each.chunks
    ]
