"""Reading a provider's response as it arrives: its usage, and whether it is whole."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import msgspec
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from queuety_async.integrations.llm import fees
from queuety_async.integrations.llm.bounds import likely_tokens
from queuety_async.integrations.llm.requests import Endpoint

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_ENDS = ("message_stop", "response.completed", "response.incomplete")
_FAILURES = ("error", "response.failed")


def parsed(text: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object."""
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, UnicodeError):
        return {}


def _text(delta: object) -> str:
    if isinstance(delta, dict):
        return "".join(_text(value) for name, value in delta.items() if name not in ("type", "role", "id"))
    if isinstance(delta, list):
        return "".join(map(_text, delta))
    return delta if isinstance(delta, str) else ""


class Reading:
    """The end of a response is `held` back, so that nobody acts on it before it is charged and committed."""

    def __init__(self, endpoint: Endpoint, *, hide_usage: bool) -> None:
        self._endpoint = endpoint
        self._hide_usage = hide_usage
        """Only we asked for the chunk with the usage, whose lack of choices the caller may not expect."""
        self.streamed = self.ending = self.whole = self.failed = False
        self.summary: dict[str, Any] = {}
        self.passed: list[bytes] = []
        self.held: list[bytes] = []
        self._rest = b""
        self._output: list[str] = []

    def feed(self, chunk: bytes) -> bytes:
        """Returns what may be passed on now."""
        if not self.streamed:
            self.held.append(chunk)
            return b""
        *events, self._rest = _EVENT_END.split(self._rest + chunk)
        before = len(self.passed)
        for event in events:
            if self._take(b"\n".join(_DATA.findall(event))):
                (self.held if self.ending else self.passed).append(event)
        return b"".join(self.passed[before:])

    def end(self) -> None:
        if not self.streamed:
            self.summary = parsed(b"".join(self.held))
            self.failed = self.summary.get("status") == "failed" or bool(self.summary.get("error"))
            self.whole = bool(self.summary)
        elif self._rest.strip():
            self.ending = True
            self.feed(b"\n\n")

    def _take(self, data: bytes) -> bool:
        """Returns whether the caller is to see the event."""
        event = parsed(data)
        kind = event.get("type")
        if isinstance(inner := event.get("response") or event.get("message"), dict):
            self.summary = inner
        elif isinstance(usage := event.get("usage"), dict):  # Anthropic's adds to that of its first event.
            counted = {name: value for name, value in usage.items() if value is not None}
            self.summary |= event | {"usage": (self.summary.get("usage") or {}) | counted}
        choices = event.get("choices") or ()
        self._output.append(_text([event.get("delta"), event.get("content_block"), *(c.get("delta") for c in choices)]))
        self.failed |= kind in _FAILURES or bool(event.get("error"))
        last_choice = any(choice.get("finish_reason") for choice in choices)
        self.whole |= kind in _ENDS or data == b"[DONE]" or (self.ending and not kind and bool(event.get("usage")))
        self.ending |= self.whole or self.failed or last_choice or kind == "message_delta"
        return not (self._hide_usage and event.get("usage") and not choices)

    def usage(self) -> Usage:
        """Empty if none was reported."""
        provider = get_snapshot().find_provider(None, self._endpoint.provider, None)
        with contextlib.suppress(ValueError):
            usage: Usage = provider.extract_usage(self.summary, api_flavor=self._endpoint.flavor)[1]
            for name, count in fees.used(self.summary).items():
                setattr(usage, name, count)
            return usage
        return Usage()

    def likely_output(self) -> int:
        """Each piece of a stream has at least one token."""
        return max(likely_tokens("".join(self._output).encode()), sum(map(bool, self._output)))
