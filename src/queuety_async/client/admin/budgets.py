"""`q.budgets`: named budgets, such as one for each tenant, and `q.usage`: what has been spent."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from datetime import date, datetime, tzinfo
from typing import Any, Literal, get_args

from queuety_async.client.binding import Area, in_any_handler
from queuety_async.client.model import Model, moment
from queuety_async.core.calendar import zones
from queuety_async.core.commands import funding
from queuety_async.core.model.accounts import NamedAccount, Terms
from queuety_async.core.model.records import BUDGET, Policy
from queuety_async.core.spending import named
from queuety_async.core.spending.usage import FIGURES, QUARTER_HOUR
from queuety_async.definition.arguments import COUNT, NAME, UNITS, check, check_key
from queuety_async.definition.money import Money
from queuety_async.definition.tags import Key, as_text
from queuety_async.runtime.engine import Engine
from queuety_async.store.queries import pages
from queuety_async.store.queries import usage as queries

Per = Literal["hour", "day", "week", "month"]
OnEmpty = Literal["fail", "wait"]
Grouping = Literal["day", "budget", "model", "workflow"]


class BudgetInfo(Model):
    """A named budget in its present period, or a pattern."""

    name: str
    limit: int
    """With what has been added."""
    spent: int
    reserved: int
    """Set aside for calls that are running."""
    remaining: int
    resets_at: datetime | None
    per: Per | None
    timezone: str
    on_empty: OnEmpty
    in_usd: bool


class Usage(Model):
    """What was spent. The fields that were not grouped by are `None`, as is a budget or model that there was not."""

    day: date | None = None
    budget: str | None = None
    model: str | None = None
    workflow: str | None = None
    cost_units: int
    """The sum of the next three."""
    metered: int
    """What handlers charged."""
    estimated: int
    """Reservations that were forfeited, and charges that said they were estimates."""
    declared: int
    """The `cost_units` of calls that succeeded."""
    input_tokens: int
    output_tokens: int
    requests: int
    """Charges that named a model."""


def _choice(value: object, choices: Any, label: str) -> None:
    if value not in get_args(choices):
        raise ValueError(f"Invalid {label} {value!r}: use one of {', '.join(map(repr, get_args(choices)))}.")


def _info(name: str, stored: NamedAccount | None, policy: Policy, now: float) -> BudgetInfo | None:
    if (terms := policy.patterns.get(name) if "*" in name else named.terms_of(name, stored, policy)) is None:
        return None
    account = named.bring_up_to_date(stored or NamedAccount(), terms, now)
    return BudgetInfo(
        name=name,
        limit=account.limit or 0,
        spent=account.spent,
        reserved=account.held,
        remaining=max(0, int(account.room(now))),
        resets_at=moment(account.ends),
        per=terms.per,
        timezone=terms.timezone,
        on_empty="wait" if terms.waits else "fail",
        in_usd=terms.money,
    )


class Budgets(Area):
    """Each change is on disk on return, and binds every process from then on."""

    @in_any_handler
    async def set(
        self,
        name: str,
        units: int,
        *,
        per: Per | None = None,
        timezone: str | tzinfo = "UTC",
        on_empty: OnEmpty = "fail",
    ) -> None:
        """Allow this many cost units `per` calendar period, or with none in all. What was spent or added stays.

        A name with `*`, such as `"tenant:*"`, gives each matching name a budget of its own, unless that name has been
        set. With `on_empty="wait"`, a run that it cannot pay for waits for the next period or a top-up.
        """
        _choice(on_empty, OnEmpty, "on_empty")
        if per is not None:
            _choice(per, Per, "per")
        terms = Terms(
            check(UNITS, units, "units"), per, zones.name_of(timezone), on_empty == "wait", isinstance(units, Money)
        )
        await self._change(name, terms)

    @in_any_handler
    async def remove(self, name: str) -> bool:
        """Remove a budget or a pattern, and return whether it had been set.

        Runs that draw on the name fall back on a pattern that matches it, and are otherwise no longer bound by it.
        """
        return await self._change(name, None)

    async def _change(self, name: str, terms: Terms | None) -> bool:
        engine = self._engine
        existed = await engine.writer.call(None, funding.set_terms, check(NAME, name, "budget name"), terms)
        for page in pages(await queries.closed_budgets(engine.reader.fetch) if "*" in name else ()):
            await engine.writer.call(None, funding.reconsider, page)
        return existed

    @in_any_handler
    async def add(self, name: str, units: int, *, idempotency_key: Key | None = None) -> None:
        """Top up a prepaid budget for good, or another for its present period. A repeated key adds nothing."""
        if "*" in check(NAME, name, "budget name"):
            raise ValueError(f"{name!r} is a pattern. Add to one of the budgets that it gives, or set it anew.")
        engine = self._engine
        key = (
            None
            if idempotency_key is None
            else check_key(as_text(idempotency_key), "idempotency key", engine.settings.capacity)
        )
        await engine.writer.call(None, funding.add, name, check(COUNT, units, "units"), key, isinstance(units, Money))

    @in_any_handler
    async def get(self, name: str) -> BudgetInfo | None:
        """The budget, or `None` if it has not been set and matches no pattern."""
        reader, key = self._engine.reader, BUDGET.name + check(NAME, name, "budget name")
        return _info(
            name, (await reader.records([key]))[key].value, await reader.policy(), self._engine.settings.clock()
        )

    @in_any_handler
    async def list(self, prefix: str = "", *, limit: int | None = None) -> builtins.list[BudgetInfo]:
        """By name, the patterns, the budgets that have been set, and those from a pattern that have been used."""
        reader, now = self._engine.reader, self._engine.settings.clock()
        policy, most = await reader.policy(), None if limit is None else check(COUNT, limit, "limit")
        found: builtins.list[BudgetInfo] = []
        async for page in reader.record_pages(BUDGET, prefix):
            found += filter(
                None, (_info(each.name.removeprefix(BUDGET.name), each.value, policy, now) for each in page)
            )
            if most and len(found) >= most:
                break
        found += filter(None, (_info(name, None, policy, now) for name in policy.patterns if name.startswith(prefix)))
        return sorted(found, key=lambda info: info.name)[:most]


def _seconds(value: date | datetime | None, zone: tzinfo, otherwise: float) -> float:
    if isinstance(value, datetime) and value.tzinfo is None:
        raise ValueError("since and until are dates, or datetimes with a time zone.")
    if value is None or isinstance(value, datetime):
        return value.timestamp() if value else otherwise
    return datetime(value.year, value.month, value.day, tzinfo=zone).timestamp()


async def usage(
    engine: Engine,
    *,
    budget: str | None = None,
    since: date | datetime | None = None,
    until: date | datetime | None = None,
    by: Sequence[Grouping] | Grouping = (),
    timezone: str | tzinfo = "UTC",
) -> list[Usage]:
    """What was spent from `since` up to but not including `until`, in all or under one budget, in rows grouped `by`.

    It is exact, and outlives the runs. Spend is dated to the quarter hour in which it was reserved, so a time in the
    middle of one takes in all of that. Dates and days are those of `timezone`.
    """
    groups = [*dict.fromkeys([by] if isinstance(by, str) else by)]
    for group in groups:
        _choice(group, Grouping, "by")
    zone = zones.load(zones.name_of(timezone))
    first, last = (
        int(_seconds(since, zone, 0) // QUARTER_HOUR),
        math.ceil(_seconds(until, zone, 1e12) / QUARTER_HOUR) - 1,
    )
    columns = ["quarter" if group == "day" else group for group in groups]
    totals: dict[tuple[Any, ...], list[int]] = {} if groups else {(): [0] * len(FIGURES)}
    name = None if budget is None else check(NAME, budget, "budget name")
    for row in map(tuple, await queries.sums(engine.reader.fetch, name, first, last, columns)):
        key = tuple(
            datetime.fromtimestamp(value * QUARTER_HOUR, zone).date() if group == "day" else value
            for group, value in zip(groups, row, strict=False)
        )
        before = totals.get(key) or [0] * len(FIGURES)
        totals[key] = [total + int(figure or 0) for total, figure in zip(before, row[len(groups) :], strict=True)]
    names = [*groups, *FIGURES, "cost_units"]
    rows = ([*(value or None for value in key), *figures, sum(figures[:3])] for key, figures in sorted(totals.items()))
    return [Usage.model_validate(dict(zip(names, row, strict=True))) for row in rows]
