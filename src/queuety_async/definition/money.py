"""Cost units that stand for money."""

from __future__ import annotations

from collections.abc import Iterable
from decimal import ROUND_CEILING, Decimal, InvalidOperation

_PER_DOLLAR = 1_000_000


class Money(int):
    """Cost units that are millionths of a dollar. A cap that is given one remembers that it counts money."""


def usd(dollars: float | Decimal | str) -> Money:
    """The cost units of so many dollars: `usd(2.5)` is 2,500,000. A fraction of a unit is rounded up."""
    try:
        return Money((Decimal(str(dollars)) * _PER_DOLLAR).to_integral_value(ROUND_CEILING))
    except (InvalidOperation, OverflowError, ValueError):
        raise ValueError(f"usd takes a number of dollars, not {dollars!r:.60}.") from None


def any_money(limits: Iterable[object]) -> bool:
    return any(isinstance(limit, Money) for limit in limits)
