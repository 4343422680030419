"""Finding out before a deploy which unfinished runs the code in hand could not take over."""

from __future__ import annotations

from queuety_async.core.model.run import Run
from queuety_async.core.steps.function import turns
from queuety_async.definition.handlers import REGISTRY
from queuety_async.runtime.engine import Engine
from queuety_async.runtime.functions.bodies import differences
from queuety_async.store.queries import runs as queries


async def _problem(engine: Engine, run: Run) -> str | None:
    if run.definition.form != "function" or run.finished:
        return None
    if turns.step_of(run).call.handler not in REGISTRY:
        version = f" with version {run.definition.version!r}" if run.definition.version else ""
        return f"There is no workflow function {run.definition.name!r}{version}. Keep it, or name it in aliases=."
    return (await differences(run, engine.settings, {}))[1] if run.body else None


async def check_workflows(engine: Engine) -> dict[int, str]:
    """Replay each unfinished run of a workflow function against this process's code, changing nothing.

    Returns the runs that would stall, each with the reason.
    """
    problems = {}
    ids = [0]
    while ids := await queries.unfinished(engine.reader.fetch, ids[-1]):
        headers = await engine.reader.runs(ids, {}, data=False)
        for run_id in [run.id for run in headers.values() if run and run.definition.form == "function"]:
            run = (await engine.reader.runs([run_id], {})).get(run_id)
            if run and (problem := await _problem(engine, run)):
                problems[run_id] = problem
    return problems
