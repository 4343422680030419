"""Users' values to bytes and back. Import from here, not from the modules inside."""

from queuety_async.values.capacity import Capacity, raised_by
from queuety_async.values.encoding import encode, encode_mapping, has_keys, is_model, storable, too_deep
from queuety_async.values.stored import Encoded, decode, decode_mapping, fingerprint, join, join_list, public, split

__all__ = [
    "Capacity",
    "Encoded",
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
