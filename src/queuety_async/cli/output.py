"""Printing. Stored text is anyone's, so nothing that could steer a terminal is let through."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime
from typing import Any, Final, TypeVar

import click

T = TypeVar("T")

JSON_WANTED: Final = "queuety.json"
_HARMLESS = "\t\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}\N{ZWJ}\N{ZWNJ}"
"""Ordinary in text, although Python does not call them printable."""


def printable(text: str) -> str:
    """The text on one line, with control and direction characters spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in _HARMLESS else repr(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def note(line: str) -> None:
    """For the person, on standard error, so that it stays out of a script's data."""
    click.echo(printable(line), err=True)


def say_lines(text: str, indent: str = "") -> None:
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        say(indent + line)


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else value.model_dump(mode="json")


def as_json(data: Any, indent: int | None = None, *, ascii_only: bool = True) -> str:
    return json.dumps(data, default=_plain, indent=indent, ensure_ascii=ascii_only)


def wants_json() -> bool:
    return JSON_WANTED in click.get_current_context().meta


def show(data: T, for_people: Callable[[T], None]) -> None:
    if wants_json():
        click.echo(as_json(data))
    else:
        for_people(data)


def done(message: str, **data: Any) -> None:
    """Report the outcome of a command that changes something."""
    show(data, lambda _: say(message))


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%SZ")
    return str(value) if isinstance(value, str | date) else as_json(value, ascii_only=False)


def document(data: Any, indent: str = "") -> None:
    say_lines(as_json(data, 2, ascii_only=False), indent)


def state(values: Mapping[str, Any]) -> None:
    say("State:")
    document(values, "  ")


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], empty: str) -> None:
    body = [[printable(cell(value)) for value in row] for row in rows]
    if not body:
        say(empty)
        return
    lines = [[heading.upper() for heading in headings], *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def listing(models: Sequence[Any], fields: Sequence[str], empty: str) -> None:
    """A table of these fields of each model."""
    headings = [field.replace("_", " ") for field in fields]
    table(headings, ([getattr(model, field) for field in fields] for model in models), empty)


def facts(named: Mapping[str, Any]) -> None:
    """Labelled values, one a line, without those that are `None`."""
    width = max(map(len, named)) + 1
    for label, value in named.items():
        if value is not None:
            say(f"{label + ':':{width}} {cell(value)}")


def pairs(named: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={cell(value)}" for name, value in named.items() if value is not None)
