"""The kinds of argument the public API takes, each checked in one place."""

from __future__ import annotations

import reprlib
from collections.abc import Awaitable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from queuety_async.values import Capacity, explain, raised_by

T = TypeVar("T")

Duration: TypeAlias = float | timedelta
"""A length of time: seconds, or a `timedelta`."""
Backoff: TypeAlias = Literal["exponential", "linear"] | Duration | Sequence[Duration]

LARGEST = 2**63 - 1
CENTURY = 100 * 366 * 86400


def _to_seconds(value: object) -> object:
    if not isinstance(value, timedelta | int | float):
        raise ValueError("Input should be seconds or a timedelta")
    return value.total_seconds() if isinstance(value, timedelta) else value


def _printable(text: str) -> str:
    # Names become parts of index keys, which control characters delimit.
    if any(character < " " for character in text) or not text.strip():
        raise ValueError("it must not be blank or hold control characters")
    return text


Text = Annotated[str, Field(strict=True, min_length=1), AfterValidator(_printable)]
Name = Annotated[str, Field(strict=True, min_length=1, max_length=512), AfterValidator(_printable)]
Count = Annotated[int, Field(strict=True, ge=1, le=LARGEST)]
Units = Annotated[int, Field(strict=True, ge=0, le=LARGEST)]
Seconds = Annotated[float, Field(strict=True, ge=0, le=CENTURY), BeforeValidator(_to_seconds)]
Period = Annotated[float, Field(strict=True, gt=0, le=CENTURY), BeforeValidator(_to_seconds)]
Delays = Literal["exponential", "linear"] | Seconds | Annotated[tuple[Seconds, ...], Field(min_length=1)]

_LAZY = ConfigDict(defer_build=True)
TEXT: TypeAdapter[str] = TypeAdapter(Text, config=_LAZY)
NAME: TypeAdapter[str] = TypeAdapter(Name, config=_LAZY)
COUNT: TypeAdapter[int] = TypeAdapter(Count, config=_LAZY)
UNITS: TypeAdapter[int] = TypeAdapter(Units, config=_LAZY)
SECONDS: TypeAdapter[float] = TypeAdapter(Seconds, config=_LAZY)
PERIOD: TypeAdapter[float] = TypeAdapter(Period, config=_LAZY)


def only(options: Iterable[str], known: Collection[str], label: str) -> None:
    """Refuse a keyword that `**options` would otherwise let through."""
    for name in options:
        if name not in known:
            raise TypeError(f"Unknown {label} {name!r}. Use one of: {', '.join(known)}.")


def check(kind: TypeAdapter[T], value: object, label: str) -> T:
    """Return the normalised argument, or raise a `ValueError` that names it."""
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        raise ValueError(f"Invalid {label} {reprlib.repr(value)}: {explain(error)}.") from None


def check_key(key: object, label: str, capacity: Capacity) -> str:
    """Check a key or name given at run time."""
    text = check(TEXT, key, label)
    if len(text) > capacity.key_length:
        raise ValueError(
            f"The {label} has {len(text)} characters; the limit is {capacity.key_length} {raised_by('key_length')}."
        )
    return text


def build(model: type[T], label: str, /, **fields: Any) -> T:
    """Construct a pydantic model from a call's arguments, or raise a `ValueError` that names the call."""
    try:
        return model(**fields)
    except ValidationError as error:
        raise ValueError(f"Invalid {label}: {explain(error)}.") from None


def timestamp(value: object, label: str, now: float) -> float:
    """Check a point in time. One before 1970 becomes 1970, so that every platform can show it."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError(f"{label} must be a datetime with a time zone, not {value!r}.")
    if (seconds := value.timestamp()) > now + CENTURY:
        raise ValueError(f"{label} must be at most 100 years ahead, not {value.isoformat()}.")
    return max(seconds, 0.0)


def run_id(value: object) -> int:
    """Check a workflow id. One too large for any database becomes 0, which no run has either."""
    if isinstance(value, bool) or not isinstance(value, int):
        hint = " Await the call that returns the id." if isinstance(value, Awaitable) else ""
        raise TypeError(f"A workflow id is an int, not {type(value).__name__}.{hint}")
    return int(value) if abs(value) <= LARGEST else 0


def optional_seconds(value: Duration | None, label: str) -> float | None:
    return None if value is None else check(SECONDS, value, label)


def total_seconds(seconds: Duration, minutes: float, hours: float, days: float) -> float:
    parts = {"seconds": (seconds, 1), "minutes": (minutes, 60), "hours": (hours, 3600), "days": (days, 86400)}
    return sum(check(SECONDS, amount, label) * size for label, (amount, size) in parts.items())
