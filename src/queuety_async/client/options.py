"""Checking the arguments of a dispatch, and turning them into what the core takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict

from pydantic_core import to_json

from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin
from queuety_async.definition.arguments import COUNT, NAME, SECONDS, build, check, check_key, only, run_id, timestamp
from queuety_async.definition.draft import DispatchOptions, Draft, Payload
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import Function, named_job, registered
from queuety_async.definition.models import Definition, Limits
from queuety_async.runtime.settings import Settings
from queuety_async.values import encode_mapping, fingerprint, join

Target: TypeAlias = Draft | Function | str
"""A builder, a handler (which runs as a job), or a handler's name."""


def definition_of(target: Target) -> Definition:
    if isinstance(target, Draft):
        return target.checked_definition()
    if isinstance(target, str):
        return named_job(target)
    handler = registered(target)
    handler.check_current()
    return handler.job


class LimitOptions(TypedDict, total=False):
    """A run's budgets. `None` lifts one."""

    max_transitions: int | None
    max_for_each_items: int | None
    max_state_bytes: int | None
    max_cost_units: int | None
    max_started_workflows: int | None
    max_tree_cost_units: int | None


def checked_limits(limits: Mapping[str, Any]) -> dict[str, int | None]:
    if not isinstance(limits, Mapping):
        raise TypeError("limits is a mapping, as in limits={'max_cost_units': 40}.")
    only(limits, Limits.model_fields, "limit")
    build(Limits, "limit", **limits)
    return dict(limits)


def checked_key(key: str | None, settings: Settings) -> str | None:
    if key is None:
        return None
    return check_key(key.strip() if isinstance(key, str) else key, "idempotency key", settings.capacity)


def prepare_run(
    settings: Settings, target: Target, payload: Payload, options: DispatchOptions, key: str | None = None
) -> NewRun:
    definition = definition_of(target)
    if key is None and isinstance(target, Draft):
        key = target.dispatch_key
    origin = Origin(definition.priority, checked_key(key, settings))
    new = NewRun(definition, encode_mapping(payload, "the payload", settings.capacity), origin)
    if options:
        _apply(settings, new, options)
    return new


def _apply(settings: Settings, new: NewRun, options: DispatchOptions) -> None:
    if unknown := options.keys() - DispatchOptions.__annotations__.keys():
        known = ", ".join(f"{name}=" for name in DispatchOptions.__annotations__)
        raise TypeError(f"Unknown dispatch option {min(unknown)!r}. The options are {known}.")
    origin = new.origin
    if limits := options.get("limits"):
        new.limits = checked_limits(limits)
    if (queue := options.get("queue")) is not None:
        origin.queue = check(NAME, queue, "queue")
    if (priority := options.get("priority")) is not None:
        origin.priority = Priority(priority)
    if (attempts := options.get("max_attempts")) is not None:
        origin.max_attempts = check(COUNT, attempts, "max_attempts")
    delay, at = options.get("delay"), options.get("at")
    if delay is not None and at is not None:
        raise ValueError("Give delay or at, not both.")
    if delay is not None:
        origin.not_before = settings.clock() + check(SECONDS, delay, "delay")
    if at is not None:
        origin.not_before = timestamp(at, "at", settings.clock())
    if (unique := options.get("unique", False)) is True:
        origin.unique = "#" + fingerprint(join(new.payload), to_json(new.definition.name))
    elif unique is not False:
        origin.unique = "=" + check_key(unique, "unique name", settings.capacity)
    if (after := options.get("after")) is not None:
        new.after = [run_id(each) for each in ([after] if isinstance(after, int | str) else after)]
