"""Checking the arguments of a dispatch, and turning them into what the core takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, cast

from pydantic_core import to_json

from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin
from queuety_async.definition.arguments import COUNT, NAME, SECONDS, build, check, check_key, only, run_id, timestamp
from queuety_async.definition.draft import DispatchOptions, Draft, Payload
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import REGISTRY, Function, Registered, named_job, registered
from queuety_async.definition.models import Definition, Limits
from queuety_async.definition.parameters import Parameters
from queuety_async.runtime.settings import Settings
from queuety_async.values import Encoded, encode_mapping, fingerprint, join


@dataclass(frozen=True)
class Prepared:
    """A task or a workflow function with its arguments and options, as `prepare` gives it."""

    target: Registered
    arguments: Encoded
    digest: str


Target: TypeAlias = Draft | Function | Prepared | str
"""A builder, a workflow function, a task or handler (which runs as a job), or the name of one."""


def definition_of(target: Target | Registered) -> Definition:
    target = target.target if isinstance(target, Prepared) else target
    if isinstance(target, Registered):
        target._handler.check_current()
        return target._definition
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
    given = target.target if isinstance(target, Prepared) else target
    definition = definition_of(given)
    if isinstance(given, Draft):
        key = given.dispatch_key if key is None else key
    elif isinstance(given, Registered) and (own := given._options):
        key = own.get("idempotency_key") if key is None else key
        options = cast(
            DispatchOptions, {name: own[name] for name in own if name in DispatchOptions.__annotations__} | options
        )
    origin = Origin(definition.priority, checked_key(key, settings))
    if isinstance(target, Prepared):
        if payload is not None:
            raise TypeError("A prepared call has its arguments already, so it takes no payload.")
        new, digest = NewRun(definition, target.arguments, origin), target.digest
    else:
        new, digest = NewRun(definition, encode_mapping(payload, "the payload", settings.capacity), origin), ""
        if definition.returns and isinstance(
            parameters := REGISTRY[definition.name].signature
            if isinstance(given, str)
            else getattr(given, "_parameters", None),
            Parameters,
        ):
            parameters.check(new.payload)
    if key is not None and definition.returns:
        origin.arguments = digest or fingerprint(join(new.payload))[:32]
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
