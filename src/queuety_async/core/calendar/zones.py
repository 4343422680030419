"""Time zones, which are stored as an IANA name or as a fixed offset such as `+02:00`."""

from __future__ import annotations

import functools
import os
import re
from datetime import datetime, timedelta, timezone, tzinfo
from importlib import resources
from zoneinfo import ZoneInfo

_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):?([0-5]\d)?")
_PYTHON_OFFSET = re.compile(r"UTC[+-]\d\d:\d\d")
_HINT = "Give an IANA name such as 'Europe/Berlin'"


def load(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        length = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-length if offset[1] == "-" else length)
    return ZoneInfo(name)


@functools.cache
def _spellings() -> dict[str, str]:
    names = resources.files("tzdata").joinpath("zones").read_text().split()
    return {name.lower(): name for name in names} | {"z": "UTC"}


def _name_of_object(zone: tzinfo) -> str:
    # zoneinfo has `key`, pytz has `zone`, and dateutil has only the file that it read.
    for attribute in ("key", "zone", "_filename"):
        if isinstance(name := getattr(zone, attribute, None), str):
            return (os.path.realpath(name) if name == "/etc/localtime" else name).rpartition("zoneinfo/")[2]
    offset = zone.utcoffset(None)
    if offset is None or offset % timedelta(minutes=1):
        raise ValueError(f"The timezone {zone!r} has no name that another machine could look up. {_HINT}.")
    return datetime(2000, 1, 1, tzinfo=timezone(offset)).isoformat()[-6:] if offset else "UTC"


def name_of(zone: object, *, posix: bool = False) -> str:
    """The name to store. With `posix` the text is a `TZ` variable, in which `UTC+02:00` lies west of Greenwich."""
    if isinstance(zone, tzinfo):
        zone = _name_of_object(zone)
    if not isinstance(zone, str):
        raise ValueError(f"Invalid timezone {zone!r}. {_HINT}, or a tzinfo.")
    name = zone.strip().removeprefix(":")
    if name.lower() in ("local", "localtime"):
        raise ValueError(f"The timezone {zone!r} may differ from one worker to the next. {_HINT}.")
    if name.lower() in _spellings():
        return _spellings()[name.lower()]
    if _PYTHON_OFFSET.fullmatch(name) and not posix:
        name = name.removeprefix("UTC")
    if re.match(r"(UTC|GMT)[+-]", name, re.IGNORECASE):
        raise ValueError(f"The timezone {zone!r} is read as east by some and west by others. {_HINT}, or '+02:00'.")
    try:
        found = load(name)
    except (KeyError, OSError, ValueError):
        raise ValueError(f"Unknown timezone {zone!r}. {_HINT}.") from None
    return _name_of_object(found)
