"""Waiting for other runs and collecting their results."""

from __future__ import annotations

from queuety_async.core.lifecycle import endings, transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import COLLECTED, GROUPS, WATCHERS
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import RunsWait
from queuety_async.core.steps.function import cycles
from queuety_async.core.waiting import dependencies
from queuety_async.definition.arguments import LARGEST
from queuety_async.definition.models import Nested
from queuety_async.definition.steps import WaitForRuns, Waiting
from queuety_async.values import Encoded, decode, join, too_deep

DEEPEST = 190
"""Results nest deeper with each run they pass through, and must stay readable."""


def _ids(run: Run, step: WaitForRuns) -> list[int]:
    if isinstance(step.workflows, tuple):
        return [*dict.fromkeys(step.workflows)]
    source = f"state key {step.workflows!r}" if step.workflows else f"started group {step.group_key!r}"
    encoded = run.state.get(step.workflows) if step.workflows else run.data.raw(GROUPS).get(step.group_key or "")
    if encoded is None:
        hint = state.pruning_hint(run) if step.workflows else ""
        raise Failure(run, Cause.DEPENDENCY_FAILED, f"There is no {source} to say which workflows to wait for.{hint}")
    value = decode(encoded)
    ids = []
    for each in value if isinstance(value, list) else [value]:
        digits = isinstance(each, str) and each.isascii() and each.isdigit() and len(each) < 20
        if not (digits or type(each) is int) or abs(int(each)) > LARGEST:
            raise Failure(run, Cause.DEPENDENCY_FAILED, f"The {source} holds {each!r:.60}, which is no workflow id.")
        ids.append(int(each))
    if step.single and len(ids) != 1:
        raise Failure(run, Cause.DEPENDENCY_FAILED, f"The {source} holds {len(ids)} ids; use wait_for_workflows.")
    return [*dict.fromkeys(ids)]


def collect(tx: Tx, run: Run, step: Waiting, wait: RunsWait, *, single: bool, cancel_remaining: bool = False) -> None:
    """Complete or fail the step if its wait is decided."""
    satisfied = dependencies.verdict(wait)
    if satisfied is None:
        return
    if not satisfied:
        raise dependencies.failure(tx, run, wait)
    times = {target: end.at for target, end in dependencies.outcomes(run).items() if end.how == "completed"}
    chosen = [target for target in dependencies.targets(run) if target in times]
    if wait.mode == "any":
        chosen = [min(times, key=times.__getitem__)]
    tx.need(chosen)
    states = {}
    for target_id in chosen:
        target = tx.find(target_id)
        if target is None or target.outcome != "completed":
            raise Failure(
                run, Cause.DEPENDENCY_FAILED, f"Workflow {target_id} was rewound or deleted after it completed."
            )
        states[str(target_id)] = target.output
    collected = run.data.raw(COLLECTED)
    if isinstance(step, Nested) and step.result_key in collected:
        # In a loop, each result would otherwise hold the results of all the laps before it.
        states = {
            target: {key: value for key, value in result.items() if key not in collected or run.state.get(key) != value}
            for target, result in states.items()
        }
    output: Encoded = {}
    if step.result_key:
        joined = {key: join(value) for key, value in states.items()}
        output[step.result_key] = joined[str(chosen[0])] if single else join(joined)
        if too_deep(output[step.result_key], DEEPEST):
            raise Failure(
                run, Cause.INVALID_PAYLOAD, f"The results for {step.result_key!r} nest more than {DEEPEST} deep."
            )
    else:
        for result in states.values():
            output |= result
    merge = transitions.check(tx, run, output)
    if chosen and (run.started or (isinstance(step, Nested) and step.result_key)):
        # A merged key that the run already had was only handed back, not collected.
        for key in output:
            if step.result_key or key not in run.state:
                run.data.put(COLLECTED, key, chosen[0])
    if cancel_remaining:
        endings.cancel_remaining(tx, run)
    transitions.complete(tx, run, merge)


class WaitForRunsKind(Kind[WaitForRuns, RunsWait], kind="wait_runs"):
    def begin(self, tx: Tx, run: Run, step: WaitForRuns) -> None:
        ids = _ids(run, step)
        quorum = state.read_quorum(run, step.quorum) if step.quorum else None
        tx.need(ids)
        dependencies.watch(tx, run, ids, step.mode, step.timeout, quorum)
        for target in filter(None, map(tx.find, ids)) if run.data.has(WATCHERS) else ():
            cycles.check_soon(tx, target)

    def poke(self, tx: Tx, run: Run, step: WaitForRuns, wait: RunsWait) -> None:
        collect(tx, run, step, wait, single=step.single, cancel_remaining=step.cancel_remaining)

    def expire(self, tx: Tx, run: Run, step: WaitForRuns, wait: RunsWait) -> None:
        if step.cancel_remaining:
            endings.cancel_remaining(tx, run)
        transitions.time_out(tx, run, step, wait)
