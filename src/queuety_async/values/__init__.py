"""Users' values to bytes and back. Import from here, not from the modules inside."""

from queuety_async.values.capacity import Capacity, raised_by
from queuety_async.values.codec import Codec, explain
from queuety_async.values.encoding import encode, encode_again, encode_mapping, has_keys, split, storable, too_deep
from queuety_async.values.fields import disagreement, keep_in_step, keys_read, unset
from queuety_async.values.hints import bare, is_model, mentions_model
from queuety_async.values.stored import Encoded, decode, decode_mapping, fingerprint, join, join_list, public

__all__ = [
    "Capacity",
    "Codec",
    "Encoded",
    "bare",
    "decode",
    "decode_mapping",
    "disagreement",
    "encode",
    "encode_again",
    "encode_mapping",
    "explain",
    "fingerprint",
    "has_keys",
    "is_model",
    "join",
    "join_list",
    "keep_in_step",
    "keys_read",
    "mentions_model",
    "public",
    "raised_by",
    "split",
    "storable",
    "too_deep",
    "unset",
]
