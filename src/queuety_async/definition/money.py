"""Cost units that stand for money."""

from __future__ import annotations

from collections.abc import Iterable
from decimal import ROUND_CEILING, Decimal, InvalidOperation
from typing import Any

_PER_DOLLAR = 1_000_000


def _keeping(operation: Any) -> Any:
    def apply(self: Money, other: object) -> Any:
        result = operation(self, other)
        return result if result is NotImplemented else Money(result)

    return apply


class Money(int):
    """Cost units that are millionths of a dollar. A cap that is given one remembers that it counts money.

    Arithmetic with whole numbers gives money too, so that `usd(10) * seats` is not mistaken for tokens.
    """

    __add__ = __radd__ = _keeping(int.__add__)
    __mul__ = __rmul__ = _keeping(int.__mul__)
    __sub__, __floordiv__ = _keeping(int.__sub__), _keeping(int.__floordiv__)


def usd(dollars: float | Decimal | str) -> Money:
    """The cost units of so many dollars: `usd(2.5)` is 2,500,000. A fraction of a unit is rounded up."""
    try:
        return Money((Decimal(str(dollars)) * _PER_DOLLAR).to_integral_value(ROUND_CEILING))
    except (InvalidOperation, OverflowError, ValueError):
        raise ValueError(f"usd takes a number of dollars, not {dollars!r:.60}.") from None


def any_money(limits: Iterable[object]) -> bool:
    return any(isinstance(limit, Money) for limit in limits)
