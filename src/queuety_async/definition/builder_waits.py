"""The builder's steps that park a run until other runs, signals or people move it on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from queuety_async.definition.arguments import Duration, only
from queuety_async.definition.draft import Draft
from queuety_async.definition.enums import WaitMode
from queuety_async.definition.steps import Gate, Step, WaitForRuns, WaitForSignals
from queuety_async.values import Capacity, decode, encode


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


def canonical_json(value: object, label: str) -> str:
    return json.dumps(decode(encode(value, label, Capacity())), sort_keys=True, separators=(",", ":"))


class WaitMethods(Draft):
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
            fields["match_payload"] = canonical_json(pattern, "match_payload")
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
