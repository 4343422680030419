"""The builder's methods that apply to a whole workflow."""

from __future__ import annotations

from typing import Self

from queuety_async.definition.arguments import COUNT, NAME, PERIOD, SECONDS, Duration, check
from queuety_async.definition.draft import Draft
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import Function, registered


def total_seconds(seconds: Duration, minutes: float, hours: float, days: float) -> float:
    parts = {"seconds": (seconds, 1), "minutes": (minutes, 60), "hours": (hours, 3600), "days": (days, 86400)}
    return sum(check(SECONDS, amount, label) * size for label, (amount, size) in parts.items())


class OptionMethods(Draft):
    def _limit(self, name: str, value: int) -> Self:
        return self._set(limits={**self._options.get("limits", {}), name: check(COUNT, value, name)})

    def _hook(self, name: str, function: Function) -> Self:
        hook = registered(function, ("state", "error"))
        return self._set([hook], **{name: (*self._options.get(name, ()), hook.call)})

    def max_transitions(self, limit: int) -> Self:
        """Bound the finished steps. A whole fan-out is one; failed attempts are none."""
        return self._limit("max_transitions", limit)

    def max_for_each_items(self, limit: int) -> Self:
        """Bound the items of any one `for_each`."""
        return self._limit("max_for_each_items", limit)

    def max_state_bytes(self, limit: int) -> Self:
        """Bound the public state, measured as compact UTF-8 JSON after pruning."""
        return self._limit("max_state_bytes", limit)

    def max_cost_units(self, limit: int) -> Self:
        """Bound this run's own cost. Work that cannot be paid for never starts."""
        return self._limit("max_cost_units", limit)

    def max_started_workflows(self, limit: int) -> Self:
        """Bound the runs that `start_workflows` and `start_agents` start."""
        return self._limit("max_started_workflows", limit)

    def max_tree_cost_units(self, limit: int) -> Self:
        """Bound the cost of this run and all its descendants together, across processes."""
        return self._limit("max_tree_cost_units", limit)

    def prune_state_after(self, steps: int = 2) -> Self:
        """Keep only the payload's keys, private keys, and the keys that the last `steps` steps wrote."""
        return self._set(prune_after=check(COUNT, steps, "prune_state_after"))

    def max_attempts(self, attempts: int) -> Self:
        """The attempts of each step for which neither the step nor its handler gives a number."""
        return self._set(max_attempts=check(COUNT, attempts, "max_attempts"))

    def on_queue(self, queue: str) -> Self:
        """The queue of each step whose handler names none."""
        return self._set(queue=check(NAME, queue, "queue"))

    def with_priority(self, priority: Priority | str) -> Self:
        """How this workflow's steps rank when work waits for a slot."""
        return self._set(priority=Priority(priority))

    def must_complete_within(
        self, seconds: Duration = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Fail the run (`DeadlineExceeded`) this long after it starts, even if it is waiting or paused."""
        return self._set(deadline=check(PERIOD, total_seconds(seconds, minutes, hours, days), "deadline"))

    def on_deadline(self, handler: Function) -> Self:
        """Run `handler(state)`, durably, when the deadline fails the run."""
        return self._hook("on_deadline", handler)

    def on_failure(self, handler: Function) -> Self:
        """Run `handler(state, error)`, durably, whenever the run fails."""
        return self._hook("on_failure", handler)

    def on_cancel(self, handler: Function) -> Self:
        """Run `handler(state)`, durably, after a cancelled run's compensations."""
        return self._hook("on_cancel", handler)

    def compensate_with(self, handler: Function, *, if_started: bool = False) -> Self:
        """Undo the step before this call if the run is cancelled: `handler` gets the state that step left.

        With `if_started`, it also runs for a visit that began and never finished.
        """
        if self._steps and self._steps[-1][0].undo:
            raise ValueError(f"Step {self._steps[-1][0].name!r} already has a compensation. Do both in one handler.")
        undo = registered(handler)
        return self._amend_last("compensate_with", [undo], undo=undo.call, undo_if_started=if_started)

    def compensate_on_failure(self) -> Self:
        """Compensate as soon as the run fails. Such a run cannot be retried."""
        return self._set(compensate_on_failure=True)
