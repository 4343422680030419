"""Working with values that are already encoded, and so need no checks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

Encoded: TypeAlias = dict[str, bytes]

decode = from_json


def decode_mapping(encoded: Mapping[str, bytes]) -> dict[str, Any]:
    return {key: from_json(value) for key, value in encoded.items()}


def split(mapping: Mapping[str, Any]) -> Encoded:
    """Encode, key by key, a mapping that was decoded from stored JSON and so needs no checks."""
    return {key: to_json(value) for key, value in mapping.items()}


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


def fingerprint(encoded: bytes) -> str:
    """A digest that equal values share, whatever the order of their keys. 10 and 10.0 are equal."""
    return hashlib.sha256(json.dumps(json.loads(encoded, parse_float=_number), sort_keys=True).encode()).hexdigest()
