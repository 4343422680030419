"""Starting again from a run's past: rewind and fork."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from queuety_async.client.dispatching import start_runs
from queuety_async.client.history import past
from queuety_async.client.runs.inspecting import load
from queuety_async.client.runs.steering import submit_once
from queuety_async.core.commands import restarts
from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.functions import FAULT, BodyState, Fault
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import AFTER, STATE
from queuety_async.core.steps import machine
from queuety_async.core.steps.function import resuming
from queuety_async.definition.draft import Payload
from queuety_async.definition.models import Limits
from queuety_async.errors import InvalidTransition
from queuety_async.runtime.engine import Engine
from queuety_async.values import encode_mapping, fingerprint, join


def _refuse_batch(run: Run, action: str) -> None:
    if run.definition.form == "batch":
        raise InvalidTransition(f"Workflow {run.id} is a batch, which cannot be {action}. Its jobs can.")


async def rewind_workflow(engine: Engine, workflow_id: int, to_step: str | int) -> None:
    """Run a step again, by name or index, with the state the run had when it last entered it. On disk on return.

    Whatever the run is doing is cancelled; a paused run stays paused. Nothing is refunded or compensated,
    and consumed signals stay consumed. A cancelled or compensated run raises `WorkflowFinished`.
    """
    run = await load(engine, workflow_id, data=False)
    _refuse_batch(run, "rewound")
    step = past.step_index(run, to_step)
    data = await past.data_on_entering(engine.reader, run, step)
    await submit_once(engine, run.id, f"a rewind to step {step}", b"null", restarts.rewind, step, data)


def _aim_at_call(run: Run, call: str | int | None, overrides: Mapping[str, bytes]) -> int:
    """Mark where the record of this private copy is to be cut. Returns the step to begin at."""
    if overrides:
        raise InvalidTransition("A function's arguments are part of its record. For others, dispatch it anew.")
    if call is None:
        return run.step
    calls = {number: each for number, each in resuming.operations(run.data).items() if each.kind in ("call", "child")}
    chosen = [each for number, each in calls.items() if call in (number, each.name, each.name.rpartition(".")[2])]
    if not chosen:
        known = ", ".join(f"{number} {each.name!r}" for number, each in [*calls.items()][:20])
        raise ValueError(f"Workflow {run.id} has made no call {call!r:.80}; its calls are {known or 'none'}.")
    run.data.put(FAULT, "", Fault(chosen[-1].turn))
    return 0


async def fork_workflow(
    engine: Engine, workflow_id: int, *, at_step: str | int | None = None, state: Payload = None
) -> int:
    """Start a copy of the run and return its id. It is on disk on return, and the original is left alone.

    The copy begins at `at_step` with the state the run had when it last entered that step (default: its
    present step and state), and `state` merged over that. It has the same limits with nothing yet used,
    stays under the tree caps of the run's ancestors, has its tags, and has no idempotency key.

    For a workflow function, `at_step` is a call: its number (the `branch` of its attempts in the timeline), or the
    name of a task, for the last call of that. The copy keeps the results of the calls that began before it.
    """
    overrides = encode_mapping(state, "the state", engine.settings.capacity)
    run = await load(engine, workflow_id)
    _refuse_batch(run, "forked")
    step, data = run.step, run.data
    if run.body:
        step = _aim_at_call(run, at_step, overrides)
    elif at_step is not None:
        step = past.step_index(run, at_step)
        data = await past.data_on_entering(engine.reader, run, step)
    new = NewRun(
        run.definition,
        data.spaces[STATE.name] | overrides,
        replace(run.origin, key=None, unique=None, tags=run.tags or None),
        {name: run.limits.get(name) for name in Limits.model_fields},
        run.data.ids(AFTER),
    )
    point = restarts.StartingPoint(step, restarts.carried(data), acted=at_step is None and machine.is_at_rest(data))
    point.original = run.id
    point.body = run.body and BodyState(run.body.seen, run.body.operations, over=True)
    what = f"a fork of workflow {run.id} at {at_step!r} with {fingerprint(join(overrides))}"
    return (await start_runs(engine, [new], None, partial(restarts.begin_at, point), what))[0]
