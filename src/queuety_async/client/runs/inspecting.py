"""Looking at runs, and waiting for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack

from queuety_async.client.model import Model
from queuety_async.client.runs.filters import KeywordFilter, RunFilter, Statuses, selection
from queuety_async.client.runs.info import WorkflowInfo, describe, error_of
from queuety_async.client.runs.workers import stalled_reasons
from queuety_async.core.damage import DamagedRun
from queuety_async.core.model.functions import PUBLISHED
from queuety_async.core.model.records import DEBOUNCE_MARK, SET_ASIDE
from queuety_async.core.model.run import Run
from queuety_async.core.model.selection import Selection
from queuety_async.core.spending import budgets
from queuety_async.definition.arguments import COUNT, LARGEST, Duration, check, optional_seconds, run_id
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.definition.handlers import REGISTRY
from queuety_async.definition.parameters import Parameters, Typed
from queuety_async.definition.steps import Call
from queuety_async.errors import DamagedData, NonRetryable, WorkflowCancelled, WorkflowFailed, WorkflowNotFound
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.handlers.attempt import CURRENT
from queuety_async.runtime.handlers.deadlocks import unless_stuck
from queuety_async.store.queries import runs as queries
from queuety_async.store.queries.selecting import Search
from queuety_async.values import Encoded, decode, decode_mapping

T = TypeVar("T")

_TO_SETTLE = 2.0
_DESCENDANTS, _DEPTH = 200, 10


class Family(Model):
    """A page of a run's children, with the first of their descendants."""

    runs: list[WorkflowInfo]
    """Parents before their children, as from `list_workflows(brief=True)`."""
    after: int | None
    """Pass it as `after` for the next page of children; `None` on the last."""
    complete: bool
    """Whether every descendant of this page's children is among `runs`."""


def _final_state(run: Run) -> Encoded | None:
    if not run.finished:
        if isinstance(run, DamagedRun) and run.row.ended_at is not None:
            raise DamagedData(run.reason)
        return None
    if run.outcome == "cancelled":
        raise WorkflowCancelled(run.id)
    if error := error_of(run):
        raise WorkflowFailed(run.id, error)
    return run.output


async def result(engine: Engine, workflow_id: int, *, timeout: Duration | None = None) -> dict[str, Any]:
    """Wait for the run to finish and return its public state.

    Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowNotFound` or `TimeoutError`. Giving up leaves
    the run alone. Inside a handler, that handler's slot is free meanwhile, but not its place in a
    concurrency limit: without a timeout, a wait that can never be served for want of it raises `NonRetryable`.
    """
    return decode_mapping(await _at_end(engine, workflow_id, _final_state, timeout))


async def returned(engine: Engine, workflow_id: int, typed: Typed | None, timeout: Duration | None) -> Any:
    """What `Run.result` gives. Without a type it goes by the function's, if this process has that."""
    definition, output = await _at_end(
        engine,
        workflow_id,
        lambda run: None if (output := _final_state(run)) is None else (run.definition, output),
        timeout,
    )
    if not definition.returns:
        return decode_mapping(output)
    known = (
        REGISTRY.get(next(part.handler for part in definition.parts if isinstance(part, Call))) if not typed else None
    )
    typed = known.signature.result if known and isinstance(known.signature, Parameters) else typed
    return typed.decode(output["result"]) if typed else decode(output["result"])


async def published(engine: Engine, workflow_id: int, key: str, timeout: Duration | None) -> Any:
    def look(run: Run) -> bytes | None:
        if key in run.data.raw(PUBLISHED):
            return run.state[key]
        if _final_state(run) is not None:
            raise KeyError(f"Workflow {run.id} has completed without publishing {key!r}.")
        return None

    return decode(await _until(engine, workflow_id, look, optional_seconds(timeout, "timeout")))


async def _at_end(engine: Engine, workflow_id: int, look: Callable[[Run], T | None], timeout: Duration | None) -> T:
    seconds = optional_seconds(timeout, "timeout")
    caller = engine.executor.caller()
    if caller and caller.claim.run == workflow_id:
        raise ValueError(f"A handler of workflow {workflow_id} cannot wait for its own run: that would never end.")
    if caller and seconds is None and (name := caller.run.origin.unique or "").startswith(DEBOUNCE_MARK):
        other = await find(engine, workflow_id, data=False)
        if other.origin.unique == name and other.id > caller.claim.run and not other.outcome:
            raise NonRetryable(
                f"Workflow {other.id} has this run's debounce key, so it starts only after this one. Do not await it."
            )
    return await _until(engine, run_id(workflow_id), look, seconds, for_end=True)


async def wait_for_status(
    engine: Engine, workflow_id: int, *statuses: WorkflowStatus | str, timeout: Duration | None = None
) -> WorkflowInfo:
    """Return the run's status once it is one of these, or once the run has ended and cleaned up."""
    wanted = {WorkflowStatus(status) for status in statuses}
    seconds, unsettled = optional_seconds(timeout, "timeout"), 0

    def look(run: Run) -> WorkflowInfo | None:
        nonlocal unsettled
        if not (run.finished or (not run.outcome and run.status in wanted)):
            return None
        unsettled = run.finished and budgets.unsettled(run)
        return describe(run)

    def look_again(run: Run) -> WorkflowInfo | None:
        return None if budgets.unsettled(run) else look(run)

    info = await _until(engine, run_id(workflow_id), look, seconds)
    if unsettled and seconds != 0:  # Cancelled handlers are about to say what they cost, if they are alive.
        with contextlib.suppress(TimeoutError):
            return await _until(engine, workflow_id, look_again, min(seconds or _TO_SETTLE, _TO_SETTLE))
    return info


