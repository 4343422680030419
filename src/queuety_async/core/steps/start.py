"""Starting one independent run for each item."""

from __future__ import annotations

from typing import Final

from pydantic_core import to_json

from queuety_async.core import budgets, dependencies, dispatch, flow, state
from queuety_async.core.kinds import Kind
from queuety_async.core.run import Run
from queuety_async.core.tx import Failure, Tx
from queuety_async.definition.models import Nested, Start
from queuety_async.definition.steps import WaitForRuns
from queuety_async.values import Encoded, decode, encode_again, public, raised_by, split

STARTED: Final = "started:"
"""Prefix of the spaces, one for each start step, of the ranges of ids it started."""
COLLECTED: Final = "collected"
"""For each state key that holds the results of awaited runs, the id of one of those runs."""


def note_output(run: Run, output: Encoded) -> None:
    """A value that the run's own step has replaced is no longer a collected one."""
    if not isinstance(run.definition.steps[run.step], WaitForRuns | Nested):
        for key, value in output.items():
            if run.data.get(COLLECTED, key) and run.state.get(key) != value:
                run.data.pop(COLLECTED, key)


def _inherited(run: Run, step: Start) -> Encoded:
    shared = public(run.state)
    if step.inherit_state is not True:
        return {key: shared[key] for key in step.inherit_state or () if key in shared}
    # Handing each generation the results of the one before would grow the state exponentially in a loop.
    ranges = run.data.spaces.get(STARTED + step.name, {}).values()
    own = {
        key
        for key, source in run.data.space(COLLECTED).items()
        if any(low <= int(source) <= high for low, high in map(decode, reversed(ranges)))
    }
    return {
        key: value for key, value in shared.items() if key not in {step.items_key, step.result_key} and key not in own
    }


class StartKind(Kind[Start], kind="start"):
    def begin(self, tx: Tx, run: Run, step: Start) -> None:
        items = state.read_items(tx, run, step.items_key)
        budgets.check(run, "max_started_workflows", run.started + len(items), "this step would make it {}")
        budgets.check_transition(run)
        inherited = _inherited(run, step)
        # Each child stores its own copy, and all of them go into one commit.
        if (copies := len(items) * sum(map(len, [*inherited, *inherited.values()]))) > tx.capacity.state_bytes:
            message = (
                f"The {len(items):,} children would inherit {copies:,} bytes together and the limit is "
                f"{tx.capacity.state_bytes:,} {raised_by('state_bytes')}. List the keys they need in inherit_state."
            )
            raise Failure(run, "InvalidPayload", message)
        ids = tx.new_ids(len(items))
        children = []
        for index, item in enumerate(items):
            own = split(item) if isinstance(item, dict) else {step.payload_key: encode_again(item)}
            order = dispatch.child_order(run, step.workflow, inherited | own | {"start_item_index": b"%d" % index})
            try:
                children.append(dispatch.prepare(tx, order, run))
            except Failure as failure:
                raise Failure(run, failure.kind, f"The child for item {index}: {failure.message}") from None
        listed = to_json(ids)
        merge = flow.weigh(tx, run, {step.result_key: listed})
        run.started += len(ids)
        if step.group_key:
            run.data.put(dependencies.GROUPS, step.group_key, listed)
        if ids:
            run.data.put(STARTED + step.name, str(ids[0]), to_json([ids[0], ids[-1]]))
        dispatch.launch(tx, children, ids, run)
        flow.complete(tx, run, merge)
