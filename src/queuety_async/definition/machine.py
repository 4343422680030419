"""The builder of state machines."""

from __future__ import annotations

from typing import Literal, Self, Unpack

from queuety_async.definition.arguments import NAME, build, check
from queuety_async.definition.draft import Draft
from queuety_async.definition.handlers import CallOptions, Function, registered
from queuety_async.definition.mermaid import to_mermaid
from queuety_async.definition.models import Definition
from queuety_async.definition.steps import Edge, MachineState


class MachineBuilder(Draft):
    """An immutable state machine definition. A machine starts in its first state and takes a workflow's options."""

    def state(self, name: str, terminal: Literal["completed", "failed", "cancelled"] | None = None) -> Self:
        """Add a state. A `terminal` one ends the machine with that status, once its action has run."""
        name = check(NAME, name, "state name")
        return self._add(MachineState, name, name, kind="state", terminal=terminal)._set(form="machine")

    def _last(self, method: str) -> MachineState:
        last = self._steps[-1][0] if self._steps else None
        if not isinstance(last, MachineState):
            raise ValueError(f"{method}() applies to the state before it. Call .state(name) first.")
        return last

    def action(self, handler: Function, **options: Unpack[CallOptions]) -> Self:
        """Run `handler(state)` on each entry to the state before this call, and merge what it returns.

        `"_event": name` in its output sends the machine that event. A crash may run the action again.
        """
        last, used = self._last("action"), registered(handler)
        if last.action:
            raise ValueError(f"State {last.name!r} already has an action. Do both things in one handler.")
        return self._amend_last("action", [used], action=used.use(**options))

    def on(self, event: str, target: str, guard: Function | None = None) -> Self:
        """Let `event` lead from the state before this call to `target`, if `guard(state, payload, event)` holds.

        Several edges for one event are tried in order. A guard has one attempt unless its handler asks for more.
        """
        last = self._last("on")
        if last.terminal:
            raise ValueError(f"State {last.name!r} is terminal, so no event leads out of it.")
        if any(edge.event == event and not edge.guard for edge in last.edges):
            raise ValueError(
                f"State {last.name!r} already takes {event!r} without a guard, so this edge would never be tried. "
                "List the guarded edges first."
            )
        used = [] if guard is None else [registered(guard, ("state", "payload", "event"))]
        # The sender waits for the verdict and can send again, so a guard that raises is not worth a backoff.
        calls = [each.use_free().model_copy(update={"max_attempts": each.call.max_attempts or 1}) for each in used]
        edge = build(Edge, "on()", event=event, target=target, guard=calls[0] if calls else None)
        return self._amend_last("on", used, edges=(*last.edges, edge))

    def checked_definition(self) -> Definition:
        if not self._steps:
            raise ValueError(f"Machine {self.name!r} has no states. Add one with .state(name).")
        definition = super().checked_definition()
        for state in definition.steps:
            if isinstance(state, MachineState) and not (state.edges or state.terminal):
                raise ValueError(
                    f"No event leads out of state {state.name!r}. Add .on(event, target), or terminal='completed'."
                )
        return definition

    def to_mermaid(self) -> str:
        """The states and their events as a Mermaid flowchart."""
        return to_mermaid(self.checked_definition())
