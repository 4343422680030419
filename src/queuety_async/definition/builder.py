"""The workflow builder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from queuety_async.definition.arguments import Duration, only, total_seconds
from queuety_async.definition.draft import Draft
from queuety_async.definition.enums import ForEachMode, WaitMode
from queuety_async.definition.handlers import CallOptions, Function, Handler, Registered, registered
from queuety_async.definition.mermaid import to_mermaid
from queuety_async.definition.models import Definition, Nested, Start
from queuety_async.definition.steps import (
    Delay,
    ForEach,
    Gate,
    Parallel,
    Repeat,
    Step,
    Then,
    WaitForRuns,
    WaitForSignals,
)
from queuety_async.values import Capacity, decode, encode

_DEEPEST = 50
"""A definition holds its children's, and JSON that nests much deeper could be stored but not read back."""


class RepeatOptions(TypedDict, total=False):
    """`max_iterations` jumps are allowed; then the run goes to `on_exhausted`, or fails."""

    condition: Function | None
    max_iterations: int | None
    on_exhausted: str | None
    name: str | None
    next: str | None


class WaitOptions(TypedDict, total=False):
    """With a `timeout` and no `on_timeout` step, running out of time fails the run (`WaitTimeout`)."""

    name: str | None
    next: str | None
    timeout: Duration | None
    on_timeout: str | None


class RunWaitOptions(WaitOptions, total=False):
    """`cancel_remaining` cancels the awaited runs that are still going when the wait ends."""

    cancel_remaining: bool


class SignalWaitOptions(WaitOptions, total=False):
    """`match_payload` must be a recursive subset of the data; `correlation_key` equal in data and state."""

    match_payload: Mapping[str, Any] | None
    correlation_key: str | None


_OPTIONS: dict[type[Step], type] = {WaitForRuns: RunWaitOptions, WaitForSignals: SignalWaitOptions}


def _canonical_json(value: object, label: str) -> str:
    return json.dumps(decode(encode(value, label, Capacity())), sort_keys=True, separators=(",", ":"))


