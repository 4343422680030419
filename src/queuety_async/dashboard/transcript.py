"""An attempt's chunks as the passages that a person reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json


@dataclass(slots=True)
class Passage:
    parts: list[str] = field(default_factory=list)
    abandoned: bool = False
    """A response that was cut off, and asked for again."""


def passages(chunks: list[Any]) -> list[Passage]:
    """Text runs on, and so does each response of a `DurableAgent`. Any other chunk is a passage of its own."""
    found: list[Passage] = []
    responses: dict[str, Passage] = {}
    text: Passage | None = None
    for chunk in chunks:
        if isinstance(chunk, str):
            if text is None:
                found.append(text := Passage())
            text.parts.append(chunk)
            continue
        text = None
        match chunk:
            case {"request": str(request), "index": int(index), "text": str(part)} if len(chunk) == 3:
                if request in responses and not index:
                    responses.pop(request).abandoned = True
                if request not in responses:
                    found.append(responses.setdefault(request, Passage()))
                responses[request].parts.append(part)
            case _:
                found.append(Passage([to_json(chunk).decode()]))
    return found
