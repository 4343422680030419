"""Starting one independent run for each item."""

from __future__ import annotations

from typing import Final

from pydantic_core import to_json

from queuety_async.core.lifecycle import starts, transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import Kind
from queuety_async.core.model.run import Run
from queuety_async.core.model.spaces import COLLECTED, GROUPS, declare
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.spending import budgets
from queuety_async.definition.models import Start
from queuety_async.values import Encoded, decode, encode_again, public, raised_by, split

STARTED: Final = declare("started:", tuple[int, int], "run", forked=True)
"""For each start step, the ranges of ids that it started. They stay the run's own when it is rewound."""


def _inherited(run: Run, step: Start) -> Encoded:
    shared = public(run.state)
    if step.inherit_state is not True:
        return {key: shared[key] for key in step.inherit_state or () if key in shared}
    # Handing each generation the results of the one before would grow the state exponentially in a loop.
    ranges = run.data.spaces.get(STARTED[step.name].name, {}).values()  # Left encoded: a long loop has many.
    own = {
        key
        for key, source in run.data.all(COLLECTED).items()
        if any(low <= source <= high for low, high in map(decode, reversed(ranges)))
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
            raise Failure(run, Cause.INVALID_PAYLOAD, message)
        ids = tx.new_ids(len(items))
        children = []
        for index, item in enumerate(items):
            own = split(item) if isinstance(item, dict) else {step.payload_key: encode_again(item)}
            new = starts.new_child(run, step.workflow, inherited | own | {"start_item_index": b"%d" % index})
            try:
                children.append(starts.prepare(tx, new, run))
            except Failure as failure:
                raise Failure(run, failure.kind, f"The child for item {index}: {failure.message}") from None
        merge = transitions.check(tx, run, {step.result_key: to_json(ids)})
        run.started += len(ids)
        if step.group_key:
            run.data.put(GROUPS, step.group_key, ids)
        if ids:
            run.data.put(STARTED[step.name], str(ids[0]), (ids[0], ids[-1]))
        starts.launch(tx, children, ids, run)
        transitions.complete(tx, run, merge)
