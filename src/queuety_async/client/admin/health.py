"""`q.health()`: whether this runtime can do its work."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable

from pydantic import computed_field

from queuety_async.client.binding import usable
from queuety_async.client.model import Model
from queuety_async.definition.arguments import PERIOD, Duration, check
from queuety_async.errors import QueuetyError
from queuety_async.runtime.engine import Engine
from queuety_async.store import schema
from queuety_async.store.interface import PATIENCE

_LONGEST_WITHOUT_SURVEY = 1.5 * PATIENCE


class Health(Model):
    """One look at a runtime. It is true if all is well."""

    database: bool
    """The database answers, and no commit is being held for a fault."""
    loop: bool
    """The runtime is started, and its event loop gets round to it."""
    claiming: bool | None
    """It looks for work and takes what it has a free slot for. `None` for a client."""
    problems: list[str]
    """A sentence for each that is false."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether there is no problem."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def not_running(reason: Exception, *, worker: bool) -> Health:
    return Health(database=False, loop=False, claiming=False if worker else None, problems=[str(reason)])


async def _fault(probe: Awaitable[object], seconds: float, what: str) -> str | None:
    try:
        await asyncio.wait_for(probe, seconds)
    except TimeoutError:
        return f"{what} within {seconds:g} s."
    except QueuetyError as error:
        return str(error)
    return None


async def _database_problem(engine: Engine, seconds: float) -> str | None:
    silent = await _fault(engine.store.read(schema.FORMAT_QUERY), seconds, "The database did not answer")
    return silent or (f"Commits are failing. {engine.writer.fault}" if engine.writer.fault else None)


async def _claiming_problem(engine: Engine, seconds: float) -> str | None:
    if not engine.settings.worker:
        return None
    if not engine.scheduler.active:
        return "The worker is stopping."
    if (silence := time.monotonic() - engine.poller.surveyed_at) > _LONGEST_WITHOUT_SURVEY:
        return f"The worker has not been able to look for work for {silence:.0f} s."
    # Every batch takes up the work that is due, so one that gets through has claimed all that it could.
    return await _fault(engine.writer.call(None, lambda tx: None), seconds, "The worker could not claim work")


async def _loop_problem(seconds: float) -> str | None:
    began = time.monotonic()
    await asyncio.sleep(0)
    lag = time.monotonic() - began
    return f"The event loop took {lag:.1f} s for one round." if lag > seconds else None


async def look_at(started: Engine | None, timeout: Duration, *, worker: bool) -> Health:
    seconds = check(PERIOD, timeout, "timeout")
    try:
        engine = usable(started)
    except QueuetyError as error:
        return not_running(error, worker=worker)
    loop = await _loop_problem(seconds)
    database, claiming = await asyncio.gather(_database_problem(engine, seconds), _claiming_problem(engine, seconds))
    return Health(
        database=not database,
        loop=not loop,
        claiming=not claiming if worker else None,
        problems=[*dict.fromkeys(filter(None, (database, loop, claiming)))],
    )
