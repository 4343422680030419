"""Names that are made of users' values: a filled-in concurrency group, `unique=True` and a definition's hash.

The store looks rows up by them, so they cannot be encrypted. In an encrypted database they are keyed digests instead.
The digests have a secret of their own, which stays the same when keys are rotated.
"""

from __future__ import annotations

import functools
import hmac
import re
from collections.abc import Iterable
from typing import Final

from queuety_async.core.model.records import LIMIT, UNIQUE, Policy
from queuety_async.core.model.tx import Tx

MARK: Final = "~"
_REVEALING = re.compile(rf"({LIMIT.name}[^:]+:|{UNIQUE.name})((?:group:|#).*)", re.DOTALL)


@functools.lru_cache(maxsize=1024)
def digest(secret: str, text: str) -> str:
    return MARK + hmac.digest(bytes.fromhex(secret), text.encode(), "sha256")[:16].hex()


def reveals(name: str) -> bool:
    return bool(_REVEALING.match(name))


def name(policy: Policy, plain: str) -> str:
    """What a record is called in this database."""
    if policy.encryption and (parts := _REVEALING.match(plain)):
        return parts[1] + digest(policy.encryption.secret, parts[2])
    return plain


def need(tx: Tx, plain: Iterable[str]) -> list[str]:
    """Like `Tx.need_records`, and returns their names. One from before encryption moves to its new name."""
    given = [*plain]
    if not tx.policy.encryption:
        tx.need_records(given)
        return given
    names = [name(tx.policy, each) for each in given]
    moving = [pair for pair in zip(given, names, strict=True) if pair[0] != pair[1] and tx.policy.encryption.plain]
    tx.need_records([*names, *(old for old, _ in moving)])
    for old, new in ((tx.record_named(old), tx.record_named(new)) for old, new in moving):
        if old.value is not None and new.value is None:
            new.value, new.due, new.closed_until = old.value, old.due, old.closed_until
        old.value = None
    return names
