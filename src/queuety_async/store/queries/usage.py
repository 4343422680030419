"""Reading the ledger of usage, and the named budgets that calls wait at."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from queuety_async.core.spending.usage import FIGURES
from queuety_async.store.interface import Fetch, Row

_SUMS = ", ".join(f"sum({figure})" for figure in FIGURES)


async def sums(fetch: Fetch, budget: str | None, first: int, last: int, columns: Sequence[str]) -> Sequence[Row]:
    """For the quarter hours from `first` to `last`: the `columns`, and then the figures summed for each."""
    parameters: list[Any] = [first, last, *filter(None, [budget])]
    scope = "AND budget = $3" if budget else "" if "budget" in columns else "AND counted = 1"
    grouping = f"GROUP BY {', '.join(columns)}" if columns else ""
    selected = ", ".join([*columns, _SUMS])
    return await fetch(
        f"SELECT {selected} FROM queuety_usage WHERE quarter BETWEEN $1 AND $2 {scope} {grouping}", *parameters
    )


async def closed_budgets(fetch: Fetch) -> list[str]:
    sql = "SELECT name FROM queuety_records WHERE closed_until IS NOT NULL AND name LIKE 'budget-line:%'"
    return sorted({row[0].split(":", 2)[2] for row in await fetch(sql)})
