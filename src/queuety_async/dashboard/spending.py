"""Named budgets, and what has been spent by day, budget, model and workflow."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from queuety_async import Queuety, Usage
from queuety_async.dashboard import actions, charts
from queuety_async.dashboard.queries import SpendingQuery, Unit
from queuety_async.dashboard.rendering import address, page

BUDGETS_A_PAGE = 50
_SHARES = 10


@dataclass(slots=True)
class Share:
    name: str | None
    cost_units: int
    in_usd: bool
    requests: int = 0
    tokens: int = 0


async def units_in_use(q: Queuety) -> set[bool]:
    """Whether the budgets count money. The ledger does not say what its units are, so they stand in for it."""
    return {budget.in_usd for budget in await q.budgets.list(limit=BUDGETS_A_PAGE)}


def shown_in_usd(chosen: Unit | None, in_use: set[bool]) -> bool:
    return chosen == "usd" if chosen else in_use == {True}


def _shares(rows: list[Usage], field: str, in_usd: bool) -> list[Share]:
    shares: dict[str | None, Share] = {}
    for row in rows:
        name = getattr(row, field)
        share = shares.get(name) or shares.setdefault(name, Share(name, 0, in_usd))
        share.cost_units += row.cost_units
        share.requests += row.requests
        share.tokens += row.input_tokens + row.output_tokens
    return heapq.nlargest(_SHARES, shares.values(), key=lambda share: share.cost_units)


async def overview(q: Queuety, request: Request) -> Response:
    query = SpendingQuery.of(request)
    chosen = await q.budgets.get(query.budget) if query.budget else None
    in_use = {chosen.in_usd} if chosen else await units_in_use(q)
    in_usd = shown_in_usd(query.unit, in_use)
    days = [datetime.now(UTC).date() - timedelta(days=back) for back in reversed(range(query.days))]
    usage = partial(q.usage, budget=query.budget, since=days[0])
    daily, detailed = await usage(by="day"), await usage(by=("model", "workflow"))
    shares = {field: _shares(detailed, field, in_usd) for field in ("model", "workflow")}
    if not query.budget:
        shares = {"budget": _shares(await usage(by="budget"), "budget", in_usd)} | shares
        for share in shares["budget"]:
            if share.name and not query.unit and (budget := await q.budgets.get(share.name)):
                share.in_usd = budget.in_usd
    listed = [] if query.budget else await q.budgets.list(query.prefix, limit=BUDGETS_A_PAGE + 1)
    return await page(
        q,
        request,
        "spending.html",
        query=query,
        chosen=chosen,
        budgets=listed[:BUDGETS_A_PAGE],
        more=len(listed) > BUDGETS_A_PAGE,
        in_usd=in_usd,
        mixed=len(in_use) > 1,
        daily=daily,
        chart=charts.of_days(days, daily, in_usd),
        shares=shares,
    )


async def on_budget(q: Queuety, request: Request, form: dict[str, str], key: str | None) -> str:
    is_top_up = actions.chosen(request, {"set": False, "add": True})
    name, units = actions.required(form, "name"), actions.amount(form, "amount", in_usd=form.get("unit") == "usd")
    if is_top_up:
        await q.budgets.add(name, units, idempotency_key=key)
    else:
        terms: dict[str, Any] = {each: form[each] for each in form.keys() & {"per", "timezone", "on_empty"}}
        await q.budgets.set(name, units, **terms)
    return address("/spending", budget=name, did=request.path_params["action"])
