"""The journal's vocabulary.

Each commit of a run appends one entry: a JSON list of events `[kind, time, ops, *fields]`, where `ops`
are the changes to the run's data that the event brought about. Fields are only ever added at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

FIELDS: Final[dict[str, tuple[str, ...]]] = {
    "dispatched": ("step",),
    "attempt": (
        "step",
        "visit",
        "role",
        "branch",
        "handler",
        "attempt",
        "started_at",
        "outcome",  # ok, failed, parked, released, crashed or revoked
        "error",  # [type, message, traceback] or null
        "cost_units",
    ),
    "step": ("step", "visit", "transition", "next"),
    "waiting": ("step", "visit", "wait_type", "waiting_for", "token", "request"),
    "woke": ("step", "visit", "wait_type", "since", "outcome"),
    "signal": ("name", "data"),
    "answer": ("gate", "outcome", "data"),
    "started": ("step", "workflow_ids"),
    "charge": ("step", "visit", "branch", "handler", "cost_units", "forfeited"),
    "once": ("step", "visit", "branch", "key"),
    "chunks": ("step", "visit", "branch", "attempt", "chunks"),
    "artifact": ("step", "key"),
    "event": ("step", "name", "outcome", "data"),
    "paused": (),
    "resumed": (),
    "limits": ("limits",),
    "retried": ("step",),
    "rewound": ("step",),
    "ended": ("status", "error"),
    "finished": ("status",),
    "data": (),
    "snapshot": ("spaces",),
}
"""The fields of each kind. `data`, `request` and each of `chunks` are JSON text."""


def error_fields(error: Sequence[Any] | None) -> dict[str, Any] | None:
    """Why a run failed, from its header."""
    return dict(zip(("type", "message", "step"), error, strict=True)) if error else None


def fields(event: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(FIELDS[event[0]], event[3:], strict=False))
