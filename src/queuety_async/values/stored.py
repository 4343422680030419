"""Working with values that are already encoded, and so need no checks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

from queuety_async.values import zones

Encoded: TypeAlias = dict[str, bytes]

_TAB = ord("\t")


def decode(encoded: bytes | bytearray | str) -> Any:
    if isinstance(encoded, str):
        encoded = encoded.encode()
    if _TAB not in encoded:
        return from_json(encoded)
    encoded, found = zones.read(bytes(encoded))
    return zones.restore(from_json(encoded), found)


def decode_mapping(encoded: Mapping[str, bytes]) -> dict[str, Any]:
    return {key: decode(value) for key, value in encoded.items()}


def join(encoded: Mapping[str, bytes]) -> bytes:
    """The JSON object of these already encoded values."""
    return b"{%b}" % b",".join([b"%b:%b" % (to_json(key), value) for key, value in encoded.items()])


def join_list(encoded: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(encoded)


def public(state: Mapping[str, bytes]) -> Encoded:
    return {key: value for key, value in state.items() if key[:1] != "_"}


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_read_numbers, _write_sorted = json.JSONDecoder(parse_float=_number).decode, json.JSONEncoder(sort_keys=True).encode


def fingerprint(encoded: bytes, prefix: bytes = b"") -> str:
    """A digest that equal values share, whatever the order of their keys. 10 and 10.0 are equal."""
    canonical = _write_sorted(_read_numbers(encoded.decode()))
    return hashlib.sha256(prefix + canonical.encode()).hexdigest()
