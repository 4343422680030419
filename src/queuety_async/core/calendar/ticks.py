"""When a schedule falls due. Times are seconds since the epoch, so that a repeated hour is never ambiguous."""

from __future__ import annotations

import math
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from queuety_async.core.calendar import crontab


def _match_after(expression: str, zone: tzinfo, time: float) -> float:
    from cronsim import CronSim, CronSimError  # Here, so that only programs with a cron schedule pay for it.

    try:
        # Started inside a repeated hour, cronsim begins with a match from the first pass through it.
        matches = (match.timestamp() for match in CronSim(expression, datetime.fromtimestamp(math.floor(time), zone)))
        return next(match for match in matches if match > time)
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None
    except StopIteration:
        raise ValueError("no date matches it") from None


class Cron(NamedTuple):
    expression: str
    zone: tzinfo

    def after(self, time: float) -> float:
        """The first tick later than `time`."""
        fields = crontab.fields(self.expression)
        if len(fields) != 6:
            return _match_after(" ".join(fields), self.zone, time)
        # cronsim allows for clock changes only without a seconds field, so the minute is found on its own.
        minute = time - 60
        while True:
            minute = _match_after(" ".join(fields[1:]), self.zone, minute)
            tick = _match_after(f"{fields[0]} * * * * *", UTC, max(time, minute - 1))
            if tick < minute + 60:
                return tick

    def latest(self, first: float, now: float, most: int) -> list[float]:
        """The last `most` ticks from the tick `first` up to `now`, oldest first."""
        ticks: list[float] = []
        while len(ticks) < most and now >= first:
            # Bisection, because years of downtime may hold millions of ticks.
            low, high = first, math.floor(now)
            while (following := self.after(low)) <= high:
                middle = (following + high) // 2
                if (beyond := self.after(middle)) <= high:
                    low = beyond
                else:
                    low, high = following, math.floor(middle)
            ticks.append(low)
            now = low - 1
        return ticks[::-1]


class Interval(NamedTuple):
    """Ticks are counted from `start`, so a late one does not delay those after it."""

    seconds: float
    start: float

    def _count(self, time: float) -> int:
        count = round((time - self.start) / self.seconds)
        return count - (self._tick(count) > time)

    def _tick(self, count: int) -> float:
        return self.start + count * self.seconds

    def after(self, time: float) -> float:
        return self._tick(self._count(time) + 1)

    def latest(self, first: float, now: float, most: int) -> list[float]:
        last = self._count(now)
        return [self._tick(count) for count in range(max(self._count(first), last + 1 - most), last + 1)]
