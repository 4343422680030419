"""The state as a handler sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from queuety_async.values import decode
from queuety_async.values.sharing import SharedState, own_copy


class State(Mapping[str, Any]):
    """A read-only mapping. Each value is decoded when first read and is this attempt's own copy."""

    __slots__ = ("_decoded", "_encoded")

    def __init__(self, encoded: Mapping[str, bytes]) -> None:
        self._encoded = encoded
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        decoded = self._decoded
        if key not in decoded:
            state = self._encoded
            shared = type(state) is SharedState
            decoded[key] = own_copy(state, key, key, partial(decode, state[key])) if shared else decode(state[key])
        return decoded[key]

    if not TYPE_CHECKING:  # So that type checkers reject the assignment too.

        def __setitem__(self, key: str, value: object) -> None:
            raise TypeError(f"State is read-only. Return {{{key!r}: ...}} from the handler to change it.")

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)

    def __repr__(self) -> str:
        return f"State({dict(self)!r})"
