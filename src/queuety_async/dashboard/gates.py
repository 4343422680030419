"""What a person is shown to judge at a gate."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

from queuety_async import CallInfo, DamagedData, GateInfo, Queuety, WorkflowNotFound

A_PAGE = 10


@dataclass(slots=True)
class Card:
    """A gate that has no request is about the run's state, or about what its function has just been given."""

    gate: GateInfo
    state: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """As from `state_excerpt`, with the latest changes first."""
    call: CallInfo | None = None


async def card(q: Queuety, gate: GateInfo) -> Card:
    """The run may move on while this reads. Then the token is stale, so what is shown cannot be approved."""
    run_id, shown = gate.workflow_id, Card(gate)
    if gate.request is None:
        with contextlib.suppress(WorkflowNotFound, DamagedData):
            state, recent = await q.state_excerpt(run_id, limit=1000), await q.recent_events(run_id, limit=30)
            changed = [key for event in reversed(recent.events) for key in (*event.changes, *event.appended)]
            shown.state = {key: state[key] for key in (*changed, *state) if key in state}
            if (await q.workflow_outline(run_id)).steps[0].kind == "function":
                calls = await q.workflow_calls(run_id, limit=20)
                done = [call for call in calls if call.result is not None and call.kind != "gate"]
                shown.call = max(done, key=lambda call: (call.ended_at, call.number), default=None)
    return shown
