"""Waiting for one or several signals."""

from __future__ import annotations

from typing import Any

from queuety_async.core.lifecycle import transitions
from queuety_async.core.model import state
from queuety_async.core.model.errors import Cause
from queuety_async.core.model.kinds import Kind, current
from queuety_async.core.model.run import Run
from queuety_async.core.model.tx import Failure, Tx
from queuety_async.core.model.waits import SignalWait
from queuety_async.core.waiting import inbox, waits
from queuety_async.definition.steps import WaitForSignals
from queuety_async.values import Encoded, decode, join, public, split

Matched = dict[str, tuple[str, bytes]]
"""For each signal name, the key of the kept signal (empty for one that is just arriving) and its data."""


def _step(run: Run) -> WaitForSignals:
    step: WaitForSignals = current(run)[1]
    return step


def _contains(value: Any, pattern: Any) -> bool:
    if isinstance(pattern, dict):
        return isinstance(value, dict) and all(
            key in value and _contains(value[key], part) for key, part in pattern.items()
        )
    return state.same(value, pattern)


def accepts(run: Run, data: bytes) -> bool:
    step = _step(run)
    if step.match_payload is None and step.correlation_key is None:
        return True
    value = decode(data)
    if (key := step.correlation_key) is not None:
        ours = decode(run.state.get(key, b"null"))
        if not (isinstance(value, dict) and key in value and state.same(value[key], ours)):
            return False
    return step.match_payload in (None, "{}") or _contains(value, decode(step.match_payload or ""))


def kept(run: Run) -> Matched:
    """The oldest acceptable signal of each name that the current step waits for."""
    found = {name: inbox.oldest(run, name, lambda data: accepts(run, data)) for name in _step(run).signals}
    return {name: entry for name, entry in found.items() if entry}


def match(run: Run, wait: SignalWait, arriving: tuple[str, bytes] | None = None) -> Matched | None:
    """The signals that end the wait, in the order listed, if there are enough."""
    found = kept(run) if run.unconsumed_signals else {}
    order = sorted(found, key=lambda name: found[name][0])
    if arriving and arriving[0] not in found:
        found[arriving[0]] = ("", arriving[1])
        order.append(arriving[0])
    if len(order) < wait.needed:
        return None
    return {name: found[name] for name in wait.signals if name in order[: wait.needed]}


def placed(result_key: str | None, name: str, data: bytes) -> Encoded:
    """Where one signal's data goes. What has no keys to merge goes under the signal's name."""
    if result_key:
        return {result_key: data}
    if data == b"null":
        return {}
    return public(split(decode(data))) if data[:1] == b"{" else public({name: data})


def output(run: Run, matched: Matched) -> Encoded:
    step = _step(run)
    if step.result_key and not step.single:
        return {step.result_key: join({name: data for name, (_, data) in matched.items()})}
    merged: Encoded = {}
    for name, (_, data) in matched.items():
        merged |= placed(step.result_key, name, data)
    return merged


def finish(tx: Tx, run: Run, matched: Matched, merge: state.Merge) -> None:
    for name, (key, _) in matched.items():
        inbox.consume(run, name, key)
    transitions.complete(tx, run, merge)


class WaitForSignalsKind(Kind[WaitForSignals, SignalWait], kind="wait_signals"):
    def begin(self, tx: Tx, run: Run, step: WaitForSignals) -> None:
        if step.correlation_key:
            state.read(run, step.correlation_key, "the correlation_key")
        total = len(step.signals)
        needed = state.read_quorum(run, step.quorum) if step.quorum else 1 if step.mode == "any" else total
        if needed > total:
            raise Failure(run, Cause.INVALID_STATE, f"A quorum of {needed} is out of reach with {total} signals.")
        wait = waits.open_wait(tx, run, SignalWait(step.signals, step.mode, needed), step.timeout)
        self.poke(tx, run, step, wait)

    def poke(self, tx: Tx, run: Run, step: WaitForSignals, wait: SignalWait) -> None:
        if matched := match(run, wait):
            finish(tx, run, matched, transitions.check(tx, run, output(run, matched)))

    def expire(self, tx: Tx, run: Run, step: WaitForSignals, wait: SignalWait) -> None:
        transitions.time_out(tx, run, step, wait)
