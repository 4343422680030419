"""Values as a person reads them."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Final
from zoneinfo import ZoneInfo

from pydantic_core import to_json

STATUS_LABELS: Final = {
    "running": "Running",
    "paused": "Paused",
    "waiting_for_signal": "Awaiting signal",
    "waiting_for_workflows": "Awaiting runs",
    "waiting_for_timer": "Sleeping",
    "waiting_for_budget": "Awaiting budget",
    "completed": "Completed",
    "failed": "Failed",
    "cancelled": "Cancelled",
}

_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SPANS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))


def visible(value: object) -> object:
    """Spell out terminal escapes and direction overrides, by which text could pass for something else."""
    if type(value) is not str:
        return "" if value is None else value
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", value)


def tone(status: str) -> str:
    """The style that a status is drawn in."""
    return "waiting" if status.startswith("waiting") else str(status)


def clip(text: str, length: int = 4000) -> str:
    """The text, or both its ends: a traceback's cause is at the bottom."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}\n… {len(text) - length:,} more characters …\n{text[-(length // 2) :]}"


def pretty(value: Any, length: int = 4000) -> str:
    """JSON, on one line if that is short. Prose is shown as it would be read, without quotes and escapes."""
    if isinstance(value, str) and len(value) > 60:
        return clip(value, length)
    compact = to_json(value)
    return compact.decode() if len(compact) <= 100 else clip(to_json(value, indent=2).decode(), length)


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def dollars(units: int) -> str:
    """Exactly, as a form takes it."""
    return f"{units // 10**6}.{units % 10**6:06}".rstrip("0").rstrip(".")


def cost(units: float, in_usd: bool = False) -> str:
    """Money is shown to the cent, or below a dollar to three digits: a model's call may cost far less than a cent."""
    if not in_usd:
        return number(units)
    places = 2 if units >= 10**6 else min(6, 9 - len(str(round(units))))
    whole, fraction = f"{units / 10**6:,.{places}f}".split(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def around_runs(message: str) -> list[str]:
    """Its parts, of which every second is the id of a run that it names."""
    return re.split(r"(?<=workflow )([0-9]{1,18})(?= is )", message)


def in_zone(moment: datetime, zone: str) -> str:
    """`zone` is a schedule's: a name, or an offset."""
    found = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
    return f"{moment.astimezone(found):%a %Y-%m-%d %H:%M:%S %Z}"


def capped(count: int, cap: int) -> str:
    return f"{count:,}{'+' * (count >= cap)}"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1e3:.1f} kB" if count < 999_950 else f"{count / 1e6:,.1f} MB"


def span(value: float | timedelta | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    seconds = max(0.0, value.total_seconds() if isinstance(value, timedelta) else value)
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.00995 else 0}f} ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    whole = round(seconds)
    index = next(index for index, (length, _) in enumerate(_SPANS) if whole >= length)
    (large, unit), (small, part) = _SPANS[index : index + 2]
    return f"{whole // large}{unit}" + (f" {rest}{part}" if (rest := whole % large // small) else "")


def relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for length, unit in _SPANS:
        if abs(seconds) >= length:
            return f"{int(seconds // length)}{unit} ago" if seconds > 0 else f"in {span(round(-seconds))}"
    return "now"
