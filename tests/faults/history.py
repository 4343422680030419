"""Every run of a database as the audit sees it: its status, and its timeline with the state at each event."""

from collections import defaultdict
from dataclasses import dataclass

from faults import internals
from queuety_async import WorkflowInfo


@dataclass
class Past:
    id: int
    info: WorkflowInfo
    hidden: internals.Hidden
    events: list

    def of(self, kind, **details):
        return [event for event in self.events if event["kind"] == kind and details.items() <= event.items()]

    def steps(self, kind):
        """The completed visits to steps of this kind."""
        return [event for event in self.of("step") if self.hidden.kinds[event["step"]] == kind]

    @property
    def parent(self):
        return self.info.parent_workflow_id

    @property
    def is_copy(self):
        return self.hidden.copied if self.is_function else "copy" in self.info.state and self.parent is None

    @property
    def is_function(self):
        return self.hidden.form == "function"

    def inherited(self, name):
        """What a replayed run had used of a budget before it began."""
        return self.info.state["copy"].get(name) or 0 if self.is_copy and not self.is_function else 0


def _events(timeline):
    state = {}
    for event in timeline:
        if event.changes or event.appended or event.removed:
            state = {key: value for key, value in state.items() if key not in event.removed} | event.changes
            for key, more in event.appended.items():
                state[key] = state[key] | more if isinstance(more, dict) else state[key] + more
        seq = int(event.cursor.partition("-")[0])
        yield {**event.details, "kind": event.kind, "seq": seq, "at": event.at.timestamp(), "state": state}


async def read(q):
    infos = (await q.list_workflows(limit=10**6))[::-1]
    hidden = await internals.hidden(q, [info.workflow_id for info in infos])
    return {
        run_id: Past(run_id, info, hidden[run_id], [*_events(await q.workflow_timeline(run_id))])
        for info in infos
        for run_id in [info.workflow_id]
    }


def by_kind(notes):
    seen = defaultdict(list)
    for _, kind, *fields in notes:
        seen[kind].append(fields)
    return seen


def place(idempotency_key):
    run_id, _, visit, role, index = idempotency_key.split("-")
    return int(run_id), int(visit), role, int(index) if role in ("branch", "call") else None
