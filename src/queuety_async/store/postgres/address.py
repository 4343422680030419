"""A PostgreSQL URL, split into what the driver needs and what may be shown."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlencode, urlsplit

from queuety_async.store.interface import PATIENCE
from queuety_async.store.postgres import tls

_HOST = r"(\[[^\]]+\]|[^:,\[\]]*)(:\d{1,5})?"
_CREDENTIALS = ("user", "password", "sslpassword")
_LONGEST_NAME = 63
_SYNONYMS = {
    "currentSchema": "schema",
    "ApplicationName": "application_name",
    "fallback_application_name": "application_name",
    "connectTimeout": "connect_timeout",
    "timeout": "connect_timeout",
    "channelBinding": "channel_binding",
    "database": "dbname",
}
_FOR_OTHER_CLIENTS = re.compile(
    r"pgbouncer|supa|pool_\w+|connection_limit|(prepared_)?statement_cache_size|prepare_?[tT]hreshold|async_fallback"
    r"|max_cached_statement_lifetime|max_cacheable_statement_size|(command|socket|tcp_user)_timeout|keepalives\w*"
    r"|load_balance_hosts|client_encoding|uselibpqcompat"
)
"""These tune pools, caches, encodings and the search for dead connections, all of which the store sees to itself."""


@dataclass(frozen=True, slots=True)
class Address:
    base: str = field(repr=False)
    options: Mapping[str, str] = field(repr=False)
    """The driver sends those that it does not know to the server, which refuses any that is not a setting."""
    label: str
    schema: str | None
    connect_timeout: float
    strict_for: str | None
    """The option that asks for more of TLS than `sslmode` did."""

    def arguments(self) -> dict[str, Any]:
        """For `asyncpg.connect`."""
        options = dict(self.options)
        more = tls.locate(options)
        return {"dsn": f"{self.base}?{urlencode(options)}", **more}


def _split(url: str) -> tuple[SplitResult, list[tuple[str, str]]]:
    parts = urlsplit(url)
    options = parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True)
    hosts = parts.netloc.split("@", 1)[-1]
    # With a reserved character in the password, the rest of it would be taken for a host or a name, and shown.
    shown = [hosts, parts.path, *(name for name, _ in options)]
    if "@" not in parts.netloc:
        shown += [value for name, value in options if name not in _CREDENTIALS]
    if "#" in url or "@" in "".join(shown) or not re.fullmatch(f"{_HOST}(,{_HOST})*", hosts):
        raise ValueError
    return parts, options


def _options(parts: SplitResult, pairs: list[tuple[str, str]]) -> dict[str, str]:
    options: dict[str, str] = {}
    for given, value in pairs:
        name = _SYNONYMS.get(given, given)
        if _FOR_OTHER_CLIENTS.fullmatch(name) or not (value or name == "schema"):
            continue
        if name in ("hostaddr", "replication"):
            raise ValueError(f"The PostgreSQL URL's option {name} is not supported. Remove it.")
        if name == "host" and name in options:  # SQLAlchemy's way to list several.
            options[name] += f",{value}"
        elif options.setdefault(name, value) != value and name != "application_name":
            raise ValueError(f"The PostgreSQL URL gives {name} two values. Remove one.")
    # Of two, other clients take the option and the driver does not.
    for name, first in {"host": parts.hostname, "user": parts.username, "dbname": parts.path[1:]}.items():
        if first and options.get(name, unquote(first)) != unquote(first):
            raise ValueError(f"The PostgreSQL URL gives {name} two values, before and after the '?'. Remove one.")
    return options


def parse(url: str) -> Address:
    """No error repeats any of the URL, not even as its context."""
    try:
        split = _split(url)
    except ValueError:
        split = None
    if split is None:
        raise ValueError(
            "The PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database?schema=name, "
            "and percent-encode the password with urllib.parse.quote(password, safe='')."
        )
    parts, options = split[0], _options(*split)
    schema = options.pop("schema", None)
    if schema is not None and not (0 < len(schema.encode()) <= _LONGEST_NAME and schema.isprintable()):
        raise ValueError(f"The schema in a PostgreSQL URL must be a name of 1 to {_LONGEST_NAME} bytes.")
    seconds = options.pop("connect_timeout", "0")
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", seconds):
        raise ValueError("The connect_timeout in a PostgreSQL URL must be a number of seconds.")
    strict_for = tls.settle(options)
    label = f"PostgreSQL database {parts.netloc.split('@', 1)[-1] + parts.path!r}"
    base = f"postgresql://{parts.netloc}{parts.path}"
    return Address(base, options, label, schema, float(seconds) or PATIENCE / 2, strict_for)
