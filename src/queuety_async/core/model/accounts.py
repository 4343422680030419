"""Accounts: the one arithmetic behind every limit on what is spent or held, whoever owns it."""

from __future__ import annotations

import math
from typing import Final, Literal

from msgspec import Struct

NEVER: Final = 1e18

_BUCKETS = 100
"""A window remembers spending in at most this many groups, each dated by its latest."""


class Account(Struct, array_like=True, eq=False, gc=False):
    """That of a run or a tree. Units are reserved before they are used, and then charged or released."""

    limit: int | None = None
    spent: int = 0
    held: int = 0
    declared: int = 0
    """How much of `held` is the declared cost of running calls."""
    pinned: int = 0
    """How much of `held` cannot come back before some waiter is served."""
    money: bool = False
    """Its limit was given in `usd`."""
    awaited: bool = False
    """Calls wait for holds in it to end. See `spending.funds`."""

    def spent_at(self, now: float) -> int:
        return self.spent

    def left(self, now: float) -> float:
        return math.inf if self.limit is None else self.limit - self.spent_at(now)

    def room(self, now: float) -> float:
        return self.left(now) - self.held

    def reserve(self, units: int) -> None:
        self.held += units

    def release(self, units: int) -> None:
        self.held -= units

    def charge(self, units: int, now: float) -> None:
        self.spent += units


class Spend(Struct, array_like=True, gc=False):
    counts_until: float
    units: int


class Asking(Struct, array_like=True, gc=False):
    """A reservation that waits."""

    most_held: int | None
    """It fits once no more than this is held in the budget. `None` if it waits for another budget."""
    pinned: int


class Trial(Struct, array_like=True, gc=False):
    """The calls of a handler whose cost is not known yet."""

    next_at: float
    running: int


class SharedAccount(Account, array_like=False, omit_defaults=True):
    """That of a queue, group or handler. A concurrency limit only holds, and a rate limit only spends."""

    period: float | None = None
    """How long spending counts."""
    window: list[Spend] = []
    waiting: dict[str, int] = {}
    """What each of the holders that have waited for something holds."""
    asking: dict[str, Asking] | None = None
    """In a budget's gate, once a reservation has waited there."""
    usual: dict[str, int] = {}
    """In a budget's forecast, what each handler's recent calls charged."""
    trials: dict[str, Trial] = {}

    def spent_at(self, now: float) -> int:
        return sum(each.units for each in self.window if each.counts_until > now)

    def charge(self, units: int, now: float) -> None:
        assert self.period
        until, grain = now + self.period, self.period / _BUCKETS
        window = self.window = [each for each in self.window if each.counts_until > now]
        if window and math.floor(window[-1].counts_until / grain) >= math.floor(until / grain):
            window[-1] = Spend(max(until, window[-1].counts_until), window[-1].units + units)
        else:
            window.append(Spend(until, units))

    def time_to_shed(self, excess: float, now: float) -> float | None:
        """When this much will have left the window, or `None` if there is no excess."""
        if excess <= 0:
            return None
        for each in self.window:
            if each.counts_until > now and (excess := excess - each.units) <= 0:
                return each.counts_until
        return NEVER


class Terms(Struct, frozen=True, omit_defaults=True):
    """What `budgets.set` was given."""

    units: int
    per: Literal["hour", "day", "week", "month"] | None = None
    timezone: str = "UTC"
    waits: bool = False
    money: bool = False


class NamedAccount(Account, array_like=False, omit_defaults=True):
    """That of a named budget. Its figures are those of the present period."""

    own: Terms | None = None
    """Unless it takes them from a pattern."""
    terms: Terms | None = None
    """Those in force when it was last used. With none it is no budget, and only keeps count of what is held."""
    added: int = 0
    period: int = 0
    """Rises with each new period."""
    began: float = 0.0
    ends: float | None = None
    alerted: int = 0
    """1 once it has been reported low, and 2 empty."""
    before: tuple[int, int] = (0, 0)
    """What was spent and added in the last period."""
    lines: list[int] = []
    """The sizes of the calls that may be waiting at it."""
    crowded: bool = False
    """One of those would fit but for what others hold."""


class Hold(Struct, array_like=True, gc=False):
    """Units that a task has set aside. What is spent of them belongs to the time and the periods that they are from."""

    units: int
    at: float
    periods: list[int]
    """Of each of the run's named budgets."""
