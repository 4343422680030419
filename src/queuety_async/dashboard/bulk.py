"""Retrying, cancelling or deleting the runs of a search, after showing how many they are."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from queuety_async import Queuety, WorkflowStatus
from queuety_async.dashboard import actions, guard
from queuety_async.dashboard.queries import Search
from queuety_async.dashboard.rendering import address, page

_ENDED = ("completed", "failed", "cancelled")
_TRIED_OUT = 200
"""Up to this many runs, a dry run is quick enough to say exactly what would change."""


def _change(q: Queuety, request: Request, form: dict[str, str]) -> Callable[..., Awaitable[int]]:
    changes: dict[str, Callable[..., Awaitable[int]]] = {
        "retry": partial(q.retry_workflows, after_cleanup="after_cleanup" in form),
        "cancel": partial(q.cancel_workflows, cascade="cascade" in form, force="force" in form),
        "delete": partial(q.delete_workflows, cancel="cancel" in form),
    }
    return actions.chosen(request, changes)


def _search(request: Request) -> Search:
    search = Search.of(request)
    if not search.filters():
        raise ValueError("A change to many runs needs a filter. Search for them first.")
    return search


async def _affected(q: Queuety, action: str, search: Search) -> dict[WorkflowStatus, int]:
    """How many of the search's runs the action is about, by status."""
    statuses = [each for each in WorkflowStatus if search.status in (None, each)]
    if action == "retry":
        statuses = [each for each in statuses if each == "failed"]
    elif action == "cancel":
        asked = search.status or search.error_type
        statuses = [each for each in statuses if each not in _ENDED or (asked and each == "failed")]
    filters = search.filters()
    filters["status"] = statuses
    counts = await q.count_workflows(cap=2**40, **filters) if statuses else {}
    return {status: count for status, count in counts.items() if count}


async def confirm(q: Queuety, request: Request) -> Response:
    change, asked, action = _change(q, request, {"cancel": ""}), _search(request), request.path_params["action"]
    if not await guard.may_act(request):
        raise HTTPException(403, "Only an operator can change runs.")
    search = asked.model_copy()
    # So that what is dispatched while the person reads is left out.
    if newest := await q.list_workflows(limit=20, brief=True, **asked.filters()):
        search.until = max(run.created_at for run in newest) + timedelta(microseconds=1)
    counts = await _affected(q, action, asked)  # Without that time, an index alone can count them.
    total = sum(counts.values())
    changed = await change(dry_run=True, **search.filters()) if 0 < total <= _TRIED_OUT else None
    return await page(
        q, request, "bulk.html", action=action, asked=asked, search=search, counts=counts, total=total, changed=changed
    )


async def carry_out(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    change, search, action = _change(q, request, form), _search(request), request.path_params["action"]
    shown, total = actions.amount(form, "count"), sum((await _affected(q, action, search)).values())
    if total > shown:
        raise HTTPException(409, f"{total:,} runs match now, and you were shown {shown:,}. Reload to count again.")
    changed = await change(**search.filters())
    return address("/", **search.params(until=form.get("asked_until"), did=action, n=changed))
