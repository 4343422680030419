"""The kinds of argument that commands take."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Final, TypeVar

import click

from queuety_async.cli.output import printable

F = TypeVar("F", bound=Callable[..., Any])

# Spelled out here because importing the engine would slow `--help`. A test compares them with the engine's.
LIMITS: Final = (
    "max_transitions",
    "max_for_each_items",
    "max_state_bytes",
    "max_cost_units",
    "max_started_workflows",
    "max_tree_cost_units",
)
STATUSES: Final = (
    "running",
    "paused",
    "waiting_for_signal",
    "waiting_for_workflows",
    "waiting_for_timer",
    "waiting_for_budget",
    "completed",
    "failed",
    "cancelled",
)
PRIORITIES: Final = ("low", "normal", "high", "urgent")
WEBHOOK_EVENTS: Final = ("completed", "failed", "cancelled", "gate_opened", "budget_low", "budget_empty")

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def duration(text: str) -> float:
    """Seconds, from `90`, `15m` or `1.5d`."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhdw]?)", text)
    if not found:
        raise click.BadParameter(f"{text!r} is not a duration. Give seconds, or a number and s, m, h, d or w: 30d.")
    return float(found[1]) * _UNITS[found[2]]


def age(text: str) -> float:
    """Like `duration`, where taking days for seconds would delete data."""
    seconds = duration(text)
    if seconds and text[-1].isdigit():
        raise click.BadParameter(f"{text!r} needs a unit: {text}s for seconds, {text}d for days.")
    return seconds


def limit(text: str) -> int:
    """A budget. `none` is 0, which `given_limits` turns into no limit."""
    return 0 if text == "none" else int(click.IntRange(1)(text) or 0)


def read_file(path: str) -> bytes:
    """A file's bytes, or standard input's for `-`. `json.loads` works out their encoding."""
    try:
        with click.open_file(path, "rb") as file:
            return bytes(file.read())
    except OSError as error:
        raise click.BadParameter(f"Cannot read {path!r}: {error.strerror}.") from None


def json_value(text: str) -> Any:
    """JSON given in place, as `@file`, or as `-` for standard input."""
    source = read_file(text.removeprefix("@")) if text == "-" or text.startswith("@") else text
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        hint = """Give JSON, as in '{"key": 1}' or '"text"', or @file, or - for standard input."""
        raise click.BadParameter(printable(f"It is not JSON ({error}). {hint}")) from None


def json_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=json_value, metavar="JSON", help=f"{help} Also @FILE, or - for standard input.")


def duration_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=duration, metavar="DURATION", help=help)


def limit_options(function: F) -> F:
    for name in reversed(LIMITS):
        flag = "--" + name.replace("_", "-")
        function = click.option(flag, type=limit, metavar="N|none", help="Set or lift this limit.")(function)
    return function


def given_limits(options: Mapping[str, Any]) -> dict[str, int | None]:
    return {name: options[name] or None for name in LIMITS if options[name] is not None}


def step(text: str) -> str | int:
    """A step's name, or its index."""
    return int(text) if text.isascii() and text.isdigit() else text


@dataclass(frozen=True)
class Keyed:
    """Stands for a run's id until `command` has looked it up."""

    key: str


def run(text: str) -> int | Keyed:
    """A run's id, or `key:TEXT`."""
    if text.startswith("key:"):
        return Keyed(text.removeprefix("key:"))
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not an id. Give a number, or key:TEXT for an idempotency key.") from None


def moment(text: str) -> date | datetime:
    try:
        return (datetime if len(text) > len("2027-01-31") else date).fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a date. Give 2027-01-31, or 2027-01-31T09:00Z.") from None


def _tags(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not equals:
            raise click.BadParameter(f"{name!r} is not a tag. Give NAME=VALUE, as in tenant=acme.")
        if tags.setdefault(name, value) != value:
            raise click.BadParameter(f"A run has one value for the tag {name!r}, so give it once.")
    return tags or None


def tag_option(help: str) -> Callable[[F], F]:
    return click.option(
        "--tag", "tags", multiple=True, callback=_tags, metavar="NAME=VALUE", help=f"{help} Repeatable."
    )


workflow_id = click.argument("workflow_id", metavar="ID", type=run)
