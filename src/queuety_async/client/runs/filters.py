"""The filter that lists, counts and bulk changes share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias, TypedDict

from queuety_async.core.model.selection import Selection, indexed_type
from queuety_async.definition.arguments import NAME, TEXT, check, only, run_id, timestamp
from queuety_async.definition.enums import WorkflowStatus
from queuety_async.definition.tags import Key, checked_tags

Statuses: TypeAlias = WorkflowStatus | str | Collection[WorkflowStatus | str]


class KeywordFilter(TypedDict, total=False):
    """The part of a `RunFilter` that `list_workflows` does not take by position."""

    queue: str | None
    tags: Mapping[str, Key] | None
    key_prefix: str | None
    parent: int | None
    error_type: str | None
    since: datetime | None
    until: datetime | None


class RunFilter(KeywordFilter, total=False):
    """Which runs a call is about: those that meet all that is given. `None` is the same as leaving one out.

    `status` is one or several. A run must have all the `tags`. `key_prefix` begins its idempotency key. `parent`
    is the run that started it. `error_type` is the `error.type` of a run that is failed. It was dispatched at or
    after `since`, and before `until`. All text is matched literally.
    """

    status: Statuses | None
    name: str | None


def _statuses(given: Statuses) -> tuple[str, ...]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (statuses := tuple(dict.fromkeys(WorkflowStatus(each).value for each in several))):
        raise ValueError("status is empty, which no run could match. Name at least one status, or leave it out.")
    return statuses


def _first_time_shown_as(given: datetime, label: str) -> float:
    """A status rounds its times to microseconds, and a filter must agree with what it shows."""
    seconds = timestamp(given, label, math.inf)
    earlier = (seconds - n * math.ulp(seconds) for n in (4, 3, 2, 1) if 0 < seconds < 2**32)
    return next((each for each in earlier if datetime.fromtimestamp(each, UTC) >= given), seconds)


def selection(filters: Mapping[str, Any]) -> Selection:
    """Check a `RunFilter`."""
    only(filters, RunFilter.__annotations__, "filter")
    given = {name: value for name, value in filters.items() if value is not None}
    checked: dict[str, Any] = {name: check(NAME, given[name], name) for name in given.keys() & {"name", "queue"}}
    checked |= {name: _first_time_shown_as(given[name], name) for name in given.keys() & {"since", "until"}}
    if "status" in given:
        checked["statuses"] = _statuses(given["status"])
    if given.get("key_prefix", "") != "":
        checked["key_prefix"] = check(TEXT, given["key_prefix"], "key_prefix")
    if "parent" in given:
        checked["parent"] = run_id(given["parent"])
    if "error_type" in given:
        checked["error_type"] = indexed_type(check(TEXT, given["error_type"], "error_type"))
    return Selection(tags=checked_tags(given.get("tags")), **checked)


def bulk_selection(filters: Mapping[str, Any]) -> Selection:
    """Like `selection`, but refuses what would select more than was meant."""
    checked = selection(filters)
    for name in ("tags", "key_prefix"):
        if filters.get(name) is not None and not filters[name]:
            raise ValueError(f"{name} is empty, which every run would match. Give it a value, or leave it out.")
    if checked == Selection():
        raise ValueError(f"A bulk change needs at least one filter: {', '.join(sorted(RunFilter.__annotations__))}.")
    return checked


def among(where: Selection, statuses: Iterable[str]) -> Selection:
    """Only those of the runs that have one of these statuses."""
    kept = tuple(str(each) for each in statuses if where.statuses is None or each in where.statuses)
    return dataclasses.replace(where, statuses=kept)
