"""A PostgreSQL URL, split into what the driver needs and what may be shown."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode, urlsplit

_HOST = r"(\[[^\]]+\]|[^:,\[\]]*)(:\d{1,5})?"
_CREDENTIALS = ("user", "password", "sslpassword")
_LONGEST_NAME = 63


@dataclass(frozen=True, slots=True)
class Address:
    dsn: str = field(repr=False)
    label: str
    schema: str | None


def _parse(url: str) -> Address:
    parts = urlsplit(url)
    options = parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True)
    hosts = parts.netloc.split("@", 1)[-1]
    # With a reserved character in the password, the rest of it would be taken for a host or a name, and shown.
    shown = [hosts, parts.path, *(name for name, _ in options)]
    if "@" not in parts.netloc:
        shown += [value for name, value in options if name not in _CREDENTIALS]
    if "#" in url or "@" in "".join(shown) or not re.fullmatch(f"{_HOST}(,{_HOST})*", hosts):
        raise ValueError
    query = urlencode([option for option in options if option[0] != "schema"])
    dsn = f"postgresql://{parts.netloc}{parts.path}?{query}"
    return Address(dsn, f"PostgreSQL database {hosts + parts.path!r}", dict(options).get("schema"))


def parse(url: str) -> Address:
    """No error repeats any of the URL, not even as its context."""
    try:
        address = _parse(url)
    except ValueError:
        address = None
    if address is None:
        raise ValueError(
            "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database?schema=name, "
            "and percent-encode the password with urllib.parse.quote(password, safe='')."
        )
    schema = address.schema
    if schema is not None and not (0 < len(schema.encode()) <= _LONGEST_NAME and schema.isprintable()):
        raise ValueError(f"The schema in a PostgreSQL URL must be a name of 1 to {_LONGEST_NAME} bytes.")
    return address