class WorkflowBuilder(Draft):
    """An immutable workflow definition: each method returns a new builder.

    Every step takes `name=` and `next=`, the name of the step to go to afterwards, or `END`.
    """

    def then(
        self,
        handler: Function,
        name: str | None = None,
        *,
        next: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Self:
        """Run `handler(state)` and merge the mapping it returns into state."""
        used = registered(handler)
        return self._add(Then, used.step_name, name, [used], kind="then", call=used.use(**options), next=next)

    def parallel(
        self,
        handlers: Sequence[Function],
        name: str | None = None,
        *,
        next: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Self:
        """Run all the handlers at once and merge their outputs in list order."""
        if callable(handlers):
            raise TypeError("parallel takes one list of handlers, as in parallel([first, second]).")
        used = [registered(function) for function in handlers]
        calls = [each.use(**options) for each in used]
        return self._add(Parallel, "parallel", name, used, kind="parallel", calls=calls, next=next)

    def for_each(
        self,
        items_key: str,
        handler: Function,
        result_key: str | None = None,
        mode: ForEachMode | str = "all",
        quorum: int | str | None = None,
        reducer: Function | None = None,
        *,
        concurrency: int | None = None,
        max_failures: int | None = None,
        name: str | None = None,
        next: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Self:
        """Run `handler(state, item, index)` for each item of `state[items_key]`; each commits on its own.

        The aggregate goes under `result_key` (default `<step name>_results`), and the output of
        `reducer(state, aggregate)` is merged after it.
        """
        if not isinstance(items_key, str):
            raise TypeError("for_each first takes the state key that holds the items, as in for_each('urls', fetch).")
        branch = registered(handler, ("state", "item", "index"))
        reducers = [registered(reducer, ("state", "aggregate"))] if reducer else []
        return self._add(
            ForEach,
            branch.step_name,
            name,
            [branch, *reducers],
            kind="for_each",
            items_key=items_key,
            call=branch.use(**options),
            result_key=result_key,
            mode=mode,
            quorum=quorum,
            reducer=reducers[0].use_free() if reducers else None,
            concurrency=concurrency,
            max_failures=max_failures,
            next=next,
        )

    def _repeat(self, method: str, expected: object, options: RepeatOptions, **fields: Any) -> Self:
        only(options, RepeatOptions.__annotations__, f"option of {method}")
        if callable(fields["state_key"]):
            raise TypeError(f"Pass a handler by keyword, as in {method}(target_step, condition=handler).")
        fields = {**options, **fields, "expected": _canonical_json(expected, "expected")}
        condition = fields.pop("condition", None)
        used = [registered(condition)] if condition else []
        call = used[0].use_free() if used else None
        return self._add(Repeat, method, fields.pop("name", None), used, kind="repeat", condition=call, **fields)

    def repeat_until(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: object = True,
        **options: Unpack[RepeatOptions],
    ) -> Self:
        """Jump back to `target_step` until `state[state_key] == expected`, or `condition(state)` holds."""
        return self._repeat("repeat_until", expected, options, target=target_step, state_key=state_key, until=True)

    def repeat_while(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: object = True,
        **options: Unpack[RepeatOptions],
    ) -> Self:
        """Jump back to `target_step` while `state[state_key] == expected`, or `condition(state)` holds."""
        return self._repeat("repeat_while", expected, options, target=target_step, state_key=state_key, until=False)

    def delay(
        self,
        seconds: Duration = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        name: str | None = None,
        next: str | None = None,
    ) -> Self:
        """Wait on a durable timer, holding no slot."""
        length = total_seconds(seconds, minutes, hours, days)
        return self._add(Delay, "delay", name, kind="delay", seconds=length, next=next)

    def run_workflow(
        self, builder: WorkflowBuilder | Registered, result_key: str | None = None, **options: Unpack[WaitOptions]
    ) -> Self:
        """Run `builder` on this run's public state and take its result. Failure and cancel cross both ways."""
        child = _child(builder)
        fields = {"workflow": child.definition, "result_key": result_key, "handlers": child.handlers}
        return self._wait(Nested, "run_workflow", options, kind="nested", **fields)

    def _start(self, method: str, builder: WorkflowBuilder | Registered, name: str | None, **fields: Any) -> Self:
        child = _child(builder)
        return self._add(Start, method, name, child.handlers, kind="start", workflow=child.definition, **fields)

    def start_workflows(
        self,
        items_key: str,
        builder: WorkflowBuilder | Registered,
        result_key: str = "started_workflow_ids",
        payload_key: str = "item",
        inherit_state: bool | Sequence[str] = True,
        *,
        group_key: str | None = None,
        name: str | None = None,
        next: str | None = None,
    ) -> Self:
        """Start one independent run of `builder` per item. They commit with this step: all or none."""
        keys = {"items_key": items_key, "result_key": result_key, "payload_key": payload_key}
        return self._start(
            "start_workflows", builder, name, inherit_state=inherit_state, group_key=group_key, next=next, **keys
        )

    def start_agents(
        self,
        items_key: str,
        builder: WorkflowBuilder | Registered,
        result_key: str = "agent_workflow_ids",
        payload_key: str = "agent_task",
        inherit_state: bool | Sequence[str] = True,
        *,
        group_key: str | None = "agents",
        name: str | None = None,
        next: str | None = None,
    ) -> Self:
        """`start_workflows` with the keys that `wait_for_agents` and `wait_for_agent_group` expect."""
        keys = {"items_key": items_key, "result_key": result_key, "payload_key": payload_key}
        return self._start(
            "start_agents", builder, name, inherit_state=inherit_state, group_key=group_key, next=next, **keys
        )

    def _wait(self, model: type[Step], method: str, options: Mapping[str, Any], **fields: Any) -> Self:
        only(options, _OPTIONS.get(model, WaitOptions).__annotations__, f"option of {method}")
        fields = {**options, **fields}
        return self._add(model, method, fields.pop("name", None), **fields)

    def _wait_runs(self, method: str, options: RunWaitOptions, **fields: Any) -> Self:
        if isinstance(fields.get("workflows"), int):
            fields["workflows"] = [fields["workflows"]]
        return self._wait(WaitForRuns, method, options, kind="wait_runs", **fields)

    def _wait_signals(self, method: str, options: SignalWaitOptions, **fields: Any) -> Self:
        if (pattern := options.get("match_payload")) is not None:
            fields["match_payload"] = _canonical_json(pattern, "match_payload")
        return self._wait(WaitForSignals, method, options, kind="wait_signals", **fields)

    def _gate(self, gate: str, result_key: str | None, options: WaitOptions) -> Self:
        return self._wait(Gate, f"wait_for_{gate}", options, kind="gate", gate=gate, result_key=result_key)

    def wait_for_workflow(
        self, workflow: int | str, result_key: str | None = None, **options: Unpack[RunWaitOptions]
    ) -> Self:
        """Wait for one run, given by id or state key, and store or merge its public state."""
        return self._wait_runs("wait_for_workflow", options, workflows=workflow, single=True, result_key=result_key)

    def wait_for_workflows(
        self,
        workflows: int | str | Sequence[int],
        mode: WaitMode | str = "all",
        result_key: str | None = None,
        *,
        quorum: int | str | None = None,
        **options: Unpack[RunWaitOptions],
    ) -> Self:
        """Wait for runs, given by ids or a state key, and store `{"<id>": state}` or merge the states."""
        return self._wait_runs(
            "wait_for_workflows",
            options,
            workflows=workflows,
            mode=mode,
            quorum=quorum,
            result_key=result_key,
        )

    def wait_for_agents(
        self,
        workflows: int | str | Sequence[int] = "agent_workflow_ids",
        mode: WaitMode | str = "all",
        result_key: str | None = "agent_results",
        *,
        quorum: int | str | None = None,
        **options: Unpack[RunWaitOptions],
    ) -> Self:
        """`wait_for_workflows` with the keys that `start_agents` uses."""
        return self._wait_runs(
            "wait_for_agents", options, workflows=workflows, mode=mode, quorum=quorum, result_key=result_key
        )

    def wait_for_workflow_group(
        self,
        group_key: str,
        mode: WaitMode | str = "all",
        quorum: int | str | None = None,
        result_key: str | None = None,
        **options: Unpack[RunWaitOptions],
    ) -> Self:
        """Wait for the runs that an earlier step started under `group_key`."""
        fields = {"group_key": group_key, "mode": mode, "quorum": quorum, "result_key": result_key}
        return self._wait_runs("wait_for_workflow_group", options, **fields)

    def wait_for_agent_group(
        self,
        group_key: str = "agents",
        mode: WaitMode | str = "all",
        quorum: int | str | None = None,
        result_key: str | None = "agent_results",
        **options: Unpack[RunWaitOptions],
    ) -> Self:
        """`wait_for_workflow_group` with the keys that `start_agents` uses."""
        fields = {"group_key": group_key, "mode": mode, "quorum": quorum, "result_key": result_key}
        return self._wait_runs("wait_for_agent_group", options, **fields)

    def wait_for_signal(self, signal: str, result_key: str | None = None, **options: Unpack[SignalWaitOptions]) -> Self:
        """Wait for a signal, which may have arrived already, and store or merge its data."""
        return self._wait_signals("wait_for_signal", options, signals=[signal], single=True, result_key=result_key)

    def wait_for_signals(
        self,
        signals: Sequence[str],
        mode: WaitMode | str = "all",
        result_key: str | None = None,
        *,
        quorum: int | str | None = None,
        **options: Unpack[SignalWaitOptions],
    ) -> Self:
        """Wait for several signals and store `{signal: data}` or merge their data."""
        return self._wait_signals(
            "wait_for_signals", options, signals=signals, mode=mode, quorum=quorum, result_key=result_key
        )

    def wait_for_approval(self, result_key: str | None = "approval", **options: Unpack[WaitOptions]) -> Self:
        """Wait for `approve_workflow` and store its data. `reject_workflow` fails the run."""
        return self._gate("approval", result_key, options)

    def wait_for_decision(self, result_key: str | None = "decision", **options: Unpack[WaitOptions]) -> Self:
        """Wait for an approval or a rejection and store `{"outcome": ..., "data": ...}`."""
        return self._gate("decision", result_key, options)

    def wait_for_input(self, result_key: str | None = "input", **options: Unpack[WaitOptions]) -> Self:
        """Wait for `submit_workflow_input` and store its data."""
        return self._gate("input", result_key, options)

    def to_mermaid(self) -> str:
        """The steps and their jumps as a Mermaid flowchart."""
        return to_mermaid(self.definition)


class _Child(NamedTuple):
    definition: Definition
    handlers: Iterable[Handler]


def _child(builder: object) -> _Child:
    if isinstance(builder, Registered):
        return _Child(builder._definition, [builder._handler])
    if not isinstance(builder, WorkflowBuilder):
        raise TypeError(f"A child workflow is a builder from Queuety.workflow(), not {builder!r}.")
    if builder.dispatch_key is not None:
        raise ValueError("A child workflow cannot have an idempotency key: its parent starts it exactly once.")
    if builder.definition.depth >= _DEEPEST:
        raise ValueError(f"Workflows nest at most {_DEEPEST} deep. To go deeper, dispatch the child from a handler.")
    return _Child(builder.definition, builder._handlers)
