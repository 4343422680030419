"""The ways in which people write a cron expression, brought to the one that cronsim reads."""

from __future__ import annotations

import functools
import re

_NICKNAMES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_FIELDS = (
    (range(60), ""),
    (range(60), ""),
    (range(24), ""),
    (range(1, 32), ""),
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)
_ZONE = re.compile(r"""(?:CRON_)?TZ ?= ?(["']?)(\S+?)\1 (.*)""", re.IGNORECASE)


def split_zone(text: str) -> tuple[str | None, str]:
    """The zone of a `CRON_TZ=` or `TZ=` prefix, and the expression without it or a comment."""
    text = " ".join(re.sub(r"(?m)(^|\s)#.*", "", text).split())
    found = _ZONE.fullmatch(text)
    return (found[2], found[3]) if found else (None, text)


def _term(term: str, values: range, names: str) -> str:
    def number(word: re.Match[str]) -> str:
        for value, name in zip(values, names.split(), strict=False):
            if name.startswith(word[0]):
                return str(value)
            if word[0] == name[:3] + "L":
                return f"{value}L"
        return "L" if word[0] == "LAST" else word[0]

    term = re.sub("[A-Z]{3,}", number, term)
    span = re.fullmatch(r"(\d+)-(\d+)(?:/([1-9]\d*))?", term)
    if span and int(span[2]) in values and int(span[2]) < int(span[1]) <= values[-1] + (names == _WEEKDAYS):
        # It wraps round, as in FRI-MON or 22-2.
        members = [*range(int(span[1]), values.stop), *range(values.start, int(span[2]) + 1)]
        return ",".join(map(str, members[:: int(span[3] or 1)]))
    return term


@functools.lru_cache(maxsize=1024)
def fields(expression: str) -> tuple[str, ...]:
    """Five fields, or six with the second first. Raises `ValueError` for what has no one meaning."""
    expression = expression.upper()
    if expression.startswith("@") and expression not in _NICKNAMES:
        raise ValueError(f"the nicknames are {', '.join(_NICKNAMES).lower()}; for an interval, give every=")
    if "~" in expression:
        raise ValueError("~ asks for a random time, so choose one")
    given = _NICKNAMES.get(expression, expression).split()
    if len(given) not in (5, 6):
        raise ValueError("wrong number of fields")
    return tuple(
        "*" if field == "?" else ",".join(_term(term, *kind) for term in field.split(","))
        for field, kind in zip(given, _FIELDS[-len(given) :], strict=True)
    )
