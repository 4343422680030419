"""A run as its header tells it, so that reading it is quick however large the run has grown."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from queuety_async.client.model import Model, moment
from queuety_async.client.runs.info import WorkflowInfo
from queuety_async.client.runs.inspecting import find, status_of
from queuety_async.core.lifecycle import shelf
from queuety_async.core.model.kinds import call_of
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import REQUESTS
from queuety_async.core.model.waits import HUMAN_GATES, BodyGate, HandlerWait, RunsWait, Wait
from queuety_async.core.waiting import inbox
from queuety_async.definition.arguments import COUNT, UNITS, check, run_id
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import lanes as queries
from queuety_async.values import decode

_SMALL_RUN = 500_000


class StepOutline(Model):
    """One step of a definition."""

    name: str
    kind: str
    """`then`, `parallel`, `for_each`, `repeat`, `delay`, `start`, `nested`, `wait_runs`, `wait_signals`, `gate`,
    `batch`, `state` or `function`."""
    jumps: list[tuple[int, str]]
    """The index of each step it may lead to, with the reason if it is not simply the next. The end is the last + 1."""


class GateInfo(Model):
    """A human gate that is open."""

    workflow_id: int
    name: str
    step: str | None
    gate: str
    """`approval`, `decision` or `input`."""
    token: str
    """Pins an answer to this visit of the gate."""
    request: Any
    """What the handler passed to `ctx.wait_for_decision`."""
    since: datetime
    until: datetime | None


class Pending(Model):
    """An attempt or a wait of the current step that has not ended."""

    kind: str
    """`running`, `queued` or `backoff` for an attempt; `signal`, `gate`, `workflow` or `timer` for a wait."""
    names: list[str]
    """The handler, or the signals or gate waited for."""
    branch: int | None = None
    attempt: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    ended: int = 0
    total: int = 0
    """Of a wait for workflows: how many have ended, and how many there are."""


class WorkflowOutline(Model):
    """A run without its state: where it stands in its definition, and what it is doing now."""

    info: WorkflowInfo
    """Without the state. A run of over 500 kB also lacks its handler's progress and its cleanup failures."""
    steps: list[StepOutline]
    pending: list[Pending]
    gates: int
    """How many gates are open; `open_gates` describes them."""
    compensated: bool
    budgets: list[str]
    """The named budgets that it draws on."""
    kept_signals: dict[str, int]
    """How many signals of each name it has been sent and has yet to consume."""


def _gate_of(run: Run, wait: Wait) -> GateInfo:
    return GateInfo(
        workflow_id=run.id,
        name=run.definition.name,
        step=run.definition.step_name(run.step),
        gate=str(wait.gate),
        token=wait.token,
        request=decode(run.data.get(REQUESTS, wait.token) or b"null"),
        since=datetime.fromtimestamp(wait.since, UTC),
        until=moment(wait.until),
    )


def _pending(run: Run) -> list[Pending]:
    backing_off = [task for task in shelf.idle(run) if task.due is not None]
    groups = {"running": [*run.claimed.values()], "queued": run.ready, "backoff": backing_off}
    attempts = [
        Pending(
            kind=kind,
            names=[call_of(run, task).handler],
            branch=task.branch,
            attempt=task.attempt,
            until=moment(task.due),
        )
        for kind, group in groups.items()
        for task in group
    ]
    return attempts + [
        Pending(
            kind="gate" if wait.gate in HUMAN_GATES else wait.type,
            names=[*wait.names],
            since=moment(wait.since),
            until=moment(wait.until),
            ended=wait.succeeded + wait.failed if isinstance(wait, RunsWait) else 0,
            total=wait.total if isinstance(wait, RunsWait) else 0,
        )
        for wait in run.waits
    ]


def _outline(run: Run, info: WorkflowInfo) -> WorkflowOutline:
    steps = [StepOutline(name=step.name, kind=step.kind, jumps=[]) for step in run.definition.steps]
    for source, target, label in run.definition.edges():
        steps[source].jumps.append((target, label))
    info.state = {}
    if run.fan:
        info.progress = {
            "done": run.fan.next - len(run.claimed) - len(run.ready) - shelf.count_idle(run),
            "total": run.fan.total,
        }
    gates = sum(wait.gate in HUMAN_GATES for wait in run.waits)
    return WorkflowOutline(
        info=info,
        steps=steps,
        pending=_pending(run),
        gates=gates,
        compensated=run.compensated,
        budgets=run.origin.budgets or [],
        kept_signals=Counter(name for _, name, _ in inbox.everything(run)),
    )


async def count_gated_workflows(engine: Engine, *, cap: int = 10_000) -> int:
    """How many runs have a human gate open. Counting stops at `cap`."""
    return await queries.count_gated(engine.reader.fetch, check(COUNT, cap, "cap"))


async def count_open_gates(engine: Engine, *, cap: int = 100) -> int:
    """How many human gates are open. Counting stops at `cap`. A run may have several, so it reads each run."""
    ids = await queries.gated(engine.reader.fetch, check(COUNT, cap, "cap"))
    runs = filter(None, (await engine.reader.runs(ids, {}, data=False)).values())
    return min(cap, sum(wait.gate in HUMAN_GATES for run in runs for wait in run.waits))


async def open_gates(
    engine: Engine, workflow_id: int | None = None, *, limit: int = 50, skip: int = 0
) -> list[GateInfo]:
    """The open human gates of one run or of all, longest waiting first, after the first `skip`."""
    reader = engine.reader
    end = check(UNITS, skip, "skip") + check(COUNT, limit, "limit")
    if workflow_id is None:
        ids = await queries.gated(reader.fetch, check(COUNT, end, "skip + limit"))
    else:
        ids = [run_id(workflow_id)]
    runs = {key: run for key, run in (await reader.runs(ids, {}, data=False)).items() if run}
    waits = ((key, wait) for key, run in runs.items() for wait in run.waits if wait.gate in HUMAN_GATES)
    gates = sorted((wait.since, key, wait.token) for key, wait in waits)[skip:end]
    # Only a waiting handler has a request, and that is kept with the run's data.
    asking = {key for _, key, _ in gates if any(isinstance(wait, HandlerWait | BodyGate) for wait in runs[key].waits)}
    runs |= {key: run for key, run in (await reader.runs(asking, {})).items() if run}
    return [_gate_of(runs[key], wait) for _, key, token in gates for wait in runs[key].waits if wait.token == token]


async def workflow_outline(engine: Engine, workflow_id: int) -> WorkflowOutline:
    """The run's status, step graph and unfinished work, without its state. Raises `WorkflowNotFound`."""
    run = await find(engine, workflow_id, data=False)
    calling = any(task.call for task in (*run.claimed.values(), *run.ready, *run.idle))  # The record names those.
    if calling or run.unconsumed_signals or (run.state_bytes + run.journal_bytes <= _SMALL_RUN and not run.fan):
        run = await find(engine, workflow_id)
    return _outline(run, await status_of(engine, run))
