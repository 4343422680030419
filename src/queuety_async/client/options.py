"""Checking the arguments of a dispatch, and turning them into what the core takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, cast

from pydantic_core import to_json

from queuety_async.core.lifecycle.starts import NewRun
from queuety_async.core.model.run import Origin
from queuety_async.definition.arguments import COUNT, NAME, SECONDS, build, check, check_key, only, run_id, timestamp
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.draft import DispatchOptions, Draft, Payload
from queuety_async.definition.enums import Priority
from queuety_async.definition.handlers import REGISTRY, Function, Registered, named_job, registered
from queuety_async.definition.models import Definition, Limits
from queuety_async.definition.money import any_money
from queuety_async.definition.tags import Key, as_text, checked_tags, key_text, merged
from queuety_async.errors import InvalidPayload
from queuety_async.runtime.settings import Settings
from queuety_async.values import Capacity, Encoded, encode_mapping, fingerprint, join, raised_by

_DISPATCH_OPTIONS = DispatchOptions.__annotations__.keys()


@dataclass(frozen=True)
class Prepared:
    """A task or a workflow function with its arguments and options, as `prepare` gives it."""

    target: Registered
    arguments: Encoded
    digest: str


Target: TypeAlias = Draft | Function | Prepared | str
"""A builder, a workflow function, a task or handler (which runs as a job), or the name of one."""


def _bare(target: Target) -> Any:
    return target.target if isinstance(target, Prepared) else target


def definition_of(target: Target) -> Definition:
    given = _bare(target)
    if isinstance(given, Draft):
        return given.checked_definition()
    if isinstance(given, str):
        return named_job(given)
    handler = given._handler if isinstance(given, Registered) else registered(given)
    handler.check_current()
    return given._definition if isinstance(given, Registered) else handler.job


def own_options(target: Target) -> Mapping[str, Any]:
    """Those that the target brings along, from `options` or from a builder's key."""
    given = _bare(target)
    if isinstance(given, Draft):
        return {"idempotency_key": given.dispatch_key}
    return given._options if isinstance(given, Registered) else {}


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


def checked_budgets(names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str):
        raise TypeError(f"budgets is a list of names, as in budgets=[{names!r}].")
    checked = [*dict.fromkeys(check(NAME, name, "budget name") for name in names)]
    if any("*" in name for name in checked):
        raise ValueError("A run draws on a budget such as 'tenant:acme', not on a pattern with `*`.")
    return checked or None


def checked_key(key: Key | None, settings: Settings) -> str | None:
    return None if key is None else check_key(key_text(key), "idempotency key", settings.capacity)


def checked_fairness_key(key: Key | None) -> str | None:
    return None if key is None else check(NAME, as_text(key), "fairness key")


def _checked_debounce(debounce: Debounce, options: Mapping[str, Any], settings: Settings) -> Debounce:
    if not isinstance(debounce, Debounce):
        raise TypeError("debounce takes a key and a time, as in debounce=Debounce('document:7', 5).")
    check_key(debounce.key, "debounce key", settings.capacity)
    if options.get("unique", False) is not False:
        raise ValueError("Give debounce or unique, not both: unique drops the later calls, and debounce the earlier.")
    for name in ("delay", "at", "after"):
        if options.get(name) is not None:
            raise ValueError(f"Give debounce or {name}, not both: each decides when the run starts.")
    return debounce


def prepare_run(
    settings: Settings,
    target: Target,
    payload: Payload,
    options: DispatchOptions,
    key: Key | None = None,
    connection: Any = None,
) -> NewRun:
    """`connection` is the one that the run will commit with."""
    definition = definition_of(target)
    if own := own_options(target):
        if own.get("connection") is not None and own["connection"] is not connection:
            raise TypeError(
                "The connection in options() would go unused here. Give it to the call that commits, as in "
                "dispatch_many(..., connection=...). A batch, a chain, a schedule or a workflow function has none."
            )
        if (runtime := own.get("queuety")) is not None and not settings.shares_database(runtime._settings):
            raise TypeError("options(queuety=...) names another runtime than the one that this call is made on.")
        key = own.get("idempotency_key") if key is None else key
        chosen = {name: value for name, value in options.items() if value is not None}
        options = cast(DispatchOptions, merged({name: own[name] for name in own.keys() & _DISPATCH_OPTIONS}, chosen))
    new = NewRun(definition, {}, Origin(definition.priority, checked_key(key, settings)))
    if definition.returns:
        _give_arguments(new, target, payload, settings.capacity)
    else:
        new.payload = encode_mapping(payload, "the payload", settings.capacity)
    if options:
        _apply(settings, new, options)
    return new


def _give_arguments(new: NewRun, target: Target, payload: Payload, capacity: Capacity) -> None:
    """Those of a task or a workflow function are stored alike, whether they come from a call or as a payload."""
    given = _bare(target)
    handler = given._handler if isinstance(given, Registered) else REGISTRY[new.definition.name]
    parameters = handler.parameters
    if not isinstance(target, Prepared):
        values = parameters.from_payload(payload, capacity)
        arguments = parameters.encode(values, capacity)
        digest = "" if new.origin.key is None else parameters.digest(values, arguments)
    elif payload is None:
        arguments, digest = target.arguments, target.digest
        for name, value in arguments.items():
            if len(value) > capacity.value_bytes:
                raise InvalidPayload(
                    f"Cannot store the argument {name!r} of {handler.step_name}: it takes {len(value):,} bytes and "
                    f"the limit is {capacity.value_bytes:,} {raised_by('value_bytes')}."
                )
    else:
        raise TypeError("A prepared call has its arguments already, so it takes no payload.")
    if new.origin.key is not None:
        new.origin.arguments = digest or fingerprint(join(arguments))[:32]
    new.payload = parameters.with_defaults_for(handler.call.concurrency_group, arguments, capacity)


def _apply(settings: Settings, new: NewRun, options: DispatchOptions) -> None:
    if unknown := options.keys() - _DISPATCH_OPTIONS:
        known = ", ".join(f"{name}=" for name in _DISPATCH_OPTIONS)
        raise TypeError(f"Unknown dispatch option {min(unknown)!r}. The options are {known}.")
    origin = new.origin
    if limits := options.get("limits"):
        new.limits = checked_limits(limits)
        origin.counts_money = any_money(limits.values())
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
    if (tags := options.get("tags")) is not None:
        origin.tags = checked_tags(tags) or None
    if (unique := options.get("unique", False)) is True:
        work = [new.definition.name, sorted(origin.tags.items())] if origin.tags else new.definition.name
        origin.unique = "#" + fingerprint(join(new.payload), to_json(work))
    elif unique is not False:
        origin.unique = "=" + check_key(as_text(unique), "unique name", settings.capacity)
    origin.budgets = checked_budgets(options.get("budgets"))
    origin.fairness_key = checked_fairness_key(options.get("fairness_key"))
    if (debounce := options.get("debounce")) is not None:
        new.debounce = _checked_debounce(debounce, options, settings)
    if (after := options.get("after")) is not None:
        new.after = [run_id(each) for each in ([after] if isinstance(after, int | str) else after)]
