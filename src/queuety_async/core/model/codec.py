"""The stored form of the engine's own types. Users' values are encoded elsewhere, and are bytes or text here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import msgspec

FORMAT: Final = 2
"""Most types are stored by position. Adding a field at the end, with a default, keeps old rows readable; any
other change needs a new format and a migration."""


class RunRow(NamedTuple):
    """A row of `queuety_runs`, in column order."""

    id: int
    version: int
    base: int
    updated_at: float
    head: str
    status: str
    definition: str
    queue: str
    ended_at: float | None
    name: str
    parent: int | None
    origin: str
    created_at: float


def _plain(value: object) -> object:
    """A caller's name or number may be of a subclass."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"A {type(value).__name__} cannot be stored.")


encode: Final = msgspec.json.Encoder(enc_hook=_plain).encode


def decoder(of: Any) -> Callable[[bytes | str], Any]:
    """What it returns has been checked against the type."""
    return msgspec.json.Decoder(of).decode
