"""The most tokens that a request can use, and the likely size of text whose usage was never reported."""

from __future__ import annotations

import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from queuety_async import NonRetryable

TOO_MANY = 2**63
_FRAMING_TOKENS = 512
"""For what a provider adds around the messages, such as its preamble about tools."""
_REMEMBERED = 10_000
_PIECES = re.compile(rb"[\w\x80-\xff]+|\S")
_Count = Annotated[int, Field(strict=True, ge=1, lt=TOO_MANY)]


def likely_tokens(text: bytes) -> int:
    """Errs high: English has about four bytes to a token, and digits and Chinese about three."""
    return max(math.ceil(len(text) / 3), len(_PIECES.findall(text)))


@dataclass(slots=True)
class Prompt:
    """What a model is sent, as JSON."""

    setup: bytes
    """The model, its instructions, its tools and whatever else is no turn."""
    turns: Sequence[bytes]
    unseen: bool = False
    """It has input that its bytes do not measure: files, or what the provider adds."""
    follows: str | None = None
    """The id of a response whose conversation the provider puts in front."""

    def digests(self) -> list[bytes]:
        """One for each beginning of the conversation."""
        digest, found = hashlib.sha256(self.setup), []
        for turn in self.turns:
            digest.update(turn)
            found.append(digest.digest())
        return found


class Bounds(BaseModel):
    """The user's limits, and what the provider has reported for recent conversations."""

    model_config = ConfigDict(frozen=True, defer_build=True, title="the limits on tokens")

    max_tokens: _Count
    max_input_tokens: _Count | None
    _reported: OrderedDict[bytes | str, int] = PrivateAttr(default_factory=OrderedDict)

    def learn(self, prompt: Prompt, tokens: int, response_id: str | None = None) -> None:
        """`tokens` includes the output, whose hidden reasoning a later turn may bring back by reference."""
        reported = self._reported
        for key in filter(None, [*prompt.digests()[-1:], response_id]) if tokens else ():
            reported[key] = tokens
            if len(reported) > _REMEMBERED:
                reported.popitem(last=False)

    def require_measurable(self, prompt: Prompt, fix: str) -> None:
        if self.max_input_tokens is None and (
            prompt.unseen or (prompt.follows and prompt.follows not in self._reported)
        ):
            raise NonRetryable(
                "This request has files, provider-run tools or a history that the provider stores, whose tokens "
                f"cannot be counted beforehand, and the run has a spending cap. Say how many to reserve: {fix}."
            )

    def _split(self, prompt: Prompt) -> tuple[int, bytes]:
        """The tokens that are known, and the text that is new."""
        reported = self._reported
        for count, digest in reversed([*enumerate(prompt.digests(), 1)]):
            if tokens := reported.get(digest):
                return tokens, b"".join(prompt.turns[count:])
        return reported.get(prompt.follows or "", 0) + _FRAMING_TOKENS, b"".join([prompt.setup, *prompt.turns])

    def most_input(self, prompt: Prompt) -> int:
        """No tokenizer makes more than one token of a byte, so this needs none."""
        if self.max_input_tokens:
            return self.max_input_tokens
        known, new = self._split(prompt)
        return known + len(new)

    def likely_input(self, prompt: Prompt) -> int:
        known, new = self._split(prompt)
        return self.max_input_tokens or known + likely_tokens(new)
