"""How large a value may be."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Size = Annotated[int, Field(strict=True, ge=1, le=2**63 - 1)]


class Capacity(BaseModel):
    """Size limits that protect the process, as opposed to a workflow's budgets."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    value_bytes: Size = 32 * 2**20
    """One payload, output, signal, chunk or artifact."""
    state_bytes: Size = 256 * 2**20
    """A run's whole state, private keys included; also its unconsumed signals together."""
    depth: int = Field(default=100, ge=1, le=150)
    """How deeply a value may nest."""
    items: Size = 1_000_000
    """Items in one fan-out, or children of one step."""
    signals: Size = 10_000
    """Unconsumed signals of one run."""
    key_length: int = Field(default=512, ge=1, le=640)
    """Characters in a state key, idempotency key, signal name or artifact key."""


def raised_by(option: str) -> str:
    """The fix, for the message of a size limit."""
    return f"(raise it with Queuety(capacity=Capacity({option}=...)))"
