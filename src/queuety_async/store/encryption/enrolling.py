"""Keeping the policy's list of the keys that the database needs.

Every commit checks the policy's version, and the policy is itself encrypted. So a process that lacks a key, or has
none, finds that out before it writes anything, even if it was started first.
"""

from __future__ import annotations

from collections.abc import Mapping
from os import urandom
from typing import Any, Final

from msgspec.structs import replace

from queuety_async.core.model.records import LIMIT, POLICY, Encryption, Record
from queuety_async.core.model.tx import Tx
from queuety_async.store.interface import Fetch
from queuety_async.values.keyring import Keyring

_IN_USE: Final = f"""
    SELECT EXISTS (SELECT 1 FROM queuety_runs) OR EXISTS (SELECT 1 FROM queuety_definitions)
        OR EXISTS (SELECT 1 FROM queuety_records WHERE name > '{LIMIT.name}' AND name < '{LIMIT.name}~')"""


def is_listed(records: Mapping[str, Record[Any]], keys: Keyring) -> bool:
    """Whether the writing key is in the policy, as far as these cached records tell."""
    policy = records.get(POLICY.name)
    return bool(policy and policy.value and policy.value.encryption and keys.ids[0] in policy.value.encryption.keys)


async def enrol(tx: Tx, keys: Keyring, fetch: Fetch) -> None:
    """List the writing key in the transaction's policy, which is stored only if the transaction writes."""
    known = tx.policy.encryption or Encryption(urandom(32).hex(), plain=bool((await fetch(_IN_USE))[0][0]))
    keys.require(known.keys)
    ours = keys.ids[0]
    if ours not in known.keys or (known.sweep and known.sweep.key != ours):
        listed = replace(known, keys=tuple(sorted({*known.keys, ours})), sweep=None)
        tx.policy = replace(tx.policy, encryption=listed)
