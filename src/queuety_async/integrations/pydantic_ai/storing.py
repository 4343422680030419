"""The JSON form of what a tool hands to its agent."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelResponse, UserPromptPart


def refuse_non_finite(value: object, path: str) -> None:
    """Check a Python-mode dump for the numbers that JSON mode would turn into `null`."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path} is {value}, and NaN and infinity are not JSON. Use None or text.")
    if isinstance(value, Mapping):
        for key, member in value.items():
            refuse_non_finite(member, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for index, member in enumerate(value):
            refuse_non_finite(member, f"{path}[{index}]")


def dump_message(message: ModelMessage) -> Any:
    """The JSON form of a message brings back the images and files among its values."""
    for part in ModelMessagesTypeAdapter.dump_python([message], by_alias=True)[0]["parts"]:
        refuse_non_finite(part.get("content"), "value")
        refuse_non_finite(part.get("metadata"), "metadata")
    return ModelMessagesTypeAdapter.dump_python([message], mode="json", by_alias=True)


def load_message(stored: Any) -> Any:
    return ModelMessagesTypeAdapter.validate_python(stored)[0]


def dump_item(item: Any) -> dict[str, Any]:
    """A message, a part of one, or a piece of a user's prompt."""
    if isinstance(item, ModelRequest | ModelResponse):
        return {"message": dump_message(item)}
    if hasattr(item, "part_kind"):
        return {"part": dump_message(ModelRequest([item]))}
    return {"content": dump_message(ModelRequest([UserPromptPart([item])]))}


def load_item(stored: dict[str, Any]) -> Any:
    ((form, dumped),) = stored.items()
    message = load_message(dumped)
    if form == "message":
        return message
    return message.parts[0] if form == "part" else message.parts[0].content[0]
