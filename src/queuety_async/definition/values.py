"""Values as they are stored: compact UTF-8 JSON, refused if it would not read back faithfully."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, RootModel
from pydantic_core import from_json, to_json

from queuety_async.definition.arguments import TEXT, Count, check
from queuety_async.definition.dumping import plain
from queuety_async.definition.sizing import SAME_KEYS, check_built_in, converted
from queuety_async.errors import InvalidPayload

Encoded: TypeAlias = dict[str, bytes]

_PARSER_DEPTH = 201
_REFUSALS = (OverflowError, RecursionError, TypeError, ValueError)


class Capacity(BaseModel):
    """Size limits that protect the process, as opposed to a workflow's budgets."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    value_bytes: Count = 32 * 2**20
    """One payload, output, signal, chunk or artifact."""
    state_bytes: Count = 256 * 2**20
    """A run's whole state, private keys included; also its unconsumed signals together."""
    depth: int = Field(default=100, ge=1, le=150)
    """How deeply a value may nest."""
    items: Count = 1_000_000
    """Items in one fan-out, or children of one step."""
    signals: Count = 10_000
    """Unconsumed signals of one run."""
    key_length: int = Field(default=512, ge=1, le=640)
    """Characters in a state key, idempotency key, signal name or artifact key."""


def raised_by(option: str) -> str:
    """The fix, for the message of a size limit."""
    return f"(raise it with Queuety(capacity=Capacity({option}=...)))"


def is_model(kind: type) -> bool:
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def has_keys(value: object) -> bool:
    """Whether the value is stored as a JSON object."""
    if isinstance(value, RootModel):
        return has_keys(value.root)
    return isinstance(value, Mapping) or is_model(type(value))


# The standard encoder, because pydantic's writes NaN, bytes and secrets without complaint.
_dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

decode = from_json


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
    return encoded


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


def check_key(key: object, label: str, capacity: Capacity) -> str:
    """Check a key or name given at run time."""
    text = check(TEXT, key, label)
    if len(text) > capacity.key_length:
        raise ValueError(
            f"The {label} has {len(text)} characters; the limit is {capacity.key_length} {raised_by('key_length')}."
        )
    return text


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


def storable(text: str, limit: int = 4000) -> str:
    """Make text from an exception safe to store: bounded, and with no lone surrogate."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
