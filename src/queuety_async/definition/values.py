"""The former place of `queuety_async.values`."""

from queuety_async.definition.arguments import check_key
from queuety_async.values import (
    Capacity,
    Encoded,
    decode,
    decode_mapping,
    encode,
    encode_mapping,
    fingerprint,
    has_keys,
    is_model,
    join,
    join_list,
    public,
    raised_by,
    split,
    storable,
    too_deep,
)

__all__ = [
    "Capacity",
    "Encoded",
    "check_key",
    "decode",
    "decode_mapping",
    "encode",
    "encode_mapping",
    "fingerprint",
    "has_keys",
    "is_model",
    "join",
    "join_list",
    "public",
    "raised_by",
    "split",
    "storable",
    "too_deep",
]