async def workflow_status(engine: Engine, workflow_id: int) -> WorkflowInfo | None:
    """The run as last committed by any process, or `None` if there is no such run."""
    try:
        return await status_of(engine, await find(engine, workflow_id))
    except WorkflowNotFound:
        return None


async def list_workflows(
    engine: Engine,
    status: Statuses | None = None,
    name: str | None = None,
    limit: int = 50,
    before: int | None = None,
    *,
    brief: bool = False,
    **filters: Unpack[KeywordFilter],
) -> list[WorkflowInfo]:
    """The newest runs of a `RunFilter` with ids below `before`. `brief` leaves out their state and wait details."""
    where = selection({"status": status, "name": name, **filters})
    below, most = LARGEST if before is None else run_id(before), check(COUNT, limit, "limit")
    ids = await (await Search.begin(engine.reader.fetch, where, below)).newest(most)
    found = await engine.reader.runs(ids, {}, data=not brief)
    runs = [run for run in map(found.get, ids) if run and where.still_holds(run)]
    return await _statuses_of(engine, runs, brief=brief)


async def workflow_children(engine: Engine, workflow_id: int, *, after: int | None = None, limit: int = 50) -> Family:
    """The runs that this one started, oldest first, with up to 200 of their descendants, 10 levels deep."""
    first = 0 if after is None else run_id(after)
    reader, parent, limit = engine.reader, run_id(workflow_id), check(COUNT, limit, "limit")
    found = await queries.children(reader.fetch, parent, first, limit + 1)
    rows = generation = found[:limit]
    last = rows[-1].id if len(found) > limit else None
    room, depth = _DESCENDANTS, 1
    while generation and room >= 0:
        room *= depth < _DEPTH
        below = await queries.children_of_any(reader.fetch, [row.id for row in generation], room + 1)
        generation = below[:room]
        rows = rows + generation
        room, depth = room - len(below), depth + 1
    runs = await reader.build(rows, {}, data=False)
    return Family(runs=[*map(describe, runs.values())], after=last, complete=room >= 0)


async def count_workflows(
    engine: Engine, *, cap: int = 10_000, **filters: Unpack[RunFilter]
) -> dict[WorkflowStatus, int]:
    """How many of the runs that the filter selects have each status. Counting stops at `cap`."""
    where, fetch, cap = selection(filters), engine.reader.fetch, check(COUNT, cap, "cap")
    if where == Selection():
        return await queries.count_by_status(fetch, cap)
    counts = await (await Search.begin(fetch, where)).count_by_status([each.value for each in WorkflowStatus], cap)
    return {status: counts[status] for status in WorkflowStatus}


async def workflow_names(engine: Engine, *, limit: int = 200) -> list[str]:
    """The names that stored runs have, in order."""
    return await queries.names(engine.reader.fetch, check(COUNT, limit, "limit"))


async def _until(
    engine: Engine, workflow_id: int, look: Callable[[Run], T | None], timeout: float | None, *, for_end: bool = False
) -> T:
    if engine.writer.is_behind_own_lock():
        if (seen := look(await load(engine, workflow_id))) is not None:
            return seen
        engine.writer.refuse_behind_own_lock()
    if timeout is not None or CURRENT.get() is None:
        return await engine.until(workflow_id, look, timeout, for_end=for_end)
    async with unless_stuck(engine, [workflow_id]):
        return await engine.until(workflow_id, look, for_end=for_end)


async def load(engine: Engine, workflow_id: int, *, data: bool = True) -> Run:
    """A private copy of the run as last committed. Raises `DamagedData`."""
    run = await find(engine, workflow_id, data=data)
    if isinstance(run, DamagedRun):
        raise DamagedData(run.reason)
    return run


async def find(engine: Engine, workflow_id: int, *, data: bool = True) -> Run:
    """As `load`, but it may be a stand-in."""
    checked = run_id(workflow_id)
    run = (await engine.reader.runs([checked], {}, data=data)).get(checked)
    if run is None:
        raise WorkflowNotFound(workflow_id)
    return run


async def _statuses_of(engine: Engine, runs: Sequence[Run], *, brief: bool = False) -> list[WorkflowInfo]:
    reasons = await stalled_reasons(engine, runs)
    if brief:  # A header does not show that its journal is damaged.
        aside = await engine.reader.value(SET_ASIDE) or {}
        reasons |= {run.id: aside[run.id].reason for run in runs if run.id in aside}
    described = [describe(run) for run in runs]
    for info in described:
        info.stalled_reason = info.stalled_reason or reasons.get(info.workflow_id)
    return described


async def status_of(engine: Engine, run: Run) -> WorkflowInfo:
    return (await _statuses_of(engine, [run]))[0]
