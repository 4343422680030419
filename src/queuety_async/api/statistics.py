"""Reads for overviews such as the dashboard. Each is bounded, however many runs are stored."""

from __future__ import annotations

import asyncio
import contextlib
from itertools import islice
from typing import Any, Final

from queuety_async.api import activity, family, recent
from queuety_async.api.activity import Activity
from queuety_async.api.base import also_on_class
from queuety_async.api.dispatching import Dispatching
from queuety_async.api.family import Family
from queuety_async.api.inspecting import Inspecting
from queuety_async.api.outline import GateInfo, WorkflowOutline, gate_of, outline
from queuety_async.api.recent import RecentEvents
from queuety_async.api.steering import Steering
from queuety_async.core import lanes
from queuety_async.core.run import HUMAN_GATES
from queuety_async.definition.arguments import COUNT, PERIOD, UNITS, Duration, check, run_id
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.values import public

# A range and an order, where an equality would do, keep PostgreSQL on the index whatever its statistics say.
COUNTS: Final = "SELECT " + ", ".join(
    f"""(SELECT count(*) FROM (SELECT 1 FROM queuety_runs WHERE status BETWEEN '{status}' AND '{status}'
        ORDER BY status LIMIT $1) few)"""
    for status in WorkflowStatus
)
NAMES: Final = """
    WITH RECURSIVE found(name) AS (
        SELECT min(name) FROM queuety_runs
        UNION ALL
        SELECT (SELECT min(name) FROM queuety_runs WHERE name > found.name) FROM found WHERE found.name IS NOT NULL
    )
    SELECT name FROM found WHERE name IS NOT NULL LIMIT $1"""
GATED: Final = "SELECT run FROM queuety_lanes WHERE lane = $2 ORDER BY rank, run LIMIT $1"
GATED_COUNT: Final = f"SELECT count(*) FROM ({GATED}) few"

_FLUSH_PATIENCE = 1.0
_STATE_EXCERPT = 10_000
_SMALL_RUN = 500_000


class Statistics(Dispatching, Inspecting, Steering):
    @also_on_class
    async def count_workflows(self, *, cap: int = 10_000) -> dict[WorkflowStatus, int]:
        """How many runs have each status. Counting stops at `cap`."""
        (counts,) = await self._engine.reader.fetch(COUNTS, check(COUNT, cap, "cap"))
        return dict(zip(WorkflowStatus, counts, strict=True))

    @also_on_class
    async def workflow_names(self, *, limit: int = 200) -> list[str]:
        """The names that stored runs have, in order."""
        return [row[0] for row in await self._engine.reader.fetch(NAMES, check(COUNT, limit, "limit"))]

    @also_on_class
    async def count_gated_workflows(self, *, cap: int = 10_000) -> int:
        """How many runs have a human gate open. Counting stops at `cap`."""
        return int((await self._engine.reader.fetch(GATED_COUNT, check(COUNT, cap, "cap"), lanes.GATE))[0][0])

    @also_on_class
    async def open_gates(self, workflow_id: int | None = None, *, limit: int = 50, skip: int = 0) -> list[GateInfo]:
        """The open human gates of one run or of all, longest waiting first, after the first `skip`."""
        reader = self._engine.reader
        end = check(UNITS, skip, "skip") + check(COUNT, limit, "limit")
        if workflow_id is None:
            ids = [row[0] for row in await reader.fetch(GATED, check(COUNT, end, "skip + limit"), lanes.GATE)]
        else:
            ids = [run_id(workflow_id)]
        runs = {key: run for key, run in (await reader.runs(ids, {}, data=False)).items() if run}
        waits = ((key, wait) for key, run in runs.items() for wait in run.waits if wait.gate in HUMAN_GATES)
        gates = sorted((wait.since, key, wait.token) for key, wait in waits)[skip:end]
        # Only a waiting handler has a request, and that is kept with the run's data.
        asking = {key for _, key, _ in gates if any(wait.task is not None for wait in runs[key].waits)}
        runs |= {key: run for key, run in (await reader.runs(asking, {})).items() if run}
        return [gate_of(runs[key], wait) for _, key, token in gates for wait in runs[key].waits if wait.token == token]

    @also_on_class
    async def workflow_outline(self, workflow_id: int) -> WorkflowOutline:
        """The run's status, step graph and unfinished work, without its state. Raises `WorkflowNotFound`."""
        run = await self._find(workflow_id, data=False)
        if run.state_bytes + run.journal_bytes <= _SMALL_RUN and not run.fan:
            run = await self._find(workflow_id)
        return outline(run, (await self._describe([run]))[0])

    @also_on_class
    async def state_excerpt(self, workflow_id: int, *, limit: int = 100) -> dict[str, tuple[Any, int]]:
        """The first keys of the public state, each with the first 10,000 bytes of its value and its whole size."""
        entries = islice(public((await self._find(workflow_id)).state).items(), check(COUNT, limit, "limit"))
        return {key: (recent.beginning(value, _STATE_EXCERPT), len(value)) for key, value in entries}

    @also_on_class
    async def workflow_children(self, workflow_id: int, *, after: int | None = None, limit: int = 50) -> Family:
        """The runs that this one started, oldest first, with up to 200 of their descendants, 10 levels deep."""
        first = 0 if after is None else run_id(after)
        return await family.read(self._engine.reader, run_id(workflow_id), first, check(COUNT, limit, "limit"))

    @also_on_class
    async def recent_events(
        self, workflow_id: int, *, before: str | None = None, limit: int = 100, chunks: bool = False
    ) -> RecentEvents:
        """The newest events of the run's timeline, with long state values cut short. Raises `WorkflowNotFound`.

        Stream output is left out; with `chunks`, it is all there is, and `limit` counts chunks. One call looks
        back over at most 4,000 commits, so it may return fewer than `limit` although there are more.
        """
        run = await self._find(workflow_id, data=False)
        return await recent.read(self._engine.reader, run, before, check(COUNT, limit, "limit"), chunks)

    @also_on_class
    async def handler_activity(self, window: Duration = 3600) -> Activity:
        """Attempts, their duration and their cost over the last `window`, of at most 7 days, by handler.

        The window is widened to whole buckets: 5 seconds for up to 5 minutes, a minute for up to an hour, 30
        minutes for up to a day, and else 3 hours. Other processes' last 5 seconds may be missing, and stay
        so if they crash. Purging runs does not change the figures.
        """
        seconds, engine = check(PERIOD, window, "window"), self._engine
        engine.tallies.flush()
        with contextlib.suppress(TimeoutError):  # A database that takes no writes can still be read.
            await asyncio.wait_for(engine.tallies.stored.wait(), _FLUSH_PATIENCE)
        return await activity.read(engine.reader, engine.settings.clock(), seconds)
