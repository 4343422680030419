"""Values as they are stored: compact UTF-8 JSON, refused if it would not read back faithfully."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

from pydantic import RootModel
from pydantic_core import from_json, to_json

from queuety_async.errors import InvalidPayload
from queuety_async.values import zones
from queuety_async.values.capacity import Capacity, raised_by
from queuety_async.values.dumping import plain
from queuety_async.values.hints import is_model
from queuety_async.values.sizing import SAME_KEYS, check_built_in, converted
from queuety_async.values.stored import Encoded

_PARSER_DEPTH = 201
_REFUSALS = (OverflowError, RecursionError, TypeError, ValueError)


def has_keys(value: object) -> bool:
    """Whether the value is stored as a JSON object."""
    if isinstance(value, RootModel):
        return has_keys(value.root)
    return isinstance(value, Mapping) or is_model(type(value))


# The standard encoder, because pydantic's writes NaN, bytes and secrets without complaint.
_dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _parse_within(encoded: bytes, depth: int) -> Any:
    """Decode, or raise `ValueError` for NaN or for nesting deeper than `depth`."""
    padding = 0 if len(encoded) <= 2 * depth else _PARSER_DEPTH - 1 - depth  # The parser's own limit does the counting.
    value = from_json(b"%b%b%b" % (b"[" * padding, encoded, b"]" * padding), allow_inf_nan=False)
    for _ in range(padding):
        value = value[0]
    return value


def too_deep(encoded: bytes, depth: int) -> bool:
    """Whether the value nests deeper than `depth`."""
    try:
        # The parser does not count an empty container as a level.
        _parse_within(encoded.replace(b"[]", b"[0]").replace(b"{}", b"[0]"), depth)
    except ValueError:
        return True
    return False


def _distinct(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(SAME_KEYS)


def _as_json(value: object, depth: int, most: int) -> bytes:
    """Raises `OverflowError` if the value is plainly past `most` bytes, before making several copies of it."""
    # pydantic's encoder is several times faster, but is only to be trusted with what reads back equal.
    try:
        check_built_in(value, most)
        encoded = to_json(value)
        if type(value) is str or _parse_within(encoded, depth - 1) == value:
            return encoded
    except ValueError:
        pass  # The careful encoder converts the value, or names the cause.
    encoded = _dump(converted(value, most, plain)).encode()
    if too_deep(encoded, depth):
        raise RecursionError
    json.loads(encoded, object_pairs_hook=_distinct)
    return zones.spell(encoded)


def encode_again(decoded: object) -> bytes:
    """Encode a value that was decoded from stored JSON, or a part of one, and so needs no checks."""
    try:
        check_built_in(decoded, sys.maxsize)
    except ValueError:
        return zones.spell(to_json(converted(decoded, sys.maxsize, plain)))
    return to_json(decoded)


def split(mapping: Mapping[str, Any]) -> Encoded:
    """`encode_again`, key by key."""
    return {key: encode_again(value) for key, value in mapping.items()}


def _cause(error: Exception, capacity: Capacity) -> str:
    if isinstance(error, OverflowError):
        return f"it takes more than the limit of {capacity.value_bytes:,} bytes {raised_by('value_bytes')}"
    if isinstance(error, RecursionError):
        return f"it nests more than {capacity.depth} deep {raised_by('depth')}"
    return "it holds a lone surrogate" if isinstance(error, UnicodeError) else storable(str(error))


def encode(value: object, label: str, capacity: Capacity, key: str | None = None) -> bytes:
    """Encode one value, or raise `InvalidPayload` naming `label` and `key`."""
    try:
        if type(value) is int and value.bit_length() < 1000:  # The parser has a limit on digits.
            return b"%d" % value
        encoded = _as_json(value, capacity.depth, capacity.value_bytes)
        if len(encoded) <= capacity.value_bytes:
            return encoded
        cause = f"it takes {len(encoded):,} bytes and the limit is {capacity.value_bytes:,} {raised_by('value_bytes')}"
    except _REFUSALS as error:
        cause = _cause(error, capacity)
    where = label if key is None else f"key {key!r} of {label}"
    raise InvalidPayload(f"Cannot store {where}: {cause}.")


def encode_mapping(value: object, label: str, capacity: Capacity) -> Encoded:
    """Encode a payload or a step's output key by key. `None` is empty."""
    if type(value) is not dict:
        if value is None:
            return {}
        if is_model(type(value)):
            try:
                value = plain(value, capacity.value_bytes)
            except _REFUSALS as error:
                raise InvalidPayload(f"Cannot store {label}: {_cause(error, capacity)}.") from None
        if not isinstance(value, Mapping):
            kind = type(value).__name__
            raise InvalidPayload(f"Cannot store {label}: it must be a mapping, a model or None, not {kind}.")
    encoded = {}
    size = 0
    for key, item in value.items():
        if not isinstance(key, str) or len(key) > capacity.key_length:
            raise InvalidPayload(
                f"Cannot store key {key!r:.60} of {label}: "
                f"keys are strings of at most {capacity.key_length} characters {raised_by('key_length')}."
            )
        if not key.isascii():
            encode(key, label, capacity, key)
        encoded[key] = piece = encode(item, label, capacity, key)
        size += len(piece) + len(key)
        if size > capacity.value_bytes:
            raise InvalidPayload(
                f"Cannot store {label}: with key {key!r} it passes the limit of {capacity.value_bytes:,} bytes "
                f"{raised_by('value_bytes')}."
            )
    return encoded


def storable(text: str, limit: int = 4000) -> str:
    """Make text from an exception safe to store: bounded, and with no lone surrogate."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
