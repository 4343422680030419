"""Looking at runs, and waiting for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from queuety_async.api.base import Api, also_on_class, optional_seconds
from queuety_async.api.info import WorkflowInfo, describe, error_of
from queuety_async.api.workers import WorkerInfo, live_workers, stalled_reasons
from queuety_async.core.damage import SET_ASIDE, DamagedRun
from queuety_async.core.journal import RunRow
from queuety_async.core.run import Run
from queuety_async.definition.arguments import COUNT, LARGEST, NAME, Duration, check, run_id
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.errors import DamagedData, WorkflowCancelled, WorkflowFailed, WorkflowNotFound
from queuety_async.runtime.attempt import CURRENT
from queuety_async.runtime.deadlocks import unless_stuck
from queuety_async.store.queries import RUN_COLUMNS, pages
from queuety_async.values import Encoded, decode_mapping, public

T = TypeVar("T")


def _final_state(run: Run) -> Encoded | None:
    if not run.finished:
        if isinstance(run, DamagedRun) and run.row.ended_at is not None:
            raise DamagedData(run.reason)
        return None
    if run.outcome == "cancelled":
        raise WorkflowCancelled(run.id)
    if error := error_of(run):
        raise WorkflowFailed(run.id, error)
    return public(run.state)


def listing_query(statuses: int, named: bool) -> str:
    """The newest runs below an id. Parameters: that id, the limit, the name if any, then each status."""
    first_status = 4 if named else 3
    # `IN` with its column in the order, where an equality would do, keeps PostgreSQL off the primary key.
    choice = (
        "AND name IN ($3, $3) AND status = {0} ORDER BY name DESC, id DESC"
        if named
        else "AND status IN ({0}, {0}) ORDER BY status DESC, id DESC"
    )
    filters = [choice.format(f"${first_status + n}") for n in range(statuses)] or ["ORDER BY id DESC"]
    # One index range for each status, so that the cost does not depend on how many runs are stored. No join back
    # to the table: planned while that is small, it would read all of it.
    ranges = " UNION ALL ".join(
        f"SELECT * FROM (SELECT {RUN_COLUMNS} FROM queuety_runs r WHERE id < $1 {chosen} LIMIT $2) p{n}"
        for n, chosen in enumerate(filters)
    )
    return f"SELECT * FROM ({ranges}) every ORDER BY id DESC LIMIT $2"


class Inspecting(Api):
    @also_on_class
    async def result(self, workflow_id: int, *, timeout: Duration | None = None) -> dict[str, Any]:
        """Wait for the run to finish and return its public state.

        Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowNotFound` or `TimeoutError`. Giving up leaves
        the run alone. Inside a handler, that handler's slot is free meanwhile, but not its place in a
        concurrency limit: without a timeout, a wait that can never be served for want of it raises `NonRetryable`.
        """
        seconds = optional_seconds(timeout, "timeout")
        caller = self._engine.executor.caller()
        if caller and caller.claim.run == workflow_id:
            raise ValueError(f"A handler of workflow {workflow_id} cannot wait for its own run: that would never end.")
        return decode_mapping(await self._until(run_id(workflow_id), _final_state, seconds, for_end=True))

    @also_on_class
    async def wait_for_status(
        self, workflow_id: int, *statuses: WorkflowStatus | str, timeout: Duration | None = None
    ) -> WorkflowInfo:
        """Return the run's status once it is one of these, or once the run has ended and cleaned up."""
        wanted = {WorkflowStatus(status) for status in statuses}

        def look(run: Run) -> WorkflowInfo | None:
            return describe(run) if run.finished or (not run.outcome and run.status in wanted) else None

        return await self._until(run_id(workflow_id), look, optional_seconds(timeout, "timeout"))

    @also_on_class
    async def workflow_status(self, workflow_id: int) -> WorkflowInfo | None:
        """The run as last committed by any process, or `None` if there is no such run."""
        try:
            return (await self._describe([await self._find(workflow_id)]))[0]
        except WorkflowNotFound:
            return None

    @also_on_class
    async def list_workflows(
        self,
        status: WorkflowStatus | str | None = None,
        name: str | None = None,
        limit: int = 50,
        before: int | None = None,
        *,
        brief: bool = False,
    ) -> list[WorkflowInfo]:
        """The newest runs with ids below `before`. With `brief`, their state and wait details are not loaded."""
        statuses = [WorkflowStatus(status)] if status is not None else [] if name is None else [*WorkflowStatus]
        parameters: list[Any] = [
            LARGEST if before is None else run_id(before),
            check(COUNT, limit, "limit"),
        ]
        parameters += [] if name is None else [check(NAME, name, "name")]
        reader = self._engine.reader
        rows = await reader.fetch(listing_query(len(statuses), name is not None), *parameters, *map(str, statuses))
        runs: list[Run] = []
        for page in pages([RunRow(*row) for row in rows]):
            runs += (await reader.build(page, {}, data=not brief)).values()
        return await self._describe(runs, brief=brief)

    @also_on_class
    async def workers(self) -> list[WorkerInfo]:
        """The live workers on this database."""
        return await live_workers(self._engine)

    async def _until(
        self, workflow_id: int, look: Callable[[Run], T | None], timeout: float | None, *, for_end: bool = False
    ) -> T:
        engine = self._engine
        if timeout is not None or CURRENT.get() is None:
            return await engine.until(workflow_id, look, timeout, for_end=for_end)
        async with unless_stuck(engine, [workflow_id]):
            return await engine.until(workflow_id, look, for_end=for_end)

    async def _load(self, workflow_id: int, *, data: bool = True) -> Run:
        """A private copy of the run as last committed. Raises `DamagedData`."""
        run = await self._find(workflow_id, data=data)
        if isinstance(run, DamagedRun):
            raise DamagedData(run.reason)
        return run

    async def _find(self, workflow_id: int, *, data: bool = True) -> Run:
        """As `_load`, but it may be a stand-in."""
        checked = run_id(workflow_id)
        run = (await self._engine.reader.runs([checked], {}, data=data)).get(checked)
        if run is None:
            raise WorkflowNotFound(workflow_id)
        return run

    async def _describe(self, runs: Sequence[Run], *, brief: bool = False) -> list[WorkflowInfo]:
        reasons = await stalled_reasons(self._engine, runs)
        if brief:  # A header does not show that its journal is damaged.
            aside = (await self._engine.reader.records([SET_ASIDE]))[SET_ASIDE].value or {}
            reasons |= {run.id: aside[str(run.id)][0] for run in runs if str(run.id) in aside}
        described = [describe(run) for run in runs]
        for info in described:
            info.stalled_reason = info.stalled_reason or reasons.get(info.workflow_id)
        return described
