"""Keeping a time's named zone, for which ISO 8601 has no place.

The name is spelled in binary, in tabs and spaces after the string's closing quote. To every JSON reader that is
white space, so webhooks and streams carry the plain ISO string. No other stored JSON holds a raw tab.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_TO_SPACE, _TO_BITS = bytes.maketrans(b"10", b"\t "), bytes.maketrans(b"\t ", b"10")
_TAG = "~" + secrets.token_hex(16)
_TAGGED = re.compile(_TAG.encode() + rb'([^"]+)"')
_TIME = re.compile(rb'"((?:[\d-]{10}T)?\d\d:\d\d:\d\d)(\.\d+)?([\d:+Z-]*)"(\t[\t ]*)?')


class Zoned(str):
    """An ISO string that remembers its zone, so that a step which only passes it on does not lose that."""

    zone: str

    def tagged(self) -> str:
        """What a JSON encoder is given in its place. `spell` finishes the work."""
        return f"{self}{_TAG}{self.zone}"

    def moment(self) -> datetime | time:
        try:
            zone = ZoneInfo(self.zone)
        except ZoneInfoNotFoundError:
            raise ValueError(f"the time zone {self.zone!r} is unknown here; upgrade tzdata") from None
        if "T" not in self:
            return time.fromisoformat(self).replace(tzinfo=zone)
        fixed = datetime.fromisoformat(self)
        for fold in (0, 1):  # Converting would move a time that the clocks skip.
            if (local := fixed.replace(tzinfo=zone, fold=fold)).utcoffset() == fixed.utcoffset():
                return local
        return fixed.astimezone(zone)


def _zoned(text: str, zone: str) -> Zoned:
    zoned = Zoned(text)
    zoned.zone = zone
    return zoned


def with_zone(text: str, moment: datetime | time) -> str:
    """The text with the moment's zone, if that has a name and a serializer has not made the text something else."""
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)  # The second is pytz's.
    if isinstance(name, str) and _TIME.fullmatch(b'"%b"' % text.encode()):
        with contextlib.suppress(ValueError):
            if (datetime if isinstance(moment, datetime) else time).fromisoformat(
                text
            ).utcoffset() == moment.utcoffset():
                return _zoned(text, name)
    return text


def spell(encoded: bytes) -> bytes:
    """Turn the tags in freshly encoded JSON into white space."""
    return _TAGGED.sub(lambda tag: b'"' + f"{int.from_bytes(tag[1]):b}".encode().translate(_TO_SPACE), encoded)


def read(encoded: bytes) -> tuple[bytes, dict[str, Zoned]]:
    """JSON to parse, and what each of its zoned strings stands for."""
    found: dict[str, Zoned] = {}
    spellings: dict[bytes, dict[bytes | None, int]] = {}

    def note(match: re.Match[bytes]) -> bytes:
        clock, fraction, offset, space = match.groups(b"")
        text = clock + fraction + offset
        if not space:
            return match[0]
        # One string may occur with several zones, or also with none. Idle zeros tell those apart.
        zones = spellings.setdefault(text, {None: 0} if text in bare else {})
        zeros = zones.setdefault(space, len(zones))
        unique = clock + (fraction or b".") + b"0" * zeros + offset if zeros else text
        number = int(space.translate(_TO_BITS), 2)
        found[unique.decode()] = _zoned(text.decode(), number.to_bytes((number.bit_length() + 7) // 8).decode())
        return b'"%b"' % unique

    bare = {clock + fraction + offset for clock, fraction, offset, space in _TIME.findall(encoded) if not space}
    return _TIME.sub(note, encoded), found


def restore(value: Any, found: dict[str, Zoned]) -> Any:
    """Put what `read` found into the parsed JSON."""
    if type(value) is str:
        return found.get(value, value)
    if type(value) is list:
        return [restore(member, found) for member in value]
    if type(value) is dict:
        return {found.get(key, key): restore(member, found) for key, member in value.items()}
    return value
